"""Finds a rank for a newcomer, and claims it in the membership log."""

from collections.abc import Callable

from bluefog_lite.errors import JOB_HAS_ENDED, JoinError
from bluefog_lite.membership.log import History, MembershipLog
from bluefog_lite.rendezvous.protocol import PeerInfo

AnyAnswers = Callable[[list[PeerInfo]], bool]  # Returns whether any of these processes is alive.


def claim_rank(
    log: MembershipLog,
    history: History,
    own: PeerInfo,
    wanted: int | None,
    any_answers: AnyAnswers,
) -> int | None:
    """Read the whole log into `history`, and claim a rank.

    `wanted` is the rank to claim, or None for any. In `own`, this process's peer info, "replica" is
    the same for processes that need the ranks of one replica, and "place" is this one's among them.

    Returns:
        The rank, or None if it is worth trying again, because the process that has the rank is
        dead but has not been declared lost yet, or because the log is being restored.

    Raises:
        JoinError: The job has ended, or has no such rank to give.
    """
    while True:
        while entry := log.read(history.length):
            history.apply(entry)
        if history.has_ended or not history.live or log.read(0) is None:
            raise JoinError(f"bf.init: {JOB_HAS_ENDED}, so nobody can join at {log.place}")
        for rank, info in history.claims.items():
            if info["endpoint"] == own["endpoint"]:
                return rank
        if wanted is not None and wanted >= history.size:
            raise JoinError(f"bf.init: the job has only the ranks 0 to {history.size - 1}")
        free = _free_rank(history, own, any_answers) if wanted is None else wanted
        if free is None or free in history.live:
            holders = history.live if free is None else [free]
            if not any_answers([history.peers[rank] for rank in history.live]):
                raise JoinError(f"bf.init: no rank of the job at {log.place} answers")
            if not all(any_answers([history.peers[rank]]) for rank in holders):
                return None
            what = f"all {history.size} ranks are" if free is None else f"rank {free} is"
            raise JoinError(f"bf.init: {what} in use. A job reserves more with --max-ranks.")
        if log.restore(own["endpoint"]) or not log.is_complete(history.live_endpoints):
            return None
        log.claim(history.length, {"claim": free, "peer": own | _gpu_index(history, own, free)})


def _free_rank(history: History, own: PeerInfo, any_answers: AnyAnswers) -> int | None:
    """Prefer a rank that was never used, since the launcher may be about to restart a lost one."""
    place, claims = own.get("place", 0), history.claims
    for rank, info in claims.items():
        if own.get("replica") is not None and info.get("replica") == own["replica"]:
            return history.replica_of(rank)[place]
    replicas = map(history.replica_of, range(0, history.size, history.replica_size))
    absent = [each for each in replicas if set(each).isdisjoint(history.live)]
    for replica in sorted(absent, key=lambda each: (each[0] in claims, each[0] in history.peers)):
        if not any_answers([claims[rank] for rank in replica if rank in claims]):
            return replica[place]
    return None


def _gpu_index(history: History, own: PeerInfo, rank: int) -> PeerInfo:
    """Choose the lowest index that no other rank on this host has."""
    others = {each: history.peers[each] for each in history.live} | history.claims
    others.pop(rank, None)
    taken = {info["index"] for info in others.values() if info["host"] == own["host"]}
    return {"index": min(set(range(len(taken) + 1)) - taken)}
