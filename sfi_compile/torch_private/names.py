"""Looks up a private name when it is needed, so that one that has gone breaks only what needs it."""

import functools
import pkgutil
from typing import Any

import torch


class MissingName(RuntimeError):
    def __init__(self, name: object) -> None:
        super().__init__(f"SFI needs a private name that torch {torch.__version__} does not have: {name}.")


@functools.cache
def private(name: str) -> Any:
    """The object of a name that is written as `module:attribute`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingName(name.replace(":", ".")) from None
