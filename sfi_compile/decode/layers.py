"""Serves the `attend` op in the loop's steps. Layers that have one shape and one mask share a state."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config, check_dense_layers
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.attention import Attention, scale_for
from sfi_compile.kernels.step import BLOCK, Batch, Shape, capacity_for, next_power_of_2, round_up
from sfi_compile.kernels.view import KVView
from sfi_compile.models.boundaries import table_for
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported
from sfi_compile.models.tokenizers import find_tokenizer
from sfi_compile.runtime import counters
from sfi_compile.runtime.drafts import DraftState
from sfi_compile.runtime.notices import LEFT_DENSE, SLIDING, notices_for
from sfi_compile.runtime.ops import new_handle
from sfi_compile.runtime.state import State


class Kind(NamedTuple):
    shape: Shape  # of one layer
    window: int | None  # it sees only so many of the newest positions
    unfit: str | None  # why the kernels cannot take it
    dense: str | None  # why it reads all that it sees


def kinds_of(cache: Cache, config: Config, settings: Settings) -> list[Kind]:
    check_dense_layers(config, len(cache.keys) - 1)
    kinds, capacity = [], capacity_for(cache.capacity)
    # Rounded up, so that calls of about one size share their state and graphs.
    in_flight = next_power_of_2(sum(round_up(len(held) + settings.max_new_tokens, BLOCK) for held in cache.held))
    scratch = min(in_flight, len(cache.held) * capacity)
    for layer, (keys, group) in enumerate(zip(cache.keys, cache.groups, strict=True)):
        rows, heads, _, size = keys.shape
        shape = Shape(1, rows, heads, group, size, size, capacity, scratch, keys.dtype, keys.device)
        window, unfit = settings.windows.get(layer), kernels.why_unfit(keys.dtype, size, keys.device)
        if unfit and settings.exact:
            raise Unsupported(unfit)
        dense = unfit or (SLIDING if window else LEFT_DENSE if layer in config.dense_layers else None)
        kinds.append(Kind(shape, window, unfit, dense))
    return kinds


class Layers:
    """Holds a cache only from `bind` to `release`. Its CUDA graphs serve any other of the same shape."""

    def __init__(
        self,
        decoder: Decoder,
        names: list[str],
        kinds: list[Kind],
        config: Config,
        exact: bool,
        attend: Callable[..., Tensor] | None = None,
    ) -> None:
        """`attend` replaces that kernel."""
        self.device, self.handle, self._kinds = decoder.device, new_handle(self), kinds
        self.skipped = tuple((name, kind.dense) for name, kind in zip(names, kinds, strict=True) if kind.dense)
        self.rewritten = tuple(name for name, kind in zip(names, kinds, strict=True) if not kind.dense)
        # Of K, V and the sketch. The spare one aligns each layer's, or Triton would compile for each alignment.
        self._addresses = torch.zeros(len(kinds), 6, dtype=torch.int64, device=self.device)
        self._views: list[KVView] = []
        self.sketch_bytes = 0  # of the last call
        members: dict[Kind, list[int]] = defaultdict(list)
        for layer, kind in enumerate(kinds):
            members[kind].append(layer)
        self._places = [members[kind].index(layer) for layer, kind in enumerate(kinds)]
        self.states: dict[Kind, Any] = {}
        for kind, layers in members.items():
            own, shape = Config(max_interval=1) if kind.dense else config, replace(kind.shape, layers=len(layers))
            kernel_set = kernels.load_kernels("twin") if kind.unfit else kernels.kernels_for(self.device)
            kernel_set = replace(kernel_set, attend=attend or kernel_set.attend)
            if exact:
                self.states[kind] = DraftState(own, shape, kernel_set)
                continue
            weight = decoder.embedding
            table = table_for(own, self.device, partial(find_tokenizer, weight, [decoder.model]), notices_for(weight))
            tally = counters.counters_for(
                self.device, () if kind.dense else tuple(names[each] for each in layers), self.skipped
            )
            self.states[kind] = State(own, shape, kernel_set, table, tally)

    def bind(self, cache: Cache) -> None:
        """Sketches last for one call, whose second step makes them. So they follow whatever happens to the cache."""
        addresses = []
        for keys, values, kind, own in zip(cache.keys, cache.values, self._kinds, self._addresses, strict=True):
            state = self.states[kind]
            sketch = state.new_sketch(len(keys), keys.shape[2]) if isinstance(state, State) else None
            addresses.append([each.data_ptr() for each in (keys, values, *(sketch.tensors if sketch else [keys] * 3))])
            self._views.append(
                KVView(keys, values, addresses=own[:2], sketch=sketch and replace(sketch, addresses=own[2:]))
            )
        self._addresses[:, :5].copy_(torch.tensor(addresses, device="cpu"))
        self.sketch_bytes = sum(each.nbytes for view in self._views if view.sketch for each in view.sketch.tensors)

    def release(self) -> None:
        self._views = []

    def open(self, batch: Batch) -> None:
        for kind, state in self.states.items():
            seen = batch.lengths if kind.window is None else batch.lengths.clamp(max=kind.window)
            state.open(batch if kind.window is None else batch._replace(lengths=seen, firsts=batch.lengths - seen))

    def attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, *terms: Any
    ) -> Tensor:
        attention = Attention(query, self._views[layer], scale_for(query, scale), KVView(keys, values), *terms)
        return self.states[self._kinds[layer]].attend(self._places[layer], attention)

    def close(self) -> None:
        for state in self.states.values():
            state.close()

    @property
    def selecting(self) -> list[Any]:
        """The states of the layers that run SFI."""
        return [state for kind, state in self.states.items() if not kind.dense]
