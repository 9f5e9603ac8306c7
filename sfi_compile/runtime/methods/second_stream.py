"""Runs the Selector beside the next layers. Off the GPU it runs in line."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Per thread, because a capture in one thread draws the stream in, and another thread's work must stay out.
_per_thread = threading.local()
_PRIORITY = -2  # above a captured step's, or the output layer's many programs would keep the last Selector waiting


class SecondStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._reading: dict[int, torch.cuda.Event] = {}

    @contextmanager
    def fork(self, buffer: int) -> Iterator[None]:
        """Runs the block after all work so far. It may read the scratch with this number."""
        if self._device.type != "cuda":
            yield
            return
        streams = vars(_per_thread)
        if (name := str(self._device)) not in streams:
            streams[name] = torch.cuda.Stream(self._device, priority=_PRIORITY)
        stream = streams[name]
        stream.wait_stream(torch.cuda.current_stream(self._device))
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self._reading[buffer] = stream.record_event()

    def reclaim(self, buffer: int) -> None:
        """Makes later work wait until that scratch may be overwritten."""
        if buffer in self._reading:
            torch.cuda.current_stream(self._device).wait_event(self._reading.pop(buffer))

    def join(self) -> None:
        # Taken first: after a failed capture, waiting raises and the events are of no more use.
        events, self._reading = self._reading, {}
        for event in events.values():
            torch.cuda.current_stream(self._device).wait_event(event)
