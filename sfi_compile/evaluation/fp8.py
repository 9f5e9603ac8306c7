"""The yardstick: dense attention on a cache that is rounded to FP8, as servers offer it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.instruments import Attention, KVView, Step, kernels_for

FP8 = "FP8 cache"
BYTES = 1  # of an element
_FORMAT = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FORMAT).max


class RoundedAttention:
    """Stands in for the attention kernel, for one run on rows without padding. It computes as FP8 would, but no faster.

    Each layer's K, and its V, has one scale, which the first step sets.
    """

    def __init__(self, in_place: bool) -> None:
        """`in_place` spoils the cache, and spares a copy of it."""
        self._in_place = in_place
        self._layers: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, attention: Attention, step: Step, *others: Any) -> Tensor:
        exact, lengths = (attention.view.keys, attention.view.values), step.batch.lengths
        if (layer := step.slow.data_ptr()) not in self._layers:
            self._layers[layer] = [self._first_rounding(each, lengths.tolist()) for each in exact]
        rows, newest = torch.arange(len(lengths), device=lengths.device), (lengths - 1).clamp(min=0)
        for source, (rounded, scale) in zip(exact, self._layers[layer], strict=True):
            rounded[rows, :, newest] = _rounded(source[rows, :, newest], scale)
        (keys, _), (values, _) = self._layers[layer]
        return kernels_for(lengths.device).attend(replace(attention, view=KVView(keys, values)), step, *others)

    def _first_rounding(self, cache: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        largest = torch.stack([row[:, :length].abs().max() for row, length in zip(cache, lengths, strict=True)]).max()
        rounded, scale = cache if self._in_place else cache.clone(), largest.float().clamp(min=1e-30) / _LARGEST
        for row in rounded:
            row.copy_(_rounded(row, scale))
        return rounded, scale


def _rounded(values: Tensor, scale: Tensor) -> Tensor:
    return ((values.float() / scale).clamp(-_LARGEST, _LARGEST).to(_FORMAT).float() * scale).to(values.dtype)
