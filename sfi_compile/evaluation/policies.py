"""The policies that are compared: SFI's presets, and dense attention on a smaller cache or in a window."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.config import LOW_BIT_DTYPES, MODEL_DTYPE
from sfi_compile.instruments import Attention, Batch, kernels_for

DENSE = "dense"
FLOOR = "rounding floor"  # dense, after a prefill in chunks of another size
FP8 = "FP8 cache"
CACHES = {"fp8": FP8} | {name: f"{name} cache" for name in LOW_BIT_DTYPES}  # the yardsticks that are dense on those
_SHARED_OPTIONS = {"sink", "selected", "recent", "dense_layers", "compiler", "tokenizer", "boundary_ids"}
_ROUNDED_PARTS = 8  # of a tensor, since rounding takes float32 copies
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def preset_config(preset: str, options: dict[str, Any]) -> Config:
    """A preset, with those of the user's options that all presets take."""
    shared = _SHARED_OPTIONS | (set() if preset == "paper" else {"prefill"})
    return Config(preset=preset, **{name: options[name] for name in options.keys() & shared})


def is_custom(options: dict[str, Any]) -> bool:
    """Whether the options change more of a preset than its budget."""
    return Config(**options) != preset_config(options.get("preset", "default"), options)


def sizes_of(config: Config) -> dict[str, int]:
    return {"sink": config.sink, "selected": config.selected, "recent": config.recent}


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
        view = attention.view
        capacity = view.keys.shape[2] * (1 if view.pages is None else view.pages.shape[1])
        mask = self.mask(batch.lengths, capacity, attention.query.dtype)
        return kernels_for(mask.device).attend(replace(attention, bias=mask), batch)


class RoundedAttention:
    """A stand-in for the attention kernel that computes as an FP8 cache would, but no faster. It serves one run.

    Each layer's K, and its V, has one scale, which the first step sets. `in_place` spoils the cache, and spares a copy.
    """

    def __init__(self, in_place: bool = False) -> None:
        self._in_place = in_place
        self._layers: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(self, attention: Attention, batch: Batch) -> Tensor:
        view, exact = attention.view, (attention.view.keys, attention.view.values)
        if (layer := view.keys.data_ptr()) not in self._layers:
            self._layers[layer] = [self.round_all(each) for each in exact]
        blocks, places = torch.arange(len(batch.lengths), device=view.keys.device), (batch.lengths - 1).clamp(min=0)
        if view.pages is not None:
            blocks, places = view.pages[blocks, places // view.keys.shape[2]], places % view.keys.shape[2]
        for source, (rounded, scale) in zip(exact, self._layers[layer], strict=True):
            rounded[blocks, :, places] = to_fp8(source[blocks, :, places], scale)
        (keys, _), (values, _) = self._layers[layer]
        view = replace(view, keys=keys, values=values, addresses=None)
        return kernels_for(keys.device).attend(replace(attention, view=view), batch)

    def round_all(self, cache: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's K or V after rounding, and its scale."""
        scale = torch.stack(cache.aminmax()).abs().max().float().clamp(min=1e-30) / _LARGEST
        rounded = cache if self._in_place else cache.clone()
        for part in rounded.chunk(_ROUNDED_PARTS):
            part.copy_(to_fp8(part, scale))
        return rounded, scale


def to_fp8(values: Tensor, scale: Tensor) -> Tensor:
    codes = (values.float() / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return (codes.float() * scale).to(values.dtype)


Decoding = Config | Window | RoundedAttention | None  # how a step attends; the last is dense


class Prefill(NamedTuple):
    """How a policy fills its cache. Policies that do it alike share one."""

    cache_dtype: str = MODEL_DTYPE
    is_rechunked: bool = False
    sampling: Config | None = None


@dataclass(frozen=True)
class Policy:
    name: str
    decoding: Decoding = None
    budget: dict[str, int] | None = None  # None for the yardsticks
    prefill: Prefill = Prefill()

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Policy":
        config = Config(**options)
        return cls(
            "custom" if is_custom(options) or config.preset == DENSE else config.preset, config, sizes_of(config)
        )

    @property
    def label(self) -> dict[str, Any]:
        """What tells its rows from others in the results."""
        return {"policy": self.name, "budget": self.budget}


def policies_for(chosen: Sequence[dict[str, Any]], presets: Sequence[str]) -> list[Policy]:
    """The user's own options, then those presets that would compute something else."""
    others = [vars(preset_config(name, chosen[0])) for name in presets]
    by_effect: dict[tuple[Any, ...], Policy] = {}
    for options in (*chosen, *others):
        config = Config(**options)
        effect = config.method, *(value for name, value in vars(config).items() if name not in ("preset", "tokenizer"))
        by_effect.setdefault(effect, Policy.of(options))
    return list(by_effect.values())
