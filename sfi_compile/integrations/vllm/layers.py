"""A worker's attention layers: which run SFI, their states and their views. Layers of one shape share a state."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile import kernels
from sfi_compile.backend import checked_config
from sfi_compile.config import Config, check_dense_layers
from sfi_compile.integrations.vllm import config_of, monitor, pages
from sfi_compile.integrations.vllm.low_bit import CodedLayers
from sfi_compile.integrations.vllm.prefill import Prefills
from sfi_compile.integrations.vllm.private import Engine, Layer, runner
from sfi_compile.integrations.vllm.private.balance import MadeUp
from sfi_compile.integrations.vllm.rows import Taken
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.balance import balance_of
from sfi_compile.kernels.common.step import BLOCK, Shape, capacity_for, round_up
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit import signs_for
from sfi_compile.kernels.low_bit.rebalance import rebalance
from sfi_compile.kernels.sampled import rotation_for, widest_step
from sfi_compile.models.boundaries import table_for
from sfi_compile.runtime import counters
from sfi_compile.runtime.methods import Method
from sfi_compile.runtime.methods.sampled import Sampled
from sfi_compile.runtime.notices import LEFT_DENSE, SLIDING, Notices
from sfi_compile.runtime.room import total_memory
from sfi_compile.runtime.state import METHODS, budget_of, needs_sketch, new_state

# Rows that share a prefix can together be longer than the cache. So the scratch is for so many times the positions that
# the device could hold: fewer for a Selector or for drafts, whose scratch is large.
_SHARING, _LEAST_SHARING = 8, 2
_TURN_WIDTH, MOST_TURNS = 16, 4  # the most tokens of a turn that is sampled, and the most such turns of a step
_TURN_SAMPLES = 3  # in a shorter prefix than so many, dense attention is faster on an H100


class Call(NamedTuple):
    """The tensors of one layer's call, each [tokens, heads, size]."""

    query: Tensor
    keys: Tensor
    values: Tensor
    output: Tensor


class _Place(NamedTuple):
    state: int
    number: int  # among that state's layers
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
        self._config = config = config_of(engine.options)
        check_dense_layers(config, engine.last_layer)
        reasons = dict.fromkeys((layer.name for layer in engine.layers), "it has another attention backend")
        reasons |= {layer.name: engine.oddity or why_dense(layer, config, engine.longest) or "" for layer in layers}
        skipped = tuple((name, reason) for name, reason in reasons.items() if reason)
        self.rewritten = rewritten = [layer for layer in layers if not reasons[layer.name]]
        coded = [layer for layer in layers if layer.impl.key_bits]
        self.served = [layer for layer in layers if layer in rewritten or layer in coded]  # only our kernels read codes
        if engine.is_speaker:
            monitor.announce(config, len(rewritten), skipped)
        if not rewritten:
            Notices().runs_dense(*skipped[0], config.strict)
        self.places: dict[str, _Place] = {}
        self.states, self.turn_states, self.coverages = list[Method](), list[Method](), list[counters.Coverage]()
        self._has_sketch = needs_sketch(config, engine.longest)
        self._keeps_selection = METHODS[config.method].keeps_selection
        self.can_be_plain = not (coded or self._keeps_selection)  # a step may leave all its rows to vLLM
        self.prefills: Prefills | None = None
        self.coded: CodedLayers | None = None
        self.balances: dict[str, Tensor] = {}
        self._pass, self._called, self._scales, self._views = None, set[str](), list[_Scales](), WeakIdKeyDictionary()
        # Pages that a connector holds could not be coded again.
        self._keeps_balance, self._balanced = bool(engine.connectors), set[str]()
        if self.served:
            self.device = self.served[0].device
            self._choose_widths(engine)
            self.prefills = Prefills(engine, config, rewritten) if rewritten else None
            self._allocate(engine, skipped, coded)

    def _choose_widths(self, engine: Engine) -> None:
        widest = 1 if self._keeps_selection else min(map(_widest_step, self.served))
        self.widths = [each for each in engine.step_widths if each <= widest and not engine.is_exact] or [1]
        self.turn_width = min(_TURN_WIDTH, widest)
        self.most_read_whole = budget_of(self._config, self.widths[-1]).most_read_whole
        turns = budget_of(self._config, self.turn_width)
        self.most_turn_read_whole = max(turns.most_read_whole, _TURN_SAMPLES * turns.selected)
        if engine.is_speaker and self.rewritten and engine.step_widths[-1] > 1:
            monitor.announce_drafts(engine.is_exact, engine.step_widths[-1], widest, self.most_read_whole)

    def _allocate(self, engine: Engine, skipped: counters.Skipped, coded: list[Layer]) -> None:
        config, device, members, tallies = self._config, self.device, defaultdict(list), []
        table = table_for(checked_config(options=config), device, engine.tokenizer, Notices())
        self.wants_tokens, self.room = table is not None, self._room_for(engine)
        capacity = capacity_for(engine.longest)
        for layer in self.served:
            (heads, size), (dtype, stored) = layer.heads_and_size, layer.dtypes
            sizes = heads, layer.impl.num_heads // heads, size, size, capacity, self.room
            shape = Shape(1, engine.slots, *sizes, dtype, device, stored, layer.impl.key_bits, True, self.widths[-1])
            members[shape, layer in self.rewritten].append(layer)
        # What the whole process shares must not sleep.
        for (shape, is_rewritten), own in members.items():
            coverage = counters.Coverage(config.method, tuple(layer.name for layer in own) * is_rewritten, skipped)
            self.coverages.append(coverage)
            tallies.append(counters.counters_for(device, coverage))
            rotation_for(shape.head_size, device), signs_for(device)
        has_turns = config.method == "sampled" and self.prefills and not self.prefills.reason and self.turn_width > 1
        with engine.sleeping_pool():
            self.coded = CodedLayers(engine, coded) if coded else None
            for each in engine.layers:
                self.balances[each.name] = torch.ones(*each.heads_and_size, dtype=torch.float32, device=device)
            for ((shape, is_rewritten), own), counts in zip(members.items(), tallies, strict=True):
                shape, chosen = replace(shape, layers=len(own)), config if is_rewritten else Config(preset="dense")
                self._add(own, state := new_state(chosen, shape, counts, table))
                if has_turns:
                    self._add_for_turns(state, counts)
        if self.coded and engine.is_speaker:
            monitor.announce_codes(coded[0].impl.key_bits, len(coded), engine.slots, self.coded.edges.values())

    def _add(self, layers: list[Layer], state: Method) -> None:
        self._scales += [_Scales(layers, state.shape.heads)] if layers[0].scales else []
        for number, layer in enumerate(layers):
            scales = self._scales[-1].by_layer[number] if layer.scales else None
            self.places[layer.name] = _Place(len(self.states), number, scales)
        self.states.append(state)

    def _add_for_turns(self, state: Method, counts: Tensor) -> None:
        room = min(MOST_TURNS * state.shape.capacity, self.room)
        shape = replace(state.shape, scratch=room, is_ragged=False, width=self.turn_width, most_rows=MOST_TURNS)
        self.turn_states.append(twin := new_state(state.config, shape, counts))
        if isinstance(twin, Sampled) and isinstance(state, Sampled):
            twin.share_slots(state)

    def _room_for(self, engine: Engine) -> int:
        sharing = _LEAST_SHARING if self._keeps_selection else max(_SHARING // self.widths[-1], _LEAST_SHARING)
        capacity = capacity_for(engine.longest)
        held = total_memory(self.device) // sum(map(position_bytes, self.served))
        return min(engine.slots * capacity, max(round_up(sharing * held, BLOCK), capacity))

    def refresh_scales(self) -> None:
        for scales in self._scales:
            scales.refresh()

    def find_balance(self, layer: Layer, call: Call, cache: Tensor, made_up: MadeUp) -> None:
        """Sets the layer's balance. What its pages hold from earlier weights stays readable."""
        if layer.name not in self.places or call.keys is None or layer.shares_cache_of:
            return
        if layer.impl.key_bits and self._keeps_balance and layer.name in self._balanced:
            return
        self._balanced.add(layer.name)
        balance = balance_of(*(each[: made_up.tokens].transpose(0, 1) for each in (call.query, call.keys)))
        if layer.impl.key_bits and len(written := made_up.pages_of(layer.name)):
            rebalance(self.view(layer, cache, None), torch.as_tensor(written, device=layer.device), balance)
        self.balances[layer.name].copy_(balance)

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

    def view(self, layer: Layer, cache: Tensor, table: Tensor | None) -> KVView:
        if cache not in self._views:
            balance = self.balances[layer.shares_cache_of or layer.name]
            if self.coded and (key_bits := layer.impl.key_bits):
                self._views[cache] = pages.low_bit_view(cache, self.coded.edges[layer.name], balance, key_bits)
            else:
                self._views[cache] = pages.view_of(cache, *layer.dtypes, balance if self._has_sketch else None)
        return replace(self._views[cache], pages=table, scales=self.places[layer.name].scales)

    def attend(
        self, layer: Layer, states: list[Method], taken: Taken, call: Call, view: KVView, is_counted: bool
    ) -> None:
        """Writes attention for the rows that are `taken` into the call's output. It stores any K and V as codes."""
        (which, number, _), given, tokens = self.places[layer.name], layer.impl.given, taken.part.tokens

        def by_row(flat: Tensor) -> Tensor:
            return flat.unflatten(0, (-1, taken.width)).transpose(1, 2)

        query, stores = by_row(call.query[tokens]), view.codes is not None and states is self.states
        new = KVView(by_row(call.keys[tokens]), by_row(call.values[tokens])) if stores else None
        sinks = None if given.sinks is None else given.sinks.expand(len(query), -1)
        with taken.part.written(call.output) as output:
            attention = Attention(
                query, view, given.scale, new, cap=given.cap, sink_logits=sinks, output=by_row(output)
            )
            states[which].attend(number, attention, is_counted)
        states[which].settle()  # the graph may end here


def position_bytes(layer: Layer) -> int:
    (heads, size), key_bits, (read, stored) = layer.heads_and_size, getattr(layer.impl, "key_bits", None), layer.dtypes
    return heads * (pages.low_bit_bytes(size, key_bits, read) if key_bits else 2 * size * stored.itemsize)


def _widest_step(layer: Layer) -> int:
    heads, size = layer.heads_and_size
    return widest_step(layer.impl.num_heads // heads, size, layer.dtypes[0])
