"""Real ranks that start at once, as they are forked from a server that has loaded torch."""

import contextlib
import multiprocessing
import os
import queue
import time

_FORKING = multiprocessing.get_context("forkserver")
_FORKING.set_forkserver_preload(
    ["bluefog_lite._api", "torch._dynamo", "sklearn.datasets", "pytest"]
)


def _be_a_rank(main, rank, size, results, prepare, variables, options):
    import torch

    import bluefog_lite as bf

    os.environ.update(variables)
    torch.set_num_threads(1)
    if prepare:
        prepare(rank)
    try:
        bf.init(rank=rank, world_size=size, **{"timeout": 60, **options})
        outcome = main()
    except Exception as error:
        outcome = error
    with contextlib.suppress(bf.PeerLostError if isinstance(outcome, bf.PeerLostError) else ()):
        bf.shutdown()
    results.put((rank, outcome))


class Ranks(contextlib.AbstractContextManager):
    def __init__(self, main, size, prepare=None, variables=(), **options):
        self._results, self._outcomes = _FORKING.Queue(), {}
        shared = (size, self._results, prepare, dict(variables), options)
        self.processes = [
            _FORKING.Process(target=_be_a_rank, args=(main, rank, *shared)) for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def outcomes(self, ranks, timeout=60):
        """What they have returned or raised."""
        deadline = time.monotonic() + timeout
        while missing := set(ranks) - set(self._outcomes):
            try:
                self._outcomes.update([self._results.get(timeout=deadline - time.monotonic())])
            except queue.Empty:
                raise AssertionError(f"{missing} hang; the others: {self._outcomes}") from None
        return [self._outcomes[rank] for rank in ranks]

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
