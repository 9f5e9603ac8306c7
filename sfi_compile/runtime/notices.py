"""Tells the user, once a model, when it gets less than it asked for."""

import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import SFIWarning
from sfi_compile.runtime import counters

LEFT_DENSE = "it is listed in dense_layers"
SLIDING = "it attends to a sliding window, which stays exact"
LATENT = "it is latent attention, whose compressed cache is as fast to read whole"
_UNSEEN = ("model", "no compiled graph shows its attention, which Dynamo may have left to eager PyTorch")
_STEPS_BEFORE_UNSEEN = 2  # the first may be a one-token prompt
_by_model = WeakIdKeyDictionary()


class _Sightings(threading.local):
    count = 0  # of this thread's runs of graphs that hold a decode step's attention, rewritten or not


sightings = _Sightings()


class Lookout:
    """Finds out, from a piece of a model that holds no attention, whether any other piece of its steps does."""

    def __init__(self, is_needed: bool) -> None:
        self.is_needed = is_needed
        self._first_sighting: int | None = None
        self._last_ids: Callable[[], Tensor | None] = lambda: None
        self._steps = 0

    def misses_attention(self, token_ids: Tensor | None) -> bool:
        """Whether no piece has. One step may run a piece many times, always with the same `token_ids`."""
        if token_ids is None or token_ids is self._last_ids():
            return False
        self._last_ids, self._steps = weakref.ref(token_ids), self._steps + 1
        if self._first_sighting is None:
            self._first_sighting = sightings.count
        self.is_needed = self._first_sighting == sightings.count
        return self.is_needed and self._steps > _STEPS_BEFORE_UNSEEN


@dataclass
class Notices:
    dense_blocks: set[str] = field(default_factory=set)  # that have run since one last ran SFI
    _given: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, SFIWarning, stacklevel=1)

    def runs_dense(self, layer: str, reason: str, is_strict: bool) -> None:
        message = f"SFI has nothing to rewrite in this decode step, so it runs dense. {layer}: {reason}."
        if is_strict:
            raise RuntimeError(message)
        self.warn(message)

    def sees_no_attention(self, is_strict: bool) -> None:
        counters.count_dense_step((_UNSEEN,))
        self.runs_dense(*_UNSEEN, is_strict)

    def ends_dense_step(self, block: str) -> bool:
        """Whether all blocks of a model that is compiled in blocks have now come round without running SFI."""
        is_again = block in self.dense_blocks
        self.dense_blocks.add(block)
        return is_again


def notices_for(model: Any) -> Notices:
    """The notices of a model, for which `model` is anything that lives as long as the model does."""
    if model not in _by_model:
        _by_model[model] = Notices()
    return _by_model[model]
