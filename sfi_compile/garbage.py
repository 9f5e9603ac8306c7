"""When Python collects reference cycles."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

has_compiled = threading.Event()


@contextmanager
def without_collecting() -> Iterator[None]:
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def collecting_after_compile() -> Iterator[None]:
    """Collects after a block that compiled. Dynamo leaves its inputs in cycles, which would keep a cache alive."""
    try:
        yield
    finally:
        if has_compiled.is_set():
            has_compiled.clear()
            gc.collect()
