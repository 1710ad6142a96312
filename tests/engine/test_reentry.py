"""A call that interrupts another on its thread is refused. One that is only nested works."""

import contextlib
import functools
import gc
import inspect
import signal
import sys
import threading
import time
import weakref

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.backends.host.averaging import average
from bluefog_lite.backends.host.one_step import repeat
from bluefog_lite.runtime.state import current
from tests.support.data import LARGE, close, mine, mixed, next_operation_works, of_all, same
from tests.support.everywhere import on_real_ranks
from tests.support.internals import call_counts
from tests.support.training import ALGORITHMS, flat, network, sgd, train

# The public functions that wait for no other rank, so that a handler may call them at any time.
LOCAL = """
    launch report
    device get_current_created_window_names get_skip_negotiate_stage in_neighbor_machine_ranks
    in_neighbor_ranks is_elastic is_homogeneous is_initialized is_machine_topo_weighted
    is_topo_weighted live_ranks load_machine_topology load_schedule load_topology local_rank
    local_size machine_rank machine_size mpi_threads_supported nccl_built on_ranks_lost
    out_neighbor_machine_ranks out_neighbor_ranks rank resume seed set_skip_negotiate_stage simulate
    size stats suspend timeline_context timeline_end_activity timeline_start_activity
    turn_off_win_ops_with_associated_p turn_on_win_ops_with_associated_p
    unified_mpi_window_model_supported win_associated_p joined_late on_ranks_joined preempted
    register_state request_stop
"""


def is_refused(call):
    try:
        call()
    except bf.BluefogError as error:
        return "set a flag there, and save" in str(error)
    return False


def enter(block):
    with block:
        pass


@contextlib.contextmanager
def interrupted_everywhere(functions, call):
    """While one of the functions runs, a handler makes the call wherever Python could run one."""
    codes = {inspect.unwrap(function).__code__ for function in functions}
    refusals, depth = [], 0

    def handler(number, frame):
        refusals.append(is_refused(call))
        assert refusals[-1], frame

    def on_event(frame, event, _):
        nonlocal depth
        if frame.f_code in codes:
            depth += {"call": 1, "return": -1}.get(event, 0)
        if depth and event in ("call", "c_return"):
            handler(int(signal.SIGUSR1), frame)

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert refusals and all(refusals)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_training_goes_on_rightly_wherever_a_handler_is_refused(algorithm, tmp_path):
    def main(is_disturbed):
        model = network(bf.rank())
        optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm=algorithm)
        save = functools.partial(bf.save_checkpoint, tmp_path, model, optimizer)
        calls = [type(optimizer).step, bf.save_checkpoint, bf.load_checkpoint, bf.averaged]
        is_mine = is_disturbed and bf.rank() == 0
        with interrupted_everywhere(calls, save) if is_mine else contextlib.nullcontext():
            train(model, optimizer, [0], bf.rank())
            save()
            enter(bf.averaged(model))
            bf.load_checkpoint(tmp_path, model, optimizer)
            train(model, optimizer, [1], bf.rank())
        return flat(model).tolist(), call_counts()

    undisturbed, disturbed = (bf.simulate(functools.partial(main, x), 2) for x in (False, True))
    assert disturbed == undisturbed


def test_every_call_that_communicates_is_refused():
    def main():
        model, x = network(), torch.ones(3)
        inner = sgd(model)
        optimizer = bf.DistributedOptimizer(inner, model)
        bf.win_create(torch.ones(3), "w")
        handles = [bf.allreduce_nonblocking(x), bf.win_put_nonblocking(x, "w")]
        calls = {
            name: function  # the refusal comes before any look at the arguments
            for name in set(bf.__all__) - set(LOCAL.split()) - set(bf.topology.__all__)
            if inspect.isfunction(function := getattr(bf, name))
        }
        for name in calls:
            if name in ("neighbor_allreduce", "neighbor_allreduce_nonblocking"):
                calls[name] = functools.partial(calls[name], x)
            elif name in ("poll", "wait", "synchronize", "win_poll", "win_wait"):
                calls[name] = functools.partial(calls[name], handles[name.startswith("win")])
            elif name.startswith("Distributed"):
                calls[name] = functools.partial(calls[name], sgd(model), model)
        calls |= {
            "averaged": lambda: enter(bf.averaged(model)),
            "win_mutex": lambda: enter(bf.win_mutex("w")),
            "win_lock": lambda: enter(bf.win_lock("w")),
            "DistributedOptimizer": lambda: bf.DistributedOptimizer(sgd(model), model),
            "step": optimizer.step,
            "join": lambda: enter(optimizer.join()),
        }

        def handler(number, frame):
            counts = call_counts()
            assert [name for name, call in calls.items() if not is_refused(call)] == []
            assert call_counts() == counts
            assert (bf.size(), bf.live_ranks()) == (2, [0, 1]) and bf.stats()

        hook = inner.register_step_post_hook(lambda *_: handler(10, sys._getframe()))
        train(model, optimizer, [0])
        hook.remove()
        train(model, optimizer, [1])
        for handle in handles:
            bf.wait(handle)

    bf.simulate(main, 2)


def test_finalizers_are_refused_only_inside_a_call():
    def main():
        refusals = []

        def communicate(*_):
            refusals.append(is_refused(bf.barrier))

        class Plain:
            pass

        class Named:
            def __del__(self):
                communicate()

        def drop_objects(*_):
            first, second, cycle = Plain(), Plain(), Named()
            weakref.finalize(first, communicate)
            reference, cycle.itself = weakref.ref(second, communicate), cycle
            del first, second, cycle
            gc.collect(0)
            assert reference() is None

        model = network()
        inner = sgd(model)
        inner.register_step_pre_hook(drop_objects)
        train(model, bf.DistributedOptimizer(inner, model), [0])
        drop_objects()
        return refusals

    gc.disable()  # so that the cycle stays young, and its own rank collects it
    try:
        assert bf.simulate(main, 1) == [[True] * 3 + [False] * 3]
    finally:
        gc.enable()


def test_closures_hooks_rules_and_callbacks_may_communicate():
    def main():
        seen = []

        def communicate(name):
            bf.wait(bf.neighbor_allreduce_nonblocking(torch.ones(1), name=name))
            bf.allreduce(torch.ones(1), name=name)
            seen.append(name)

        class Rule(bf.UpdateRule):
            def step(self, step):
                communicate("rule")
                step.adapt()
                step.combine()

        class Inner(torch.optim.SGD):
            def step(self, closure=None):
                communicate("inner")
                return super().step(closure)

        def closure():
            communicate("closure")
            model(torch.ones(3).double()).sum().backward()

        def handler(number, frame):  # no call is in progress, so its own calls may nest too
            optimizer.step(closure)

        model = network()
        model[0].weight.register_hook(lambda _: communicate("hook"))
        optimizer = bf.DistributedOptimizer(Inner(model.parameters()), model, algorithm=Rule())
        bf.on_ranks_lost(lambda _: communicate("callback"))
        handler(10, sys._getframe())
        while len(bf.live_ranks()) == 3:
            bf.barrier()
        return seen

    results = bf.simulate(main, 3, faults=[bf.Fault("kill", 2, after_messages=200)])
    assert results[:2] == [["rule", "inner", "closure", "hook", "callback"]] * 2


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@on_real_ranks
def test_real_handlers_of_every_style_are_refused():
    refusals = []

    def note():
        refusals.append(is_refused(bf.barrier))

    def deletes_its_arguments(number, frame):
        del number, frame
        note()

    def removes_itself(number, frame):
        signal.signal(number, signal.SIG_IGN)
        note()

    class Saver:
        def __call__(self, *unused):
            del unused
            note()

    handlers = [lambda *_: note(), deletes_its_arguments, removes_itself, Saver(), Saver().__call__]
    handlers.append(functools.partial(lambda first, number, frame, last: note(), 1, last=2))

    def signal_each(*_):
        for handler in handlers:
            with handling(signal.SIGUSR1, handler):
                signal.raise_signal(signal.SIGUSR1)
        other = threading.Thread(target=lambda: refusals.append(is_refused(bf.barrier)))
        other.start()
        other.join()

    model = network()
    inner = sgd(model)
    inner.register_step_pre_hook(signal_each)
    train(model, bf.DistributedOptimizer(inner, model), [0])
    assert refusals == [True] * len(handlers) + [False]
    with handling(signal.SIGUSR1, lambda *_: refusals.append(bf.allreduce(mine(3)))):
        signal.raise_signal(signal.SIGUSR1)
    close(refusals[-1], of_all(3).mean(0))


@on_real_ranks
def test_a_handler_that_saves_while_the_rank_waits_in_step_is_refused():
    bf.set_topology("full")
    model, refusals = network(), []
    optimizer = bf.DistributedOptimizer(sgd(model), model, algorithm="atc")
    progress, caller = current().engine.progress, threading.get_ident()

    def save(*_):
        refusals.append(is_refused(lambda: bf.save_checkpoint("unused", model, optimizer)))

    def signal_and_release_the_others():
        while caller not in progress._blocked:
            time.sleep(0.005)
        signal.pthread_kill(caller, signal.SIGTERM)
        while not refusals:
            time.sleep(0.005)
        bf.barrier()

    with handling(signal.SIGTERM, save):
        if bf.rank() == 0:
            (thread := threading.Thread(target=signal_and_release_the_others, daemon=True)).start()
            train(model, optimizer, [0])
            thread.join()
            assert refusals == [True]
        else:
            bf.barrier()
            train(model, optimizer, [0])
    assert bf.consensus_distance(model) < 1e-12


@on_real_ranks
def test_the_fast_path_is_guarded_too():
    x, large = mine(5), mine(LARGE)
    for _ in range(3):  # the first calls connect the rings
        expected, handle = bf.neighbor_allreduce(x), bf.neighbor_allreduce_nonblocking(x)
        bf.wait(handle)
    inside = [repeat, average, type(handle).collect, bf.neighbor_allreduce_]
    for call in (lambda: bf.neighbor_allreduce(x), handle.wait, handle.poll):
        with interrupted_everywhere(inside, call):
            results = [bf.neighbor_allreduce(x), bf.wait(bf.neighbor_allreduce_nonblocking(x))]
            results += [bf.neighbor_allreduce_(x.clone()), bf.neighbor_allreduce(large)]
        for result in results[:3]:
            same(result, expected)
        close(results[3], mixed(LARGE))
    next_operation_works()


@on_real_ranks
def test_ctrl_c_is_prompt_in_a_closure_and_deferred_in_the_library():
    model, events = network(), []

    def interrupt(where):
        signal.raise_signal(signal.SIGINT)
        events.append(where)

    class Rule(bf.UpdateRule):
        def step(self, step):
            step.adapt()
            interrupt("rule")

    inner = sgd(model)
    inner.register_step_pre_hook(lambda *_: interrupt("inner"))
    with handling(signal.SIGINT, lambda *_: events.append("handled")):
        bf.init()
        bf.DistributedOptimizer(inner, model, algorithm=Rule()).step(lambda: interrupt("closure"))
        deadline = time.monotonic() + 30
        while len(events) < 6 and time.monotonic() < deadline:
            time.sleep(0.001)
    assert events == ["handled", "closure", "handled", "inner", "rule", "handled"]
