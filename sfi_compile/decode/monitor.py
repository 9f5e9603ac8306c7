"""A call's ties to whoever waits for it: progress on a terminal, and a way to cancel."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

_DELAY, _TICK = 2.0, 0.5  # seconds


class Monitor:
    def __init__(self, cancel: Any = None, max_time: float | None = None, progress: bool = False) -> None:
        self._cancel, self._deadline = cancel, None if max_time is None else time.monotonic() + max_time
        self.shows_progress = progress and sys.stderr is not None and sys.stderr.isatty()
        self.has_cut_short = False
        self._bar: Any = None

    def is_cancelled(self) -> bool:
        """Whether the call is cancelled. Only whoever would stop for it may ask."""
        self.has_cut_short = self.has_cut_short or (self._cancel is not None and self._cancel.is_set())
        return self.has_cut_short

    def is_over(self) -> bool:
        return self.is_cancelled() or (self._deadline is not None and time.monotonic() > self._deadline)

    @contextmanager
    def prefilling(self) -> Iterator[None]:
        if not self.shows_progress:
            yield
            return
        with _bar(desc="Prefill", total=0, unit=" tokens") as self._bar:
            yield

    def expect(self, tokens: int) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n + tokens

    def advance(self, tokens: int, result: Tensor) -> None:
        if self._bar is not None:
            result[0, 0].item()  # waits for the device
            self._bar.update(tokens)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Shows the time that compiling has taken, since nothing says how far it is."""
        if not self.shows_progress:
            yield
            return
        is_done = threading.Event()
        with _bar(desc="Compiling the decode step", bar_format="{desc}: {elapsed}", miniters=0) as bar:

            def tick() -> None:
                while not is_done.wait(_TICK):
                    bar.update(0)

            (ticker := threading.Thread(target=tick, daemon=True)).start()
            try:
                yield
            finally:
                is_done.set()
                ticker.join()


def _bar(**style: Any) -> Any:
    from tqdm import tqdm

    return tqdm(delay=_DELAY, leave=False, file=sys.stderr, **style)
