"""Has transformers' loop learn one step late that it has ended, so the host prepares each step during the last.

transformers can do that, but does not know that our step is compiled, and cannot take a step back from a static cache.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

DEVICES = ("cuda",)  # that work while the host goes on
_is_wanted = ContextVar("stops_late", default=False)


@contextmanager
def stopping_late(is_wanted: bool) -> Iterator[None]:
    """A block in which `generate` stops late. Other calls, in this thread or another, are not affected."""
    if is_wanted:
        _install()
    outer = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(outer)


@functools.cache
def _install() -> None:
    from transformers import StaticCache, StaticLayer
    from transformers.generation import utils

    theirs: Any = utils.DeferredStopCheck

    def is_ours(device: torch.device, cache: Any) -> bool:
        is_plain = type(cache) is StaticCache and all(type(layer) is StaticLayer for layer in cache.layers)
        return _is_wanted.get() and device.type in DEVICES and is_plain

    class LateStop(theirs):
        def __init__(self, ids: Any, max_length: int, cache: Any, is_returned: bool, *more: Any, **named: Any) -> None:
            self._rewound = cache.layers if is_ours(ids.device, cache) else ()
            super().__init__(ids, max_length, cache, is_returned and not self._rewound, *more, **named)

        @staticmethod
        def is_supported(device: torch.device, cache: Any, *more: Any, **named: Any) -> bool:
            return is_ours(device, cache) or theirs.is_supported(device, cache, *more, **named)

        def finish(self) -> int:
            if steps := super().finish():
                for layer in self._rewound:
                    layer.cumulative_length -= steps
            return steps

    utils.DeferredStopCheck = LateStop
