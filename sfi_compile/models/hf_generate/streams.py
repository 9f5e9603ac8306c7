"""Keeps to what transformers' streamers expect: one prompt, and an end."""

from typing import Any


def end_stream(streamer: Any) -> None:
    """Ends the streamer, if it is one. Whoever reads from it would otherwise wait for ever."""
    if hasattr(streamer, "put") and hasattr(streamer, "end"):
        streamer.end()


class PastPrompt:
    """A streamer that transformers has given the prompt."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._is_past = streamer, False

    def put(self, ids: Any) -> None:
        if self._is_past:
            self._streamer.put(ids)
        self._is_past = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)
