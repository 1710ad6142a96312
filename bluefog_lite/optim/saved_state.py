"""The state that a synchronizer adds to the optimizer's, for checkpoints and for newcomers."""

import warnings
from typing import Any

from bluefog_lite.errors import MismatchError
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.replica.agreement import gather_rows

State = dict[str, Any]


def state_of(synchronizer: Synchronizer) -> State:
    """Return the state that the wrapper adds to the inner optimizer's state dict."""
    clock, inner, group = synchronizer.clock, synchronizer.inner, synchronizer.group
    synchronizer.changes.report_made_equal()
    state = synchronizer.pipeline.state_dict() | synchronizer.pipeline.corrections.state_dict()
    state.update(steps=clock.steps, rounds=clock.rounds, passes=clock.passes)
    state.update(ranks=synchronizer.ranks_in_state, rank=group.engine.rank)
    state["trained"] = [id(each) in inner.trained for each in inner.all_parameters()]
    if group.id:
        state["group"] = list(group.ranks)
    if inner.copies.names:
        state["copies"] = sorted(inner.copies.names)
    if synchronizer.plan.remembers_parameters:
        state["samples"] = synchronizer.changes.detector.state_dict()
    return state | synchronizer.own_state()


def state_for_a_newcomer(synchronizer: Synchronizer) -> State:
    """Return the state without the parts that hold only for this rank."""
    state, plan = state_of(synchronizer), synchronizer.plan
    del state["rank"]
    state.pop("own corrections", None)
    state.pop("own counts", None)
    state["pipeline"]["codec"] = plan.codec.for_a_newcomer(synchronizer.pipeline.gossip.state)
    plan.rule.restart(rule_state := dict(state["rule"]))
    return state | {"rule": rule_state}


def load_state(synchronizer: Synchronizer, saved: State) -> None:
    """Load the result of `state_of`. With an empty dict, gossip starts from round 0."""
    clock, inner, group = synchronizer.clock, synchronizer.inner, synchronizer.group
    pipeline, changes, state = synchronizer.pipeline, synchronizer.changes, saved
    changes.report_made_equal()
    if state.get("steps"):  # The parameters are each rank's own, from the same checkpoint.
        changes.new_parameters.accept()
    inner.copies.names.update(state.get("copies", ()))
    if state and state.get("group") != (list(group.ranks) if group.id else None):
        warnings.warn("this state is from another group: gossip starts anew", stacklevel=3)
        state = {}  # The rule's state and the round are valid only among the same ranks.
    clock.steps, clock.rounds = state.get("steps", 0), state.get("rounds", 0)
    clock.passes = state.get("passes", 0)
    rank, has_own_part = group.engine.rank, state.get("rule") or state.get("pipeline")
    is_foreign = has_own_part and state.get("rank", rank) != rank
    if is_foreign and not synchronizer.plan.survives_a_broken_step:
        warnings.warn(
            f"rank {rank} is loading the optimizer state of rank {state['rank']}, but this "
            "algorithm is only right if each rank gets its own. Use bf.save_checkpoint, or "
            "save each rank's state under a key of its own.",
            stacklevel=3,
        )
    # `broadcast_optimizer_state` hands the same dict back, which does not repair a failure.
    if state.get("rule") is not pipeline.rule_state:
        synchronizer.failure = None
    synchronizer.ranks_in_state = state.get("ranks", len(group.view.ranks))
    flagged = zip(inner.all_parameters(), state.get("trained", ()), strict=False)
    inner.trained.update(id(parameter) for parameter, flag in flagged if flag)
    pipeline.load_state_dict(state)
    pipeline.corrections.load_state_dict(state, _has_own_gradients(synchronizer, state))
    changes.detector.load_state_dict(state.get("samples", {}))
    synchronizer.load_own_state(saved)


def _has_own_gradients(synchronizer: Synchronizer, state: State) -> bool:
    """Return whether a state is this rank's, or from one that DDP keeps equal to this rank."""
    group = synchronizer.group
    saved, ranks = state.get("rank", group.engine.rank), state.get("group") or ()
    if saved in ranks and not synchronizer.inner.is_sharded:
        return bool(ranks.index(saved) == group.rank)
    return bool(saved == group.engine.rank)


def prepare_for_checkpoint(synchronizer: Synchronizer, is_loading: bool) -> None:
    """Bring the ranks to a state that can be saved or replaced. All ranks must call this."""
    pipeline, group = synchronizer.pipeline, synchronizer.group
    synchronizer.receive_what_is_in_transit()
    synchronizer.take_changes()
    if not (is_loading or synchronizer.runtime.averaged_blocks):
        synchronizer.take_gifts()
        synchronizer.repair_values(must_succeed=False)
    own = [bool(pipeline.early), bool(synchronizer.failure), synchronizer.clock.rounds]
    rows = gather_rows(group, own)
    have_started, have_failed, last_round = map(max, zip(*rows.values(), strict=True))
    behind = [
        group.ranks[rank]
        for rank, (has_started, _, round) in rows.items()
        if has_started and round < last_round
    ]
    if behind and not is_loading and not synchronizer.is_asynchronous:
        # Small messages need no answer, so the peers were able to finish that round alone.
        raise MismatchError(
            f"save_checkpoint: the ranks {behind} have begun a step that the others have "
            "finished. If ranks have different numbers of batches, or skip some, put the "
            "training loop in `with optimizer.join():`."
        )
    if is_loading and have_started:
        pipeline.finish_early(synchronizer.parameters(), is_stale=True)
    if have_failed:  # The ranks' states no longer fit together, and must not be saved so.
        pipeline.restart()
