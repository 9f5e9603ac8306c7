"""Exact mode's forward passes: the loop's compiled step, fast or dense, and a pass that verifies several tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.backend import raising
from sfi_compile.backend.lowering import lower_verification
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache, CacheView
from sfi_compile.decode.forward import Forward, compile_for_forward
from sfi_compile.decode.models import Decoder, Unsupported
from sfi_compile.passes.nodes import Refusal
from sfi_compile.passes.rewrite import check_dense_layers
from sfi_compile.passes.verification import rewrite_verification
from sfi_compile.runtime import ops
from sfi_compile.runtime.exact_state import ExactState
from sfi_compile.runtime.handles import handle_for
from sfi_compile.runtime.plan import Plan
from sfi_compile.torch_private.graphs import example_value
from sfi_compile.torch_private.tensors import mark_dynamic

_verified = WeakIdKeyDictionary()  # a model's embedding → batch size → the names of its layers


class Passes(Forward):
    def __init__(self, decoder: Decoder, cache: Cache, config: Config, selects: bool) -> None:
        check_dense_layers(config, len(cache.keys) - 1)
        # The state keeps `dense_layers` dense, on our kernels.
        super().__init__(decoder, cache, replace(config, dense_layers=()))
        self.state = ExactState(config, cache.keys, cache.values, selects)
        self._handles = [handle_for(self.state) for _ in cache.keys]  # a graph takes one for each group of layers
        self._names_by_rows = _verified.setdefault(decoder.embedding, {})

    def layer_names(self) -> list[str]:
        """Compiles the verifying pass if need be, so that a warm-up call does, and a refusal comes before any token."""
        if (rows := len(self._cache.held)) not in self._names_by_rows:
            lengths = torch.tensor([len(held) for held in self._cache.held], device=self._decoder.device)
            self.verify(lengths.new_zeros(rows, 2), lengths, torch.zeros_like(lengths))
        return self._names_by_rows[rows]

    def step(self, tokens: Tensor, lengths: Tensor, running: Tensor, is_draft: bool) -> Tensor:
        self.state.open_step((lengths + 1) * running, is_draft)
        return self(tokens, lengths, running)

    def verify(self, tokens: Tensor, lengths: Tensor, queries: Tensor) -> Tensor:
        """Write `tokens` [B, W] from `lengths` on, and return the logits [B, W, V] of each row's first `queries`."""
        self.state.open_verification(lengths, queries)
        mark_dynamic(tokens, 1)
        return self._call(_compiled_verification(self.config.compiler), tokens, lengths, queries)

    def run_step(self, plan: Plan, lowered: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        if plan.skipped:
            raise Unsupported(plan.skipped[0][1])
        return lowered(*inputs, *self._handles[: len(plan.groups)])

    def run_verification(self, names: list[str], lowered: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        self._names_by_rows[len(self._cache.held)] = names
        return lowered(*inputs, self._handles[0])


class _WindowView(CacheView):
    def __init__(self, keys: list[Tensor], values: list[Tensor], slots: Tensor) -> None:
        super().__init__(len(keys))
        self._keys, self._values, self._slots = keys, values, slots
        self._rows = torch.arange(len(slots), device=slots.device)[:, None]

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._keys[layer][self._rows, :, self._slots] = keys.transpose(1, 2)
        self._values[layer][self._rows, :, self._slots] = values.transpose(1, 2)
        return self._keys[layer], self._values[layer]


def _verification(
    decoder: Decoder, tokens: Tensor, lengths: Tensor, queries: Tensor, keys: list[Tensor], values: list[Tensor]
) -> Tensor:
    places = torch.arange(tokens.shape[1], device=tokens.device)
    slots = lengths[:, None] + places
    # Padding gets position 0, since its own may lie past the model's table.
    positions = slots * (places < queries[:, None])
    visible = torch.arange(keys[0].shape[2], device=tokens.device) <= positions[:, None, :, None]
    return decoder.logits(tokens, positions, visible, _WindowView(keys, values, slots), 0)


@functools.cache
def _compiled_verification(compiler: str) -> Callable[..., Tensor]:
    def backend(gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        try:
            rewritten, names = rewrite_verification(gm)
        except Refusal as refusal:
            return raising(Unsupported(str(refusal)))
        first_layer = rewritten.graph.find_nodes(op="call_function", target=ops.verify)[0]
        rows = example_value(first_layer.args[0]).shape[0]
        lowered = lower_verification(rewritten, example_inputs, compiler, rows)
        return lambda forward, inputs: forward.run_verification(names, lowered, inputs)

    return compile_for_forward(_verification, backend)
