"""A switch in user space that delays frames, for kernels without netem.

Each host has a TAP device. A frame occupies the sender's link and then the receiver's link for its
size divided by the bandwidth, and arrives after the latency. No frame is dropped. Frames are large,
so that this process takes little of the processor that the ranks share.
"""

import argparse
import heapq
import itertools
import os
import select
import time


def forward(taps: list[int], bytes_per_second: float, latency: float) -> None:
    """Carry frames between the devices until standard input is closed."""
    ports: dict[bytes, int] = {}  # The device behind each hardware address.
    sends_until, receives_until = dict.fromkeys(taps, 0.0), dict.fromkeys(taps, 0.0)
    in_flight: list[tuple[float, int, int, bytes]] = []
    order = itertools.count()
    while True:
        timeout = max(0, in_flight[0][0] - time.monotonic()) if in_flight else None
        for source in select.select([0, *taps], [], [], timeout)[0]:
            if source == 0:
                return
            frame = os.read(source, 1 << 16)
            ports[frame[6:12]], seconds = source, len(frame) / bytes_per_second
            sends_until[source] = max(sends_until[source], time.monotonic()) + seconds
            for target in [ports[frame[:6]]] if frame[:6] in ports else set(taps) - {source}:
                heapq.heappush(
                    in_flight, (sends_until[source] + latency, next(order), target, frame)
                )
        while in_flight and in_flight[0][0] <= time.monotonic():
            due, _, target, frame = heapq.heappop(in_flight)
            if target >= 0:  # It has reached the receiver's link, which other frames may be using.
                seconds = len(frame) / bytes_per_second
                receives_until[target] = max(receives_until[target] + seconds, due)
                heapq.heappush(in_flight, (receives_until[target], next(order), ~target, frame))
            else:
                os.write(~target, frame)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("megabits", type=float)
    parser.add_argument("milliseconds", type=float)
    parser.add_argument("taps", type=int, nargs="+", help="inherited descriptors")
    arguments = parser.parse_args()
    os.nice(-10)  # A late frame would add to the latency.
    forward(arguments.taps, arguments.megabits * 1e6 / 8, arguments.milliseconds / 1e3)
