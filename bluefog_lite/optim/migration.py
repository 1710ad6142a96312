"""Converts the wrapper's state of earlier versions."""

from typing import Any

from bluefog_lite.optim.gossip.replaced import READERS

STATE_VERSION = 2
_OF_THE_OUTER_OPTIMIZER = {"start", "replaced", "outer", "outer_size"}


def migrated(own: dict[str, Any]) -> dict[str, Any]:
    """Return the wrapper's part of an optimizer's state dict in today's layout.

    In version 1, the rule's dict also held the state of the codec, of delayed exchanges and of the
    outer optimizer. The last two never came with a rule that had a state of its own.
    """
    if own.get("version", STATE_VERSION) > STATE_VERSION:
        raise ValueError("this state is from a newer bluefog_lite: upgrade to load it")
    if own.get("version") != 1:
        return own
    rule = dict(own.get("rule", {}))
    of_the_codec = [key for key in rule if str(key).startswith(("references ", "choco "))]
    pipeline: dict[str, Any] = {"codec": {key: rule.pop(key) for key in of_the_codec}}
    flags = own.get("samples", {}).get("replaced", ())
    replaced = {reader: [at for at, flag in enumerate(flags) if flag] for reader in READERS}
    if "fragment of" in rule:
        for reader in ("momentum", "change", "codec"):
            replaced[reader] += rule["replaced"]
        for key in (key for key in rule if key.startswith("replaced in fragment")):
            replaced["codec"] += rule[key]
        outer = {key: x for key, x in rule.items() if key.removeprefix("fragment ").isdigit()}
        due = {f"fragment {number}": entry for number, entry in rule.get("due", {}).items()}
        pipeline |= {"fragment of": rule["fragment of"], "changes": rule["change"], "due": due}
        pipeline, rule = pipeline | {"anchors": rule.get("start"), "outer": outer}, {}
    elif isinstance(rule.get("start"), dict) and rule.keys() <= _OF_THE_OUTER_OPTIMIZER:
        # This outer optimizer had no fragments, and counted only the parameters that gossip. The
        # entries also stay where they are, because a user's rule may have the same names.
        positions = sorted(rule["start"])
        replaced["momentum"] += [positions[index] for index in rule.get("replaced", ())]
        outer = {key: rule[key] for key in ("outer", "outer_size") if key in rule}
        pipeline |= {"anchors": rule["start"], "outer": {"fragment 0": outer}}
    pipeline["replaced"] = {reader: found for reader, found in replaced.items() if found}
    pipeline = {key: value for key, value in pipeline.items() if value}
    return own | {"version": STATE_VERSION, "rule": rule, "pipeline": pipeline}
