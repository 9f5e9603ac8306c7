"""Finds a model spec in one pass of two tokens, whose cache returns many made-up positions.

Each attention must then get exactly those positions, under the mask that its layer's type calls for. That stands for
all later passes, which show the model no earlier position.

This module imports transformers, so it is itself imported late.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING

from sfi_compile.models.config import position_limit, rope_variants
from sfi_compile.models.probe.feed import OTHER_ATTENTION, BareCache
from sfi_compile.models.probe.reader import Reading
from sfi_compile.models.probe.spec import Expansion, ModelSpec, Site, StateKey, Store
from sfi_compile.models.probe.visibility import check_mask, seen_in
from sfi_compile.models.refusals import Unsupported

TOKENS = 2
_LEAST_POSITIONS = 1031  # enough to show a window that no layer type declares, and like no size of a head
_KNOWN_TYPES = (
    *("full_attention", "sliding_attention", "chunked_attention", "conv", "linear_attention"),
    *("hybrid", "hybrid_sliding", "moe", "mlp", "dummy"),
)


class Survey(BareCache):
    def __init__(
        self, config: Any, running_module: Callable[[], tuple[str, Any]], gives_length: bool, layers: list[Any] | None
    ) -> None:
        """Begins a pass. `running_module` gives the path of the innermost module being called, and that module."""
        self._running_module, self._gives_length = running_module, gives_length
        text = config.get_text_config(decoder=True)
        self._types, self._limit = getattr(text, "layer_types", None) or (), position_limit(config)
        self._chunk = getattr(text, "attention_chunk_size", None)
        if unknown := [kind for kind in self._types if kind not in _KNOWN_TYPES]:
            raise Unsupported(f"it has layers of the type {unknown[0]}")
        layers = layers or DynamicCache(config=config).layers
        known = {DYNAMIC_LAYER_TYPE_MAPPING.get(kind) for kind in _KNOWN_TYPES}
        if unknown := [type(layer).__name__ for layer in layers if type(layer) not in known]:
            raise Unsupported(f"it keeps a {unknown[0]} in its cache")
        self.layers = layers
        self._positions = max([_LEAST_POSITIONS, *((self._window(index) or 0) + 37 for index in range(len(layers)))])
        if self._limit and not rope_variants(config):
            self._positions = min(self._positions, self._limit)
        super().__init__(layers, self._positions - TOKENS if gives_length else None)
        self._noise: dict[tuple[torch.dtype, torch.device], Tensor] = {}
        self._stores: list[Store] = []
        self._probes: list[tuple[Tensor, Tensor]] = []
        self._written_by: list[int] = []
        self._sites: list[Site] = []
        self._expansions: list[Expansion | None] = []
        self._mixers: dict[str, list[StateKey]] = {}

    def spec(self) -> ModelSpec:
        if not self._stores:
            raise Unsupported("it caches no K and V")
        if {site.store for site in self._sites} != set(range(len(self._stores))):
            raise Unsupported(OTHER_ATTENTION)
        last_readers = {site.store: number for number, site in enumerate(self._sites)}
        windows = (getattr(layer, "sliding_window", None) for layer in self.layers)
        unkept = min((each for layer, each in enumerate(windows) if each and not self._window(layer)), default=math.inf)
        return ModelSpec(
            stores=tuple(self._stores),
            sites=tuple(self._sites),
            written_by=tuple(self._written_by),
            last_readers=tuple(last_readers[store] for store in range(len(self._stores))),
            cache_layers=self.layers,
            mixers=self._mixers,
            needs_length=self._gives_length,
            expansions=tuple(self._expansions),
            unkept_window=unkept,
        )

    def get_query_offset(self, *layer: Any, **named: Any) -> int:
        return self._positions - TOKENS

    def get_mask_sizes(self, query_length: int, *layer: Any, **named: Any) -> tuple[int, int]:
        return self._positions, 0

    def update_conv_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **others: Any) -> Tensor:
        self._mixers.setdefault(self._running_module()[0], []).append((layer_idx, "conv_states", state_idx))
        return super().update_conv_state(states, layer_idx, state_idx, **others)

    def update_recurrent_state(self, states: Tensor, layer_idx: int, state_idx: int = 0, **others: Any) -> Tensor:
        self._mixers.setdefault(self._running_module()[0], []).append((layer_idx, "recurrent_states", state_idx))
        return super().update_recurrent_state(states, layer_idx, state_idx, **others)

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if layer in self._written_by:
            raise Unsupported("a layer writes its cache twice")
        if keys.dim() != 4 or keys.shape[:3] != values.shape[:3] or (len(keys), keys.shape[2]) != (1, TOKENS):
            raise Unsupported("it does not cache one K and V for each token")
        kind = keys.device.type
        is_cast = torch.is_autocast_enabled(kind) and keys.dtype != torch.float64
        dtype, window = torch.get_autocast_dtype(kind) if is_cast else keys.dtype, self._window(layer)
        is_chunked = "chunked" in self._types[layer] if layer < len(self._types) else window == self._chunk
        probes = [self._made_up(each, 2 * len(self._stores) + which) for which, each in enumerate((keys, values))]
        if keys.shape[1] == 1 and (size := keys.shape[3] + values.shape[3]) < self._positions:
            # If this is latent attention, what it makes of these positions is its expansion.
            joined = torch.cat(probes, 3)
            joined[0, 0, :size] = torch.eye(size, device=keys.device)
            parts = joined.split([keys.shape[3], values.shape[3]], 3)
            probes = [part.to(like.dtype).contiguous() for part, like in zip(parts, probes, strict=True)]
        self._stores.append(
            Store(keys.shape[1], keys.shape[3], values.shape[3], dtype, window, bool(window and is_chunked))
        )
        self._written_by.append(layer)
        self._probes.append((probes[0], probes[1]))
        return self._probes[-1]

    def tokens_between(self, start: Any, stop: Any) -> int | None:
        if self._gives_length and start is self._length and stop != self._positions:
            raise Unsupported("it counts on from the cache's length, but not over its tokens")
        return None

    def scores_device(self, left: Tensor, right: Tensor) -> torch.device | None:
        is_scores = left.dim() > 2 and (left.shape[-2], right.shape[-1]) == (TOKENS, self._positions)
        return left.device if is_scores else None

    def attend(self, reading: Reading) -> Tensor:
        query = reading.query
        if query.dim() not in (3, 4) or query.shape[-2] != TOKENS or not self._stores:
            raise Unsupported(OTHER_ATTENTION)
        heads, (name, module) = query.shape[:-2].numel(), self._running_module()
        operands = [each.reshape(-1, *each.shape[-2:]) for each in (reading.key, reading.value)]
        stores = reversed(range(len(self._stores)))
        store = next((each for each in stores if self._is_read(each, operands, heads, reading.is_causal)), None)
        self._expansions.append(self._expansion(operands[0], operands[1], heads) if store is None else None)
        store = len(self._stores) - 1 if store is None else store
        is_writer = all(site.store != store for site in self._sites)
        self._check_mask(reading, store, is_writer)
        number = self._written_by[store] if is_writer else getattr(module, "layer_idx", len(self._sites))
        name = f"{name}[{len(self._sites)}]" if any(site.name == name for site in self._sites) else name
        self._sites.append(Site(name, number, store, heads, reading.is_spelled_out))
        return query.new_zeros(1, heads, TOKENS, reading.value.shape[-1], dtype=self._stores[store].dtype)

    def _window(self, layer: int) -> int | None:
        """The layer's window. One that can never fill is none."""
        window = getattr(self.layers[layer], "sliding_window", None) if layer < len(self.layers) else None
        return window if window and window < (self._limit or window + 1) else None

    def _made_up(self, like: Tensor, offset: int) -> Tensor:
        """Random K or V for all positions. They are views of one buffer, which spares memory."""
        shape, place = torch.Size((1, like.shape[1], self._positions, like.shape[3])), (like.dtype, like.device)
        stop = 16 * offset + shape.numel()
        if len(self._noise.get(place, ())) < stop:
            generator = torch.Generator(like.device).manual_seed(offset)
            self._noise[place] = torch.randn(stop + 2**14, dtype=like.dtype, device=like.device, generator=generator)
        return self._noise[place][16 * offset : stop].view(shape)

    def _is_read(self, store: int, operands: list[Tensor], query_heads: int, is_causal: bool) -> bool:
        """Whether the operands are that store's K and V, or each of its heads repeated."""
        heads, dtype = self._stores[store].heads, self._stores[store].dtype
        for operand, probe in zip(operands, self._probes[store], strict=True):
            probe = probe[0, :, None, : operand.shape[1] if is_causal else None]
            if len(operand) % heads or query_heads % heads or operand.shape[1:] != probe.shape[2:]:
                return False
            if not (operand.unflatten(0, (heads, -1)).to(dtype) == probe.to(dtype)).all():
                return False
        return True

    def _expansion(self, keys: Tensor, values: Tensor, query_heads: int) -> Expansion:
        """The newest store's expansion, if K and V are a linear function of it. That makes the store a latent one."""
        store, latent = self._stores[-1], torch.cat(self._probes[-1], 3)[0, 0].float()
        (length, size), rank = latent.shape, self._probes[-1][0].shape[3]
        if store.heads != 1 or not keys.shape[:2] == values.shape[:2] == (query_heads, length) or size >= length:
            raise Unsupported(OTHER_ATTENTION)
        expansion = Expansion(keys[:, :size].to(store.dtype, copy=True), values[:, :rank].to(store.dtype, copy=True))
        for operand, matrix in zip((keys, values), expansion, strict=True):
            error = latent[-8:, : matrix.shape[1]] @ matrix.float() - operand[:, -8:]
            if not error.norm() <= max(0.01, 4 * torch.finfo(store.dtype).eps) * operand[:, -8:].float().norm():
                raise Unsupported(OTHER_ATTENTION)
        self._stores[-1] = store._replace(key_size=size, value_size=rank, is_latent=True)
        return expansion

    def _check_mask(self, reading: Reading, number: int, is_writer: bool) -> None:
        mask, sinks, store = reading.mask, reading.sink_logits, self._stores[number]
        if sinks is not None and not (sinks == sinks[..., :1, :]).all():
            raise Unsupported("its sink logits differ from token to token")
        if mask is None and reading.is_causal and store.window is None:
            return
        if mask is None or mask.shape[-2:] != (TOKENS, self._positions + (sinks is not None)):
            raise Unsupported("its attention is not causal")
        if sinks is not None:  # the model may have subtracted the largest logit
            mask = mask[..., :-1] - mask[..., :-1].amax(-1, keepdim=True)
        # A layer may cache all, and still see only a window.
        count = int(seen_in(mask)[..., -1, :].sum(-1).max())
        if is_writer and store.window is None and 0 < count < self._positions - TOKENS:
            store = self._stores[number] = store._replace(window=count)
        check_mask(mask, store, TOKENS, self._positions)
