"""Looks inside the calling rank, for the few checks that the public functions cannot make."""

from bluefog_lite.group.view import Machines
from bluefog_lite.runtime.state import current


def matcher():
    return current().engine._matcher


def call_counts():
    """Return how many calls this rank has started in the world, by their name or scope."""
    return {key.name: n for key, n in matcher().counts.items() if not (key.group or key.epoch)}


def set_hosts(hosts):
    """Pretend that rank i runs on the host `hosts[i]`, and return the previous hosts."""
    world = current().world
    before = world.machines.as_list()
    world.set_machines(Machines(hosts))
    return before


def sleep(seconds):
    engine = current().engine
    until = engine.clock() + seconds
    engine.progress.wait_until(lambda: engine.clock() >= until, polled=True)
