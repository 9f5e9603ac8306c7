"""Serves the `attend` op in the loop's steps. Layers that have one shape and one mask share a state."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config
from sfi_compile.decode.cache import FP8, Cache
from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.attention import Attention, scale_for
from sfi_compile.kernels.step import BLOCK, Batch, Policy, Shape, capacity_for, next_power_of_2, round_up
from sfi_compile.kernels.view import KVView, Sketch
from sfi_compile.models.anatomy import Site, Store
from sfi_compile.models.boundaries import table_for
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.refusals import Unsupported
from sfi_compile.models.tokenizers import find_tokenizer
from sfi_compile.runtime import counters
from sfi_compile.runtime.draft_weights import hint_as_drafted
from sfi_compile.runtime.drafts import DraftState
from sfi_compile.runtime.notices import LATENT, LEFT_DENSE, SLIDING, notices_for
from sfi_compile.runtime.ops import new_handle
from sfi_compile.runtime.state import State

_LATENT_GROUP = 16  # the most query heads that verify on a latent store together; more would not fit in a program


class Kind(NamedTuple):
    shape: Shape  # of one layer
    window: Store | None  # whose window the rows may outgrow
    unfit: str | None  # why the kernels cannot take it
    dense: str | None  # why it reads all that it sees
    is_latent: bool


def kinds_of(decoder: Decoder, cache: Cache, config: Config, settings: Settings) -> list[Kind]:
    """By site."""
    kinds, rows, capacity = [], len(cache.rows), capacity_for(cache.layout.capacity)
    needs = [len(row.marks) + limit for row, limit in zip(cache.rows, settings.limits(rows), strict=True)]
    # Rounded up, so that calls of about one size share their state and graphs.
    scratch = min(next_power_of_2(sum(round_up(need, BLOCK) for need in needs)), rows * capacity)
    for site in decoder.anatomy.sites:
        store = cache.stores[site.store]
        heads, sizes = _heads_of(site, store), (store.key_size, store.value_size)
        shape = Shape(1, rows, heads, site.query_heads // heads, *sizes, capacity, scratch, store.dtype, cache.device)
        shape = shape if cache.scales_of(site.store) is None else replace(shape, stored=FP8)
        # Such a small group leaves room for a key that is twice as wide.
        widest = max(store.key_size // (1 + store.is_latent), store.value_size)
        window = store if store.window and store.window < max(needs) else None
        if (unfit := kernels.why_unfit(store.dtype, widest, cache.device)) and settings.exact:
            raise Unsupported(unfit)
        reasons = {SLIDING: window, LEFT_DENSE: site.number in config.dense_layers, LATENT: store.is_latent}
        dense = unfit or next((reason for reason, holds in reasons.items() if holds), None)
        kinds.append(Kind(shape, window, unfit, dense, store.is_latent))
    return kinds


def _heads_of(site: Site, store: Store) -> int:
    """A latent store's one head poses as several."""
    counts = range(1, site.query_heads + 1) if store.is_latent else ()
    fitting = (count for count in counts if site.query_heads % count == 0 and site.query_heads <= count * _LATENT_GROUP)
    return next(fitting, store.heads)


class Layers:
    """Holds a cache only from `bind` to `release`. Its CUDA graphs serve any other of the same shape."""

    def __init__(
        self,
        decoder: Decoder,
        cache: Cache,
        kinds: list[Kind],
        config: Config,
        exact: bool,
        attend: Callable[..., Tensor] | None = None,
    ) -> None:
        """`attend` replaces that kernel."""
        self.device, self.handle, self._kinds = decoder.device, new_handle(self), kinds
        self._sites = decoder.anatomy.sites
        names, stores = [site.name for site in self._sites], [site.store for site in self._sites]
        self._writes = [stores.index(store) == number for number, store in enumerate(stores)]
        self.skipped = tuple((name, kind.dense) for name, kind in zip(names, kinds, strict=True) if kind.dense)
        self.rewritten = tuple(name for name, kind in zip(names, kinds, strict=True) if not kind.dense)
        # Of K, V and the sketch. The spare one aligns each layer's, or Triton would compile for each alignment.
        self._addresses = torch.zeros(len(kinds), 6, dtype=torch.int64, device=self.device)
        self._pages = cache.layout.table.to(self.device, torch.int32) if cache.layout.is_paged else None
        # A ring is one page, which its row names again and again.
        rows, turns = torch.arange(len(cache.rows), dtype=torch.int32, device=self.device), 1
        for store, (keys, _) in zip(cache.stores, cache.keys_and_values(), strict=True):
            turns = max(turns, -(-cache.layout.capacity // keys.shape[2]) if store.window else 1)
        self._ring_pages = rows[:, None].repeat(1, round_up(turns, 16))
        self._scales = [kind.shape.empty(2, kind.shape.heads) if kind.shape.stored else None for kind in kinds]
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
            if kind.is_latent:
                kernel_set = replace(kernel_set, attend=kernel_set.attend_latent)
            if attend is not None and kind.window is None:
                kernel_set = replace(kernel_set, attend=attend)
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
        addresses, stored = [], cache.keys_and_values()
        sketches: dict[int, Sketch | None] = {}
        if self._pages is not None:
            self._pages.copy_(cache.layout.table)
        for site, kind, own, scales in zip(self._sites, self._kinds, self._addresses, self._scales, strict=True):
            if scales is not None:
                scales.copy_(cache.scales_of(site.store))  # type: ignore[arg-type]
            state, (keys, values) = self.states[kind], _with_heads(stored[site.store], kind)
            if not sketches.get(site.store):
                sketches[site.store] = state.new_sketch(len(keys), keys.shape[2])
            sketch = None if kind.dense else sketches.get(site.store)
            addresses.append([each.data_ptr() for each in (keys, values, *(sketch.tensors if sketch else [keys] * 3))])
            pages = self._ring_pages if kind.window else None if cache.stores[site.store].window else self._pages
            self._views.append(
                KVView(keys, values, pages, scales, own[:2], sketch and replace(sketch, addresses=own[2:]))
            )
        self._addresses[:, :5].copy_(torch.tensor(addresses, device="cpu"))
        self.sketch_bytes = sum(
            each.untyped_storage().nbytes() for sketch in sketches.values() if sketch for each in sketch.tensors
        )

    def release(self) -> None:
        self._views = []

    def open(self, batch: Batch, width: int) -> None:
        for kind, state in self.states.items():
            state.open(batch if kind.window is None else _within_window(batch, width, kind.window))

    @contextmanager
    def drafting(self, policy: Policy) -> Iterator[None]:
        """In exact mode, whose steps are otherwise dense."""
        for state in self.selecting:
            state.drafting = policy
        try:
            yield
        finally:
            for state in self.selecting:
                state.drafting = None

    def attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, *terms: Any
    ) -> Tensor:
        terms = *terms[:-1], hint_as_drafted(terms[-1])
        new = KVView(*_with_heads((keys, values), self._kinds[layer])) if self._writes[layer] else None
        attention = Attention(query, self._views[layer], scale_for(query, scale), new, *terms)
        return self.states[self._kinds[layer]].attend(self._places[layer], attention)

    def close(self) -> None:
        for state in self.states.values():
            state.close()

    @property
    def selecting(self) -> list[Any]:
        """The states of the layers that run SFI."""
        return [state for kind, state in self.states.items() if not kind.dense]


def _with_heads(pair: tuple[Tensor, Tensor], kind: Kind) -> tuple[Tensor, Tensor]:
    if pair[0].shape[1] == kind.shape.heads:
        return pair
    keys, values = (each.expand(-1, kind.shape.heads, -1, -1) for each in pair)
    return keys, values


def _within_window(batch: Batch, width: int, store: Store) -> Batch:
    """Its rows start at the oldest position that their first token sees."""
    fed = (batch.lengths - (1 if batch.queries is None else batch.queries)).clamp(min=0)
    firsts, oldest = store.oldest_seen(fed), None
    if batch.queries is not None:
        positions = fed[:, None] + torch.arange(width, dtype=fed.dtype, device=fed.device)
        oldest = store.oldest_seen(positions) - firsts[:, None]
    return batch._replace(lengths=batch.lengths - firsts, firsts=firsts, oldest=oldest)
