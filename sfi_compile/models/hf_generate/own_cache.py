"""Turns the cache of `sfi_compile.generate` away from a model, which would fail on its first use."""

from collections.abc import Mapping
from typing import Any, NoReturn

from sfi_compile.models.config import CACHE_NAMES

_ADVICE = (
    "This cache is from sfi_compile.generate, and only that can read it. Go on with "
    "sfi_compile.generate(model, ids, cache=cache), or give the model one of transformers' caches."
)


class OwnCache:
    """The base of that cache. It has what an uncompiled model first asks of one."""

    is_compileable = False

    def get_seq_length(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(_ADVICE)


def refuse_own_cache(arguments: Mapping[str, Any]) -> None:
    """Looks at a compiled call's `arguments` by name, and at the keywords that one of them collects."""
    tables = [arguments, *(each for each in arguments.values() if type(each) is dict)]
    if any(isinstance(table.get(name), OwnCache) for table in tables for name in CACHE_NAMES):
        raise ValueError(_ADVICE)
