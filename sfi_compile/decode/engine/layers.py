"""Serves the `attend` op in the loop's steps."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config
from sfi_compile.decode.engine.kinds import Kind
from sfi_compile.decode.engine.prefixes import can_share
from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.costs import PLAIN, Phase, Verification, draft_configs, width_of
from sfi_compile.kernels.attention import Attention, scale_for
from sfi_compile.kernels.common.step import Batch, Budget, round_up
from sfi_compile.kernels.common.view import KVView, Sketch
from sfi_compile.kernels.sampled import widest_step
from sfi_compile.models.boundaries import table_for
from sfi_compile.models.probe.spec import Store
from sfi_compile.models.tokenizers import find_tokenizer
from sfi_compile.runtime import counters
from sfi_compile.runtime.draft_weights import hint_as_drafted
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.methods.sampled import Sampled
from sfi_compile.runtime.methods.shared_prefix import Group, SharedPrefix
from sfi_compile.runtime.notices import notices_for
from sfi_compile.runtime.ops import new_handle
from sfi_compile.runtime.state import budget_of, new_state

SHARED = "shared-prefix"  # the phase of a plain step in which rows read their prefixes together
_UNSAMPLED = "unsampled"  # the states of all dense verifications
_DENSE = Config(preset="dense")
_SAMPLED_WIDTHS = (2, 4, 8)  # of a verification; a wider one's sample costs more than reading everything


class Layers:
    """The states of all attention layers. It holds a cache only from `bind` to `release`.

    Its CUDA graphs serve any other cache of the same shape.
    """

    def __init__(self, request: Request, kinds: list[Kind], shares: bool, attend: Callable[..., Tensor] | None) -> None:
        """Allocates the states, for prefixes too if it `shares`. With no window, `attend` replaces the dense kernel."""
        decoder, cache = request.decoder, request.cache
        self.device, self.handle, self._kinds = decoder.device, new_handle(self), kinds
        self.capacity = cache.page_table.capacity
        self._sites, self._attend = decoder.spec.sites, attend
        stores = [site.store for site in self._sites]
        self._writes = [stores.index(store) == number for number, store in enumerate(stores)]
        self._names: dict[Kind, list[str]] = defaultdict(list)
        self._places = []
        for site, kind in zip(self._sites, kinds, strict=True):
            self._places.append(len(self._names[kind]))
            self._names[kind].append(site.name)
        self.skipped = tuple(
            (site.name, kind.dense) for site, kind in zip(self._sites, kinds, strict=True) if kind.dense
        )
        self.rewritten = tuple(name for kind, names in self._names.items() if not kind.dense for name in names)

        # Of K, V, the sketch and codes. The spare one aligns each layer's, or Triton would compile for each alignment.
        self._addresses = torch.zeros(len(kinds), 8, dtype=torch.int64, device=self.device)
        self._pages = cache.pages_of()
        # A ring is one page, which its row names again and again.
        rows, turns = torch.arange(len(cache.rows), dtype=torch.int32, device=self.device), 1
        for store, view in zip(cache.stores, cache.views(), strict=True):
            turns = max(turns, -(-cache.page_table.capacity // view.page) if store.window else 1)
        self._ring_pages = rows[:, None].repeat(1, round_up(turns, 16))
        self._balances = [kind.shape.empty(1, kind.shape.heads, kind.shape.head_size) for kind in kinds]
        self._views: list[KVView] = []

        configs = _configs_by_phase(request, kinds) | ({SHARED: _DENSE} if shares else {})
        self._by_phase = {
            phase: {kind: self._new_state(request, kind, _DENSE if kind.dense else own, phase) for kind in self._names}
            for phase, own in configs.items()
        }
        # Of the phases of a round that may sample.
        self.budgets: dict[Phase, Budget] = {
            phase: budget_of(own, width_of(phase))
            for phase, own in configs.items()
            if phase not in (PLAIN, SHARED, _UNSAMPLED)
        }
        self.states = self._by_phase[PLAIN]
        for kind in self._names:
            sampling = [own for states in self._by_phase.values() if isinstance(own := states[kind], Sampled)]
            for state in sampling[1:]:
                state.share_slots(sampling[0])

    def _new_state(self, request: Request, kind: Kind, config: Config, phase: Phase) -> Method:
        kernel_set = kernels.load_kernels("reference") if kind.unfit else kernels.kernels_for(self.device)
        if kind.is_latent:
            kernel_set = kernel_set.replacing(attend=kernel_set.attend_latent)
        if self._attend is not None and kind.window is None:
            kernel_set = kernel_set.replacing(attend=self._attend)
        weight, names = request.decoder.embedding, tuple(self._names[kind])
        find = partial(find_tokenizer, weight, [request.decoder.model])
        table = table_for(config, self.device, find, notices_for(weight))
        # The report says where a dense pass has taken the sample's place.
        method = SHARED if phase == SHARED and request.config.method == "sampled" else request.config.method
        coverage = counters.Coverage(method, () if kind.dense else names, self.skipped)
        tally = counters.counters_for(self.device, coverage)
        if request.settings.exact:  # where the host counts instead
            tally = torch.zeros_like(tally)
        shape = replace(kind.shape, layers=len(names), width=width_of(phase))
        if phase == SHARED and can_share(kind):
            return SharedPrefix(config, shape, kernel_set, tally, table)
        return new_state(config, shape, tally, table, kernel_set)

    def bind(self, cache: Cache, sketches: dict[int, Sketch], groups: list[Group]) -> None:
        addresses, stored = [], cache.views()
        if self._pages is not None:
            self._pages.copy_(cache.page_table.entries)
        for site, kind, own, balance in zip(self._sites, self._kinds, self._addresses, self._balances, strict=True):
            view = stored[site.store]
            keys, values = _with_heads((view.keys, view.values), kind)
            sketch = view.sketch or (None if kind.dense else sketches.get(site.store))
            codes = view.codes
            tensors = keys, values, *(sketch.tensors if sketch else ()), *((codes.lines, codes.scales) if codes else ())
            addresses.append([each.data_ptr() for each in tensors] + [0] * (len(own) - len(tensors)))
            pages = self._ring_pages if kind.window else None if cache.stores[site.store].window else self._pages
            sketch = sketch and replace(sketch, balance=balance.copy_(sketch.balance), addresses=own[2:])
            self._views.append(KVView(keys, values, pages, addresses=own[:2], sketch=sketch, codes=codes))
        self._addresses.copy_(torch.tensor(addresses, device="cpu"))
        sketched = torch.tensor([row.sketched for row in cache.rows], device="cpu").to(self.device)
        for states in self._by_phase.values():
            for state in states.values():
                state.resume(sketched)
                if isinstance(state, SharedPrefix):
                    state.share(groups)

    def release(self) -> None:
        self._views = []

    def open(self, batch: Batch, depths: Tensor | None) -> None:
        for kind, state in self.states.items():
            state.open(batch if kind.window is None else _within_window(batch, depths, kind.window))

    @contextmanager
    def using(self, phase: Phase) -> Iterator[None]:
        """A block whose passes are of that phase."""
        self.states = self._by_phase[_UNSAMPLED if isinstance(phase, Verification) and not phase.is_sampled else phase]
        try:
            yield
        finally:
            self.states = self._by_phase[PLAIN]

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
    def selecting(self) -> list[Method]:
        """The states of the layers that run SFI."""
        return [state for kind, state in self.states.items() if not kind.dense]


def _configs_by_phase(request: Request, kinds: list[Kind]) -> dict[Phase, Config]:
    config, settings = request.config, request.settings
    configs: dict[Phase, Config] = {PLAIN: _DENSE if settings.exact else config}
    if settings.speculates:
        configs[_UNSAMPLED] = _DENSE
    shapes = [kind.shape for kind in kinds if not kind.dense]
    widest = min((widest_step(each.group, each.head_size, each.dtype) for each in shapes), default=1)
    if settings.exact:
        configs |= {draft: own for draft, own in draft_configs(config).items() if draft.width <= widest}
    elif settings.drafts and config.method == "sampled":
        configs |= {Verification(width, True): config for width in _SAMPLED_WIDTHS if width <= widest}
    return configs


def _with_heads(pair: tuple[Tensor, Tensor], kind: Kind) -> tuple[Tensor, Tensor]:
    if pair[0].shape[1] == kind.shape.heads:
        return pair
    keys, values = (each.expand(-1, kind.shape.heads, -1, -1) for each in pair)
    return keys, values


def _within_window(batch: Batch, depths: Tensor | None, store: Store) -> Batch:
    """The batch, whose rows start at the oldest position that their first token sees."""
    fed = (batch.lengths - (1 if batch.queries is None else batch.queries)).clamp(min=0)
    firsts, oldest = store.oldest_seen(fed), None
    if depths is not None:
        oldest = store.oldest_seen(fed[:, None] + depths.int()) - firsts[:, None]
    return batch._replace(lengths=batch.lengths - firsts, firsts=firsts, oldest=oldest)
