"""What a rank reports about itself. Rates and shares cover its last few seconds and rounds."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MOST_LINKS = MOST_SCALARS = MOST_EVENTS = 32  # A report must fit in one control message.
LONGEST_NAME = 64

Rank = Annotated[int, Meta(ge=0, lt=1 << 16)]
# A rank reports one of the first four. The others are what its watcher concludes.
State = Literal["starting", "joining", "training", "finished", "silent", "absent"]


class Link(Struct):
    """One rank's end of a link. Only the encrypted transport measures the last two fields.

    Attributes:
        wait_share: The share of the time in which the rank has waited for this peer.
        busy_share: The share of the time in which data from this peer was under way.
    """

    peer: Rank
    route: str
    bytes_sent: int
    bytes_per_second: float
    wait_share: float
    busy_share: float | None = None
    round_trip_seconds: float | None = None


class Event(Struct, frozen=True, order=True):
    """Something that has happened to a rank. `time` is in seconds since 1970."""

    time: float
    kind: Literal["join", "leave", "loss", "repair"]
    rank: Rank
    text: str


class Advice(Struct):
    """The next thing to try with a rank's present options, in words that can follow "Try"."""

    for_links: str = "sending less, or less often"
    for_a_slow_rank: str = "giving that rank less work"


class Report(Struct, kw_only=True):
    """A rank's figures. Those that it does not have, as before its first step, are None.

    Attributes:
        job: The job's seed, which tells it from others that use the same store.
        machine: The number of the rank's host, whose name may not be unique.
        wait_share: The share of the time in which the rank has waited for any peer.
        compute_seconds: The part of a step in which it has not waited.
        checkpoint: The folder of the latest checkpoint that it has saved.
        scalars: The latest values that the script has given to `bf.report`.
        absent: The ranks that are lost, or only reserved.
        uses_nccl: Whether it may also wait on its GPU, where that is not measured.
    """

    job: str = ""
    rank: Rank
    size: Annotated[int, Meta(ge=1, le=1 << 16)]
    host: str
    machine: int
    time: float
    state: State
    wait_share: float = 0.0
    step: int | None = None
    samples_per_second: float | None = None
    compute_seconds: float | None = None
    wait_seconds: float | None = None
    gain: float | None = None
    neighbor_distance: float | None = None
    checkpoint: str | None = None
    scalars: dict[str, float] = {}
    links: list[Link] = []
    events: list[Event] = []
    absent: list[Rank] = []
    advice: Advice | None = None
    uses_nccl: bool = False
