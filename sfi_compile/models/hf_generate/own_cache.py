"""Turns the cache of `sfi_compile.generate` away from a compiled model, which would fail on its first use."""

from collections.abc import Mapping
from typing import Any

from sfi_compile.models.config import CACHE_NAMES


def refuse_own_cache(arguments: Mapping[str, Any]) -> None:
    """Looks at a call's `arguments` by name, and at the keywords that one of them collects."""
    tables = [arguments, *(each for each in arguments.values() if type(each) is dict)]
    kinds = (type(table.get(name)) for table in tables for name in CACHE_NAMES)
    # By name, since the class is in a part that imports this one.
    if any(each.__name__ == "Cache" and each.__module__.startswith("sfi_compile.") for each in kinds):
        raise ValueError(
            "This cache is from sfi_compile.generate, and only that can read it. Go on with "
            "sfi_compile.generate(model, ids, cache=cache), or give the compiled model one of transformers' caches."
        )
