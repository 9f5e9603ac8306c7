"""Dynamo leaves its inputs in reference cycles, where a cache would stay while the next call allocates its own."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

has_compiled = threading.Event()


@contextmanager
def collecting_after_compile() -> Iterator[None]:
    try:
        yield
    finally:
        if has_compiled.is_set():
            has_compiled.clear()
            gc.collect()
