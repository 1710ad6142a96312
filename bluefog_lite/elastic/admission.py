"""Lets newcomers into a running job, at the start of an iteration of the training loop.

An *iteration* begins with the first training pass after every `DistributedOptimizer` has taken a
step. When newcomers wait, the members pause there, and these things happen in order:

1. The membership log admits the newcomers, whose optimizers' constructors have waited for that.
   The first constructor has downloaded any large tensors beforehand (see `prefetch.py`).
2. Each of those constructors fetches the rest of a donor's state, and the script goes on with its
   set-up. Its calls involve no other rank yet, since the members have made theirs long ago.
3. The newcomers come to their own first pass. All ranks meet in one collective, and train on.
"""

import itertools
import logging
import zlib
from collections import Counter
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from bluefog_lite.api.parameters import loadable
from bluefog_lite.backends.host.gathering import allgather_json
from bluefog_lite.elastic.pieces import PARAMETER, Donor, brought_up_to_date, outline_of
from bluefog_lite.elastic.prefetch import Download, Prefetched
from bluefog_lite.elastic.stop_poll import StopPoll
from bluefog_lite.engine.reentry import guarded
from bluefog_lite.errors import JoinError
from bluefog_lite.group.group import Group
from bluefog_lite.membership.membership import Membership
from bluefog_lite.optim.auto.trial import AutomaticChoice
from bluefog_lite.optim.matrices import MatrixChooser
from bluefog_lite.optim.saved_state import load_state, state_for_a_newcomer
from bluefog_lite.optim.synchronizer import Synchronizer
from bluefog_lite.optim.uneven_inputs import Event
from bluefog_lite.replica.requests import (
    TRY_AGAIN,
    Message,
    ask,
    ask_as_newcomer,
    donors_for,
    serve,
)
from bluefog_lite.runtime.state import Runtime, current
from bluefog_lite.runtime.supervision import report

logger = logging.getLogger(__name__)

_REGISTERED = "the registered state"
_IDLE_STEPS = 100
_FEWEST_BYTES_TO_PREFETCH = 1 << 18
_HINT_STEPS = 10  # A mismatch this soon after an admission may be the newcomers' doing.


def training_loop() -> "TrainingLoop":
    runtime = current()
    return runtime.part(TrainingLoop, runtime)


class TrainingLoop:
    """Follows the iterations of one rank's script, and admits newcomers between them.

    Attributes:
        optimizers: The `Participant` of each optimizer.
        registered: The objects whose state a newcomer gets, by name.
        steps: How many steps this process has taken, by the optimizer that steps most often.
        managers: The checkpoint managers, whose saves must end before ranks are added.
        samplers: The `ElasticSampler` objects, which follow the steps.
        samplers_made: Counts them by group and length, which yields the same names on all ranks.
        stop_poll: The state of `stop_requested`.
        catches_signals: Whether the signals that ask to stop have been given their handlers.
        is_in_extra_steps: Whether the last step was an extra one, which ends no iteration.
        is_serving: Whether this rank is paused and ready to give its state to newcomers.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.optimizers: WeakSet[Participant] = WeakSet()
        self.registered: dict[str, Any] = {}
        self.steps = self._steps_before_iteration = self._hint_until = 0
        self.managers: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self.samplers: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self.samplers_made: Counter[str] = Counter()
        self.stop_poll = StopPoll(runtime.world)
        self.is_serving = self.catches_signals = self.is_in_extra_steps = False
        self._world = runtime.world
        self._is_between_iterations = True
        self._fetched: Message | None = None
        serve(runtime.engine, _REGISTERED, self._answer)

    @property
    def is_elastic(self) -> bool:
        return self._world.membership is not None

    @property
    def is_alone(self) -> bool:
        return self._world.membership is not None and self._world.membership.is_alone

    @property
    def _membership(self) -> Membership:
        assert self._world.membership is not None
        return self._world.membership

    def register(self, name: str, stateful: Any) -> None:
        self.registered[name] = stateful
        if self._fetched is not None:
            self._load(name)

    def active_optimizers(self) -> list["Participant"]:
        """Return the optimizers in use, in an order that is the same on all ranks."""
        found = (each for each in self.optimizers if not each.synchronizer.is_retired)
        return sorted(found, key=lambda each: each.name)

    def after_step(self, optimizer: "Participant") -> None:
        optimizer.steps += 1
        optimizer.donor.forget_visitors(only_silent=True)
        self.steps = max(self.steps, optimizer.steps)
        optimizer.synchronizer.take_gifts()
        for sampler in self.samplers.values():
            sampler._share_progress()
        if self.steps == self._hint_until:
            self._membership.recovery.mismatch_hint = ""
        self.is_in_extra_steps = optimizer.synchronizer.clock.extra_steps > 0
        if self.is_in_extra_steps:
            return
        optimizer.has_stepped = True
        if all(each.has_stepped or each.synchronizer.is_retired for each in self.optimizers):
            for each in self.optimizers:
                each.has_stepped = False
            self._is_between_iterations, self._steps_before_iteration = True, self.steps
        elif self.is_elastic and self.steps == self._steps_before_iteration + _IDLE_STEPS:
            logger.warning("no rank can join while a DistributedOptimizer takes no steps: drop it")

    def before_pass(self) -> None:
        if self._is_between_iterations:
            self._is_between_iterations = False
            if self._world.membership is not None:
                self._begin_iteration()

    @guarded
    def _begin_iteration(self) -> None:
        optimizers = self.active_optimizers()
        for each in optimizers:
            each.synchronizer.take_gifts()
        if self.is_alone:
            self._take_part()
        else:
            self.admit_newcomers(optimizers)

    def admit_newcomers(self, optimizers: list["Participant"] | None = None) -> None:
        """Count an iteration. If newcomers wait for it, pause until they take part."""
        world, optimizers = self._world, optimizers or self.active_optimizers()
        membership = self._membership
        if len(world.view.ranks) == 1:  # It never waits, so a simulated newcomer would get no turn.
            world.engine.progress.poll_once()
        if are_free := all(each.synchronizer.is_asynchronous for each in optimizers):
            # No rank needs the steps of another, so each may pause at its very next one.
            epoch, iteration = membership.recovery.epoch, membership.history.postponed + 1
        else:
            epoch, iteration = membership.recovery.count_iteration()
        view, is_expecting = world.view_in(epoch), membership.history.expects[epoch]
        can_wait = not (are_free or is_expecting or view.epoch > world.view.epoch)
        for each in optimizers:
            if each.synchronizer.announce(Event.ITERATION, can_wait):
                break
        world.announce(view)
        if not is_expecting:
            return
        for each in optimizers:
            each.synchronizer.finish_exchanges()
        self.stop_poll.collect()
        for _, manager in sorted(self.managers.items()):
            manager.wait()
        if not membership.pause(iteration):
            return
        membership.forbids_calls = True
        try:  # A rank may be lost in the first of these epochs, and be back in the second.
            self._announce(membership.admitted_in - 1)
            self._announce(membership.admitted_in)
        finally:
            membership.forbids_calls = False
        for each in optimizers:
            each.synchronizer.make_room_for_newcomers()
        self.is_serving = True
        try:
            self._meet()
        finally:
            self.is_serving = False

    def wait_until_admitted(self) -> None:
        """Have this newcomer admitted, unless it has been, and load the registered state."""
        if self._fetched is None:
            self._membership.wait_until_admitted()
            report("admitted")
            donors = self.donors_in(self._world)
            self._fetched = ask_as_newcomer(self._world.engine, donors, _REGISTERED, {})
            for name in self.registered:
                self._load(name)
            for group in [self._world, *self._world.subgroups]:
                for set_topology in list(group.postponed_topologies.values()):
                    set_topology()

    def donors_in(self, group: Group) -> list[int]:
        membership = self._membership
        return donors_for(group, membership.history.views[membership.admitted_in - 1])

    def _take_part(self) -> None:
        """End the time in which this newcomer is alone."""
        world, membership, fetched = self._world, self._membership, self._fetched
        assert fetched is not None
        for each in self.active_optimizers():
            each.load_again()
        world.subgroups_made, world.optimizers_made = fetched["made"]
        self.stop_poll.load_state_dict(fetched["stop poll"])
        membership.is_alone, self._fetched = False, None
        self._announce(membership.admitted_in)
        self._meet()

    def _meet(self) -> None:
        """Wait for all ranks, and have the update rules start anew on the same step."""
        optimizers = self.active_optimizers()
        begun = [each.name for each in optimizers if each.synchronizer.pipeline.early]
        begun = list(itertools.chain(*allgather_json(self._world, begun, "of the admissions")))
        self._announce(self._world.view.epoch)
        views, epoch = self._membership.history.views, self._membership.admitted_in
        self._hint_until = self.steps + _HINT_STEPS
        self._membership.recovery.mismatch_hint = (
            f"The ranks {sorted({*views[epoch]} - {*views[epoch - 1]})} have just joined, and take "
            "part from their first forward pass in training mode. If that pass was a warm-up, "
            "move it before the DistributedOptimizer is made."
        )
        for each in optimizers:
            each.donor.forget_visitors(only_silent=False)
            each.synchronizer.restart(drops_next_round=self.is_serving and each.name in begun)
            if each.choice is not None:
                each.choice.after_admission(views[epoch])

    def _announce(self, epoch: int) -> None:
        for group in sorted([self._world, *self._world.subgroups], key=lambda group: group.id):
            if group.rank >= 0:
                group.announce(group.view_in(epoch))

    def _load(self, name: str) -> None:
        assert self._fetched is not None
        if name not in self._fetched["registered"]:
            raise JoinError(f"this process has registered {name!r}, but the job has not")
        self.registered[name].load_state_dict(self._fetched["registered"][name])

    def _answer(self, request: Message) -> Message:
        if not self.is_serving:
            return TRY_AGAIN
        states = {name: loadable(name, x.state_dict()) for name, x in self.registered.items()}
        return {
            "registered": states,
            "made": [self._world.subgroups_made, self._world.optimizers_made],
            "stop poll": self.stop_poll.state_dict(),
        }


class Participant:
    """One optimizer's part in the training loop. The optimizer owns it.

    Args:
        facts: The optimizer's settings and tensors, which a newcomer must share.
        choice: That of `compression="auto"`, which a newcomer takes over.
    """

    def __init__(
        self,
        synchronizer: Synchronizer,
        chooser: MatrixChooser,
        facts: list[str],
        choice: AutomaticChoice | None,
    ) -> None:
        self.choice, self.has_stepped, self._facts = choice, False, facts
        self._group = group = synchronizer.group
        self.name = f"{synchronizer.name} {group.id}".rstrip()
        self._loop = loop = training_loop()
        self.steps = loop.steps
        self._fetched: Message | None = None
        self._facts_checksum = zlib.crc32(repr(facts).encode())
        self.donor = Donor(synchronizer.inner, self._facts_checksum, group.engine)
        loop.optimizers.add(self)
        self.follow(synchronizer, chooser)
        if group.membership is not None:
            serve(group.engine, self.name, self._answer)
            group.engine.visits.serve(self.name, self._answer_visitor)

    def follow(self, synchronizer: Synchronizer, chooser: MatrixChooser) -> None:
        """Take the optimizer's first synchronizer, or its successor."""
        self.synchronizer, self._chooser, loop = synchronizer, chooser, self._loop
        synchronizer.watch(before_pass=loop.before_pass, on_iteration=loop.admit_newcomers)
        if self._group.membership is not None:
            synchronizer.state.find_model()

    def after_step(self) -> None:
        self._loop.after_step(self)

    def fetch(self) -> None:
        """Give this newcomer's optimizer the state of a donor's."""
        prefetched = self._prefetch()
        self._loop.wait_until_admitted()
        request = {"facts": self._facts, "frozen": self.synchronizer.state.frozen_checksum()}
        request["has"] = list(prefetched)
        donors = self._loop.donors_in(self._group)
        self._fetched = state = ask_as_newcomer(self._group.engine, donors, self.name, request)
        for theirs, own in itertools.zip_longest(state["facts"], self._facts, fillvalue="no more"):
            if theirs != own:
                raise JoinError(
                    f"DistributedOptimizer: the job has {theirs}, where this process has {own}. "
                    "It needs the same model and the same settings to join."
                )
        for (at, key), flat in prefetched.items():
            holder, name = _place_in(state, at, key)
            if isinstance(outline := holder.get(name), list):
                holder[name] = brought_up_to_date(flat, outline)
        self._load(state)

    def _prefetch(self) -> Prefetched:
        assert self._group.membership is not None
        nbytes = sum(each.nbytes for each in self.synchronizer.parameters())
        if self._group.membership.is_member or nbytes < _FEWEST_BYTES_TO_PREFETCH:
            return {}
        return Download(self._group, self.name, self._facts_checksum).run()

    def _answer_visitor(self, endpoint: int, question: Message) -> bytes | memoryview:
        """Refuse if the tensors must be exact, or must fit other parts of the state."""
        synchronizer = self.synchronizer
        is_exact = synchronizer.has_equal_replicas or synchronizer.inner.copies.names
        if is_exact or not synchronizer.plan.is_stateless or self._loop.is_alone:
            return b""
        return self.donor.answer(endpoint, question)

    def load_again(self) -> None:
        """Undo what the script's set-up has done since `fetch`, as by making a scheduler."""
        state, self._fetched = self._fetched, None
        if state is not None:
            if state["topology"] != self._chooser.topology().summary():
                raise JoinError("the job has changed its topology, and this process has not")
            self._load(state)

    def hand_over(self) -> None:
        """Give this rank's parameters to a neighbor, which averages them with its own."""
        group, synchronizer = self._group, self.synchronizer
        if not synchronizer.has_equal_replicas:
            gift = {"gift": [each.detach() for each in synchronizer.parameters()]}
            for donee in donors_for(group, group.view.job_ranks):
                if ask(group.engine, donee, self.name, gift).get("taken"):
                    break

    def _load(self, state: Message) -> None:
        if self.choice is not None:
            self.choice.load_state_dict(state["choice"])
        self.synchronizer.state.write(state, with_options=True)
        load_state(self.synchronizer, state["wrapper"])

    def _answer(self, request: Message) -> Message:
        assert self._group.membership is not None
        if "gift" in request:
            is_staying = not self._group.membership.has_finished
            if is_staying:
                self.synchronizer.gifts.append(request["gift"])
            return {"taken": is_staying}
        if not self._loop.is_serving:
            return TRY_AGAIN
        if request["facts"] != self._facts:
            return {"facts": self._facts}
        state = self.synchronizer.state.read_whole(request["frozen"])
        for at, key in request["has"]:  # Only the outlines of these travel.
            holder, name = _place_in(state, at, key)
            if name in holder:
                holder[name] = outline_of(holder[name], key)
        state.update(facts=self._facts, topology=self._chooser.topology().summary())
        state.update(choice=self.choice and self.choice.state_dict())
        return state | {"wrapper": state_for_a_newcomer(self.synchronizer)}


def _place_in(state: Message, at: int, key: str) -> tuple[dict[Any, Any], Any]:
    """Return the dict that holds a tensor of `pieces.py` in a replica's state, and its key."""
    if key == PARAMETER:
        return state["parameters"], at
    return state["optimizer"]["state"].get(at, {}), key


def register_state(**objects: Any) -> None:
    """Name the objects whose state a rank that joins late gets from a live rank.

    `DistributedOptimizer` already transfers the model and its own state. Register anything else
    that changes during training, such as a scheduler. All ranks must register the same names. On a
    late rank, the objects are loaded at once, or else when its first optimizer is made.

    Args:
        **objects: Objects with the methods ``state_dict`` and ``load_state_dict``. A state may hold
            tensors, numbers, strings and containers of them.

    Raises:
        TypeError: If an object lacks those methods, or its state holds anything else.
        JoinError: On a late rank, if the job has no object of that name.

    Example:
        >>> def main():
        ...     model = torch.nn.Linear(1, 1)
        ...     optimizer = bf.DistributedOptimizer(torch.optim.SGD(model.parameters()), model)
        ...     scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        ...     bf.register_state(scheduler=scheduler)
        ...     for step in range(optimizer.steps_taken, 50):
        ...         optimizer.step()
        ...         scheduler.step()
        ...     return bf.joined_late(), scheduler.last_epoch
        >>> bf.simulate(main, 3, faults=[bf.Fault("join", rank=2, after_messages=30)])
        [(False, 50), (False, 50), (True, 50)]
    """
    loop = training_loop()
    for name, stateful in objects.items():
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise TypeError(f"{name}= needs the methods state_dict and load_state_dict")
        loadable(name, stateful.state_dict())
        loop.register(name, stateful)
