"""8-bit copies of a model's weights, which stand in for them while exact mode drafts."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_LEVELS = 127
_ROWS_AT_A_TIME = 4096  # which bounds the float32 scratch
_in_use: ContextVar["DraftWeights | None"] = ContextVar("draft_weights", default=None)


class DraftWeights:
    """The copies, each made when a draft first needs it. A stale one would only make drafts fail."""

    def __init__(self, output_layer: Tensor | None) -> None:
        """Leaves the output layer as it is, since rounding it spoils more drafts than all the others together."""
        self._left_alone = None if output_layer is None else output_layer.data_ptr()
        self._copies: dict[tuple[int, torch.Size], tuple[Tensor, Tensor]] = {}

    @property
    def nbytes(self) -> int:
        return sum(codes.nbytes + scale.nbytes for codes, scale in self._copies.values())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(outer)

    def covers(self, weight: Tensor) -> bool:
        return weight.itemsize > 1 and weight.data_ptr() != self._left_alone

    def copy_of(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weight's codes, and a scale for each output."""
        if (key := (weight.data_ptr(), weight.shape)) not in self._copies:
            largest = torch.linalg.vector_norm(weight, torch.inf, 1, keepdim=True).float()
            codes, scale = torch.empty_like(weight, dtype=torch.int8), largest.clamp(min=1e-30) / _LEVELS
            for start in range(0, len(weight), _ROWS_AT_A_TIME):
                rows = slice(start, start + _ROWS_AT_A_TIME)
                codes[rows] = (weight[rows] / scale[rows]).round_()
            self._copies[key] = codes, scale
        return self._copies[key]


def as_drafted(weights: list[Tensor], scales: list[Tensor] | None) -> tuple[list[Tensor], list[Tensor] | None]:
    """What a projection is to read."""
    if (drafted := _in_use.get()) is None or not all(map(drafted.covers, weights)):
        return weights, scales
    copies = [drafted.copy_of(weight) for weight in weights]
    return [codes for codes, _ in copies], [scale for _, scale in copies]


def hint_as_drafted(upcoming: Tensor | None) -> Tensor | None:
    return None if upcoming is None else as_drafted([upcoming], None)[0][0]
