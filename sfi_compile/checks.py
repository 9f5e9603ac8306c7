"""Checks on what users pass in, and the warning the package gives."""

import difflib
import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class SFIWarning(UserWarning):
    """A warning that decoding goes on, but runs dense or slowly, without a trigger, or too far."""


def first_line(error: Exception) -> str:
    """Another library's error, cut down to fit in one of ours."""
    return str(error).strip().partition("\n")[0]


def nearest(name: str, choices: Collection[str], cutoff: float = 0) -> str | None:
    return next(iter(difflib.get_close_matches(name, choices, n=1, cutoff=cutoff)), None)


def check_choice(what: str, value: Any, choices: Collection[str]) -> None:
    if isinstance(value, str) and value in choices:
        return
    guess = nearest(str(value), choices)
    raise ValueError(f"Unknown {what} {value!r}. Did you mean {guess!r}? Valid: {', '.join(choices)}.")


def checked_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def checked_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not is_number or not least <= float(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be a number {bounds}, not {value!r}.")
    return float(value)
