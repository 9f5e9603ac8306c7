"""Tells the user, once a model, when it gets less than it asked for."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import SFIWarning

_by_model = WeakIdKeyDictionary()


@dataclass
class Notices:
    dense_blocks: set[str] = field(default_factory=set)  # that have run since one last ran SFI
    _given: set[str] = field(default_factory=set)

    def warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, SFIWarning, stacklevel=1)

    def ends_dense_step(self, block: str) -> bool:
        """For a model compiled in blocks, of which any might run SFI: True once all have come round without."""
        is_again = block in self.dense_blocks
        self.dense_blocks.add(block)
        return is_again


def notices_for(model: Any) -> Notices:
    """`model` is anything that lives as long as the model does."""
    if model not in _by_model:
        _by_model[model] = Notices()
    return _by_model[model]
