"""Checks of arguments that several layers share."""

import operator
from typing import Any


def whole_number(argument: str, value: Any, least: int, most: int | None = None) -> int:
    """Return `value` as an int if it is within the bounds. An error names `argument`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} must be an integer, not {value!r}") from None
    if number < least or (most is not None and number > most):
        bounds = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{argument} must be {bounds}, not {number}")
    return number
