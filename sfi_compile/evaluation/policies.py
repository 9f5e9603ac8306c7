"""The policies that are compared: SFI's presets, and dense attention on an FP8 cache or in a window."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.instruments import Attention, Batch, KVView, kernels_for

DENSE = "dense"
FP8 = "FP8 cache"
_SHARED_OPTIONS = {"sink", "selected", "recent", "dense_layers", "compiler", "tokenizer", "boundary_ids"}
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def preset_config(preset: str, options: dict[str, Any]) -> Config:
    """A preset, with those of the user's options that all presets take."""
    return Config(preset=preset, **{name: options[name] for name in options.keys() & _SHARED_OPTIONS})


def is_custom(options: dict[str, Any]) -> bool:
    """Whether the options change more of a preset than its budget."""
    return Config(**options) != preset_config(options.get("preset", "default"), options)


@dataclass(frozen=True)
class Window:
    """StreamingLLM: `width` positions, which are the sink and the newest. It can stand in for the attention kernel."""

    sink: int
    width: int

    def mask(self, lengths: Tensor, capacity: int, dtype: torch.dtype) -> Tensor:
        """The term [B, 1, capacity] that hides all other positions from the logits."""
        positions = torch.arange(capacity, device=lengths.device)
        ages = lengths[:, None, None] - positions
        hidden = (ages < 1) | ((ages > self.width - self.sink) & (positions >= self.sink))
        return hidden.to(dtype) * torch.finfo(dtype).min

    def __call__(self, attention: Attention, batch: Batch) -> Tensor:
        mask = self.mask(batch.lengths, attention.view.keys.shape[2], attention.query.dtype)
        return kernels_for(mask.device).attend(replace(attention, bias=mask), batch)


class RoundedAttention:
    """A stand-in for the attention kernel that computes as an FP8 cache would, but no faster. It serves one run.

    Each layer's K, and its V, has one scale, which the first step sets. `in_place` spoils the cache, and spares a copy.
    """

    def __init__(self, in_place: bool = False) -> None:
        self._in_place = in_place
        self._layers: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, attention: Attention, batch: Batch) -> Tensor:
        exact = attention.view.keys, attention.view.values
        lengths = batch.lengths
        if (layer := exact[0].data_ptr()) not in self._layers:
            self._layers[layer] = [self.round_all(each, lengths.tolist()) for each in exact]
        rows = torch.arange(len(lengths), device=lengths.device)
        newest = (lengths - 1).clamp(min=0)
        for source, (rounded, scale) in zip(exact, self._layers[layer], strict=True):
            rounded[rows, :, newest] = to_fp8(source[rows, :, newest], scale)
        (keys, _), (values, _) = self._layers[layer]
        return kernels_for(lengths.device).attend(replace(attention, view=KVView(keys, values)), batch)

    def round_all(self, cache: Tensor, lengths: list[int]) -> tuple[Tensor, Tensor]:
        """A layer's K or V after rounding, and its scale."""
        largest = torch.stack([row[:, :length].abs().max() for row, length in zip(cache, lengths, strict=True)]).max()
        scale = largest.float().clamp(min=1e-30) / _LARGEST
        rounded = cache if self._in_place else cache.clone()
        for row in rounded:
            row.copy_(to_fp8(row, scale))
        return rounded, scale


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    codes = (values.float() / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(values.dtype)


Policy = Config | Window | RoundedAttention | None  # the last is dense
