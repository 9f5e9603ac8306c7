"""A worker's attention layers: which run SFI, their states, and their steps. Layers of one shape share a state.

A model may run its layers in any order, and more than once. So the host opens and closes a step, around vLLM's graph.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile import kernels
from sfi_compile.backend import checked_config
from sfi_compile.config import Config, check_dense_layers
from sfi_compile.integrations.vllm import config_of, log, monitor, pages, private
from sfi_compile.integrations.vllm.low_bit import CodedLayers
from sfi_compile.integrations.vllm.prefill import Prefills, SampledRow
from sfi_compile.integrations.vllm.private import Engine, Layer, runner
from sfi_compile.integrations.vllm.private.balance import MadeUp
from sfi_compile.integrations.vllm.private.runner import Scheduled
from sfi_compile.integrations.vllm.rows import Rows, Taken
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.balance import balance_of
from sfi_compile.kernels.common.step import BLOCK, Shape, capacity_for, round_up
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.rebalance import rebalance
from sfi_compile.models.boundaries import table_for
from sfi_compile.runtime import counters
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.notices import LEFT_DENSE, SLIDING, Notices
from sfi_compile.runtime.room import total_memory
from sfi_compile.runtime.state import METHODS, budget_of, needs_sketch, new_state

# Rows that share a prefix can together be longer than the cache. So the scratch is for so many times the positions that
# the device could hold: fewer for a Selector, whose scratch is large.
_SHARING, _SHARING_WITH_SELECTOR = 8, 2


class Call(NamedTuple):
    """The tensors of one layer's call, each [tokens, heads, size]."""

    query: Tensor
    keys: Tensor
    values: Tensor
    output: Tensor


class _Place(NamedTuple):
    state: Method
    number: int  # among the state's layers
    scales: Tensor | None


class _Scales:
    """Some layers' FP8 scales, as views take them. New weights bring new ones, and vLLM tells no backend."""

    def __init__(self, layers: list[Layer], heads: int) -> None:
        self._layers, self.by_layer = layers, torch.empty(len(layers), 2, heads, device=layers[0].device).float()
        counts = [each.numel() for layer in layers for each in layer.scales]
        places = (each.expand(heads) for each in torch.arange(sum(counts), device=layers[0].device).split(counts))
        self._places = torch.cat(list(places))

    def refresh(self) -> None:
        stored = torch.cat([each.view(-1) for layer in self._layers for each in layer.scales]).float()
        torch.index_select(stored, 0, self._places, out=self.by_layer.view(-1))


def why_dense(layer: Layer, config: Config, longest: int) -> str | None:
    most = budget_of(config).most_read_whole
    if layer.oddity or layer.slides:
        return layer.oddity or SLIDING
    if config.dense_layers and layer.number in config.dense_layers:
        return LEFT_DENSE
    if longest <= most:
        return f"SFI reads contexts of up to {most} tokens whole, and max_model_len is {longest}"
    return kernels.why_unfit(layer.dtypes[0], layer.impl.head_size, layer.device)


class Layers:
    def __init__(self, engine: Engine, layers: list[Layer]) -> None:
        """Allocates all memory for the `layers` that have this backend."""
        config = config_of(engine.options)
        check_dense_layers(config, engine.last_layer)
        reasons = dict.fromkeys((layer.name for layer in engine.layers), "it has another attention backend")
        reasons |= {layer.name: why_dense(layer, config, engine.longest) or "" for layer in layers}
        skipped = tuple((name, reason) for name, reason in reasons.items() if reason)
        rewritten = [layer for layer in layers if not reasons[layer.name]]
        coded = [layer for layer in layers if layer.impl.key_bits]
        layers = [layer for layer in layers if layer in rewritten or layer in coded]  # only our kernels read codes
        if engine.is_speaker:
            monitor.announce(config, len(rewritten), skipped, engine.drafts)
        self.places: dict[str, _Place] = {}
        self._states, self._scales = list[Method](), list[_Scales]()
        self._budget, self._has_sketch = budget_of(config), needs_sketch(config, engine.longest)
        self._keeps_selection = METHODS[config.method].keeps_selection
        self._pass, self._called = None, set[str]()
        self.prefills: Prefills | None = None
        self._balances = {
            each.name: torch.ones(*each.heads_and_size, dtype=torch.float32, device=each.device)
            for each in engine.layers
        }
        if not rewritten:
            Notices().runs_dense(*skipped[0], config.strict)
        if not layers:
            return
        if coded:
            self.coded = CodedLayers(engine, coded)
            if engine.is_speaker:
                monitor.announce_codes(coded[0].impl.key_bits, len(coded), engine.slots, self.coded.edges.values())

        device, members, tallies = layers[0].device, defaultdict(list), []
        table = table_for(checked_config(options=config), device, engine.tokenizer, Notices())
        self._scratch = _scratch_for(engine, config, layers)
        for layer in layers:
            impl, (dtype, stored) = layer.impl, layer.dtypes
            sizes = impl.num_kv_heads, impl.num_heads // impl.num_kv_heads, impl.head_size, impl.head_size
            room = capacity_for(engine.longest), self._scratch
            shape = Shape(1, engine.slots, *sizes, *room, dtype, device, stored, impl.key_bits, is_ragged=True)
            members[shape, layer in rewritten].append(layer)
        for (shape, is_rewritten), own in members.items():
            shape = replace(shape, layers=len(own))
            coverage = counters.Coverage(config.method, tuple(layer.name for layer in own) * is_rewritten, skipped)
            tallies.append(counters.counters_for(device, coverage))
            state = new_state(config if is_rewritten else Config(preset="dense"), shape, tallies[-1], table)
            self._states.append(state)
            self._scales += [_Scales(own, shape.heads)] if own[0].scales else []
            for number, layer in enumerate(own):
                scales = self._scales[-1].by_layer[number] if layer.scales else None
                self.places[layer.name] = _Place(state, number, scales)
        self._rows, self._views = Rows(engine.slots, device, table is not None, bool(coded)), WeakIdKeyDictionary()
        self._monitor = (
            monitor.Monitor(tallies, private.log_interval(), monitor.tell_of_steps) if engine.is_speaker else None
        )
        self.prefills = Prefills(engine, config, rewritten) if rewritten else None
        self._newest: tuple[Scheduled | None, Taken | None] = None, None
        self._has_overflowed = False

    def take(self, rows: int, most_tokens: int) -> Taken | None:
        """Opens the step that is being prepared, which has so many rows with up to so many tokens each."""
        if (step := runner.scheduled()) is None:
            return self._open(self._rows.take_made_up(rows)) if most_tokens == 1 else None
        if step is not self._newest[0]:  # each of vLLM's groups of layers asks
            self._newest = step, (taken := self._rows.take(step, rows))
            if taken is not None:
                self._open(taken)
                step.afterwards.append(self._close)
            if taken and taken.positions > self._scratch and not self._has_overflowed:
                self._has_overflowed = True
                log.warning("SFI has room for %d tokens a step. Requests past that run dense.", self._scratch)
        return self._newest[1]

    def _open(self, taken: Taken) -> Taken:
        for scales in self._scales:
            scales.refresh()
        for state in self._states:
            state.fits_budget = self._are_read_whole(taken)
            state.open(taken.batch)
        return taken

    def _close(self) -> None:
        for state in self._states:
            state.close()
        if self._monitor is not None:
            self._monitor.refresh()

    def find_balance(self, layer: Layer, call: Call, cache: Tensor, made_up: MadeUp) -> None:
        """Sets the layer's balance. What its pages hold from earlier weights stays readable."""
        if layer.name not in self.places or call.keys is None or layer.shares_cache_of:
            return
        balance = balance_of(*(each[: made_up.tokens].transpose(0, 1) for each in (call.query, call.keys)))
        if layer.impl.key_bits and len(written := made_up.pages_of(layer.name)):
            rebalance(self.view(layer, cache, None), torch.as_tensor(written, device=layer.device), balance)
        self._balances[layer.name].copy_(balance)
        self._rows.renew()

    def note_call(self, layer: Layer) -> bool:
        """Notes a call, and says whether it is the layer's first in this pass. The first pass comes at vLLM's start."""
        if (current := runner.forward_pass()) is not self._pass:
            self._pass, self._called = current, set()
        is_first = layer.name not in self._called
        if not is_first and layer.name in self.places and self._keeps_selection:
            problem = f"{layer.name} runs more than once a step, so it cannot reuse one selection"
            raise ValueError(f"{problem}. Use the preset 'default' or 'fast'.")
        self._called.add(layer.name)
        return is_first

    def serves(self, taken: Taken) -> bool:
        """Whether SFI attends. Beside a prefill, rows too short to scan stay dense, which spares many launches."""
        return taken.is_all or self._keeps_selection or not self._are_read_whole(taken)

    def _are_read_whole(self, taken: Taken) -> bool:
        return taken.longest is not None and taken.longest <= self._budget.most_read_whole

    def take_prefills(self) -> list[SampledRow]:
        if rows := self.prefills.take() if self.prefills else []:
            for scales in self._scales:
                scales.refresh()
        return rows

    def view(self, layer: Layer, cache: Tensor, table: Tensor | None) -> KVView:
        if cache not in self._views:
            balance = self._balances[layer.shares_cache_of or layer.name]
            if key_bits := layer.impl.key_bits:
                self._views[cache] = pages.low_bit_view(cache, self.coded.edges[layer.name], balance, key_bits)
            else:
                self._views[cache] = pages.view_of(cache, *layer.dtypes, balance if self._has_sketch else None)
        return replace(self._views[cache], pages=table, scales=self.places[layer.name].scales)

    def attend(self, layer: Layer, taken: Taken, call: Call, cache: Tensor, table: Tensor, is_counted: bool) -> None:
        """Writes attention for the rows that are `taken` into the call's output. A coded layer stores K and V too."""
        state, number, _ = self.places[layer.name]
        view, impl = self.view(layer, cache, table[taken.rows]), layer.impl
        query, output = call.query[taken.tokens, :, None], call.output[taken.tokens, :, None]
        new = KVView(call.keys[taken.tokens, :, None], call.values[taken.tokens, :, None]) if view.codes else None
        sinks, cap = None if impl.sinks is None else impl.sinks.expand(len(query), -1), impl.logits_soft_cap or None
        attention = Attention(query, view, impl.scale, new, cap=cap, sink_logits=sinks, output=output)
        state.attend(number, attention, is_counted)
        state.settle()  # the graph may end here


def _position_bytes(layer: Layer) -> int:
    size, key_bits = layer.impl.head_size, layer.impl.key_bits
    return pages.low_bit_bytes(size, key_bits, layer.dtypes[0]) if key_bits else 2 * size * layer.dtypes[1].itemsize


def _scratch_for(engine: Engine, config: Config, layers: list[Layer]) -> int:
    position = sum(each.impl.num_kv_heads * _position_bytes(each) for each in layers)
    sharing = _SHARING_WITH_SELECTOR if METHODS[config.method].keeps_selection else _SHARING
    capacity, held = capacity_for(engine.longest), total_memory(layers[0].device) // position
    return min(engine.slots * capacity, max(round_up(sharing * held, BLOCK), capacity))
