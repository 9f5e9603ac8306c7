"""All that `bench`, `evaluation` and `cli` use of the library, beside its public interface and `models`. Not public."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sfi_compile.adapter import store
from sfi_compile.config import PRESETS, Config, preset_for, with_sampling, with_top_k
from sfi_compile.decode.exact.costs import DRAFT
from sfi_compile.decode.exact.planner import WIDTHS
from sfi_compile.decode.fp8 import cache_for
from sfi_compile.decode.layout import Layout
from sfi_compile.decode.loop import Hooks, Loop
from sfi_compile.decode.prefill import Prefill
from sfi_compile.decode.prompts import Prompt
from sfi_compile.decode.rows import Row
from sfi_compile.decode.settings import Settings
from sfi_compile.decode.transcript import Column
from sfi_compile.decode.watch import Watch
from sfi_compile.integrations.vllm import PRIVATE_ENVIRONMENT, choosing_flags, serve_command
from sfi_compile.integrations.vllm import check_version as check_vllm
from sfi_compile.kernels import kernels_for
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.step import Batch, Policy, Shape, Step, capacity_for
from sfi_compile.kernels.view import KVView
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.rules import Rules
from sfi_compile.models.static_cache import RewindableCache
from sfi_compile.runtime.boundaries import is_boundary
from sfi_compile.runtime.counters import Counts
from sfi_compile.runtime.room import check_memory
from sfi_compile.runtime.state import State

__all__ = [
    "OwnLoop", "Hooks", "Settings", "DRAFT", "WIDTHS",
    "CompiledModel", "forced_flags",
    "lone_state", "State", "Step", "Batch", "Attention", "KVView", "kernels_for",
    "check_vllm", "choosing_flags", "serve_command", "generate_load", "PRIVATE_ENVIRONMENT",
    "PRESETS", "preset_for", "budget_of", "most_read_whole", "with_sampling", "with_top_k",
    "check_memory", "is_boundary",
]  # fmt: skip


def generate_load(*arguments: Any) -> Any:
    from sfi_compile.integrations.vllm import private  # which needs vLLM

    return private.generate_load(*arguments)


def budget_of(config: Config) -> int:
    return config.sink + config.selected + config.recent


def most_read_whole(config: Config) -> int:
    """The longest context of which SFI leaves nothing out."""
    return Policy.of(config).most_read_whole


class OwnLoop:
    """The loop of `sfi_compile.generate`, on prompts that can be decoded from again and again."""

    state_share: float  # of the last run's state, scratch and sketches, over the cache's bytes
    draft_bytes: int  # of its drafts' weights

    def __init__(self, model: Any, rows: int, cache_dtype: str | None = None) -> None:
        self.decoder, self.cache_dtype = Decoder(model), cache_dtype
        self._cache, self._rows = cache_for(self.decoder, None, cache_dtype, exact=False), rows

    def prefill(self, ids: Tensor | list[Tensor], room: int) -> None:
        """`ids` has each row's, on the CPU, and up to `room` tokens may follow. The rows lie side by side."""
        self._make_room(ids, room)
        self._logits: Any = Prefill(self.decoder, self._cache, Watch()).feed(self._prompts)

    def fill_at_random(self, ids: Tensor, room: int) -> None:
        """As if by a prefill. All first tokens are equally likely."""
        self.prefill(ids[:, :1], 1)
        self._make_room(ids, room)
        for each in (*self._cache.pools, *self._cache.local):
            each.copy_(torch.randn_like(each, dtype=torch.bfloat16)) if each.itemsize == 1 else each.normal_()
        self._cache.rows, self._logits = [Row(each) for each in ids], torch.zeros_like(self._logits)

    def adopt(self, ids: Tensor, filled: RewindableCache) -> None:
        """Take that cache's memory, and what it holds for the K and V of `ids`. All first tokens are equally likely."""
        if not self._cache.rows:
            self.prefill(ids[:, :1], 1)
        pools = [each for layer in filled.layers for each in (layer.keys, layer.values)]
        layout = Layout.side_by_side(len(ids), filled.capacity)
        self._cache.hold(pools, layout, [Row(each) for each in ids], self._cache.local)
        self._set_prompts(ids)
        self._logits = torch.zeros_like(self._logits)

    def decode(self, config: Config, settings: Settings, hooks: Hooks) -> Generator[Column, None, None]:
        """Recurrent state and windows are put back afterwards."""
        rules = Rules(self.decoder.inner, {}, self.ids, torch.ones_like(self.ids), settings)
        shared = self.decoder, self._cache, self._prompts, config, settings, self._logits.shape[1]
        loop, local = Loop(*shared, hooks, rules, Watch()), [each.clone() for each in self._cache.local]
        try:
            yield from loop.columns(self.ids, self._logits)
        finally:
            self._cache.local = local
        self.draft_bytes = loop.draft_weight_bytes
        self.state_share = loop.state_bytes / self._cache.nbytes

    def least_bytes(self, share: float) -> float:
        """That a step reads: one token's weights, the windows, and that share of the other layers' K and V."""
        anatomy = self.decoder.anatomy
        stores = [anatomy.stores[site.store] for site in anatomy.sites]
        counts = [
            sum(min(len(row), each.window) if each.window else len(row) * share for row in self._prompts)
            for each in stores
        ]
        sizes = [
            each.position_bytes // (each.dtype.itemsize if self.cache_dtype and not each.window else 1)
            for each in stores
        ]
        return self.decoder.weight_bytes + sum(count * size for count, size in zip(counts, sizes, strict=True))

    def _make_room(self, ids: Tensor | list[Tensor], room: int) -> None:
        self._set_prompts(ids)
        self._cache.arrange([(0, 0)] * self._rows, [self.ids.shape[1] + room] * self._rows)

    def _set_prompts(self, ids: Tensor | list[Tensor]) -> None:
        self._prompts, self.ids = [Prompt.of(each) for each in ids], pad_sequence(list(ids), batch_first=True)
        self.decoder.rotary.longest = self.ids.shape[1]


class CompiledModel:
    """A model on the backend, which decodes from one static cache. Making it takes one step, on `tokens`."""

    def __init__(self, cache: RewindableCache, config: Config, tokens: Tensor) -> None:
        config = replace(config, strict=True)
        self.model: Any = torch.compile(cache.model, backend="sfi", options=vars(config))
        try:
            self.model(tokens, **cache.keywords)
        except RuntimeError as error:
            if "nothing to rewrite" in str(error):
                raise ValueError(error) from None
            raise
        self._states = [
            state for layer in cache.layers for state in store.states_of(layer.keys) if state.config == config
        ]

    @property
    def state_bytes(self) -> int:
        """0 if no layer runs SFI."""
        return sum(state.buffers.size_in_bytes() for state in self._states)

    def restart(self, config: Config, attend: Callable[..., Tensor] | None = None) -> None:
        """Go on with other options, or with `attend` in place of that kernel, in the same compiled graph."""
        for state in self._states:
            kernels = kernels_for(state.device)
            state.restart_with(config, replace(kernels, attend=attend or kernels.attend))


def forced_flags(cache: RewindableCache) -> list[Tensor]:
    """Of the backend's states on that cache. A head goes slow wherever one is set."""
    states = (state for layer in cache.layers if layer.keys is not None for state in store.states_of(layer.keys))
    return [state.buffers.state.forced for state in states if hasattr(state, "buffers")]


def lone_state(config: Config, layers: int, query: Tensor, heads: int, length: int) -> State:
    """For rows of up to `length` positions, with no model around it."""
    (rows, query_heads, _, size), capacity, device = query.shape, capacity_for(length), query.device
    shape = Shape(layers, rows, heads, query_heads // heads, size, size, capacity, rows * capacity, query.dtype, device)
    return State(
        config, shape, kernels_for(device), None, torch.zeros(len(Counts._fields), dtype=torch.int64, device=device)
    )
