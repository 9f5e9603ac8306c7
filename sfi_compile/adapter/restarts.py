"""Notices that a state never gets to use its sketch or selections, without ever waiting for the GPU."""

import torch
from torch import Tensor

_STEPS = 8  # that every row has to restart in a row; also how often that is looked at


class RestartDetector:
    def __init__(self) -> None:
        self._steps = 0
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None

    def is_stuck(self, restarts: Tensor) -> bool:
        """Counts a step, and says whether every row keeps restarting. On a GPU the answer is some steps late."""
        self._steps += 1
        if self._on_its_way is not None and self._on_its_way[1].query():
            (counts, _), self._on_its_way = self._on_its_way, None
            return int(counts.min()) >= _STEPS
        if self._steps % _STEPS or self._on_its_way is not None:
            return False
        if not restarts.is_cuda:
            return int(restarts.min()) >= _STEPS
        counts = restarts.to("cpu", non_blocking=True)
        self._on_its_way = counts, torch.cuda.current_stream(restarts.device).record_event()
        return False
