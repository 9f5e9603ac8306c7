"""Exact mode's state. Its loop owns the cache and says what each pass reads, so there is no trigger, guard or check."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from sfi_compile import kernels
from sfi_compile.config import Config
from sfi_compile.kernels.buffers import Attention, Evidence, Heads, Partials, Policy, Ranking, Rows, Shape, capacity_for
from sfi_compile.kernels.verification import MOST_QUERIES, STEPS_PER_NAT, Verification
from sfi_compile.runtime.selection import select_anew
from sfi_compile.selectors import NAMED_SELECTORS, LookaheadSelector, Selector

_SELECTOR_PASSES = 6  # over a share of the layers each: fewer would need more scratch, and more would not fill a GPU

_Part = TypeVar("_Part", Rows, Heads, Ranking)


def _rows_of(part: _Part, start: int, stop: int) -> _Part:
    return replace(part, **{name: tensor[start:stop] for name, tensor in vars(part).items() if tensor is not None})


class _Stack:
    """Layers of one shape. The Selector takes several at once, as if their rows were one batch."""

    def __init__(self, shape: Shape, policy: Policy, selector: Selector, selects: bool) -> None:
        self.shape, self._policy, self._selector = shape, policy, selector
        rows, sizes = shape.rows, (shape.layers, shape.rows, shape.heads)
        self._heads = Heads.allocate(replace(shape, layers=1, rows=shape.layers * rows), policy, False).layer(0)
        self.layers = [_rows_of(self._heads, layer * rows, (layer + 1) * rows) for layer in range(shape.layers)]
        self.slow = torch.ones(sizes[1:], dtype=torch.int32, device=shape.device)  # in a draft step
        self.all_slow = torch.ones_like(self.slow)
        self.masses = self.key_norms = None
        if not selects:
            return
        self.masses = torch.zeros(*sizes, MOST_QUERIES, shape.capacity, dtype=torch.uint8, device=shape.device)
        if isinstance(selector, LookaheadSelector):
            # With one query head its scores scale as its constants do, so it can read the bytes as they are.
            self._selector = LookaheadSelector(**{name: each * STEPS_PER_NAT for name, each in vars(selector).items()})
        else:
            self.key_norms = torch.zeros(*sizes, shape.capacity, device=shape.device)
        self._layers_a_pass = 1 if callable(selector) else math.ceil(shape.layers / _SELECTOR_PASSES)
        batch = replace(shape, rows=self._layers_a_pass * rows)
        self._rows, self._ranking = Rows.allocate(batch), Ranking.allocate(batch, policy)
        self._log_sums = torch.zeros(batch.rows, shape.heads, 1, device=shape.device)

    def select(self, kernel_set: kernels.Kernels, counts: Tensor, queries: Tensor) -> None:
        assert self.masses is not None
        layers, rows = self.shape.layers, self.shape.rows
        self._rows.spans.view(-1, rows, 3)[..., 1:] = counts[:, None]
        self._heads.slow.view(layers, rows, -1).copy_((counts > 0)[:, None])
        every_row, queries = torch.arange(layers * rows, device=counts.device), queries.repeat(layers)
        # Eight bytes an element, since indexing costs by the element.
        masses = self.masses.view(torch.int64).flatten(0, 1)
        for first in range(0, layers, self._layers_a_pass):
            start, stop = first * rows, min(first + self._layers_a_pass, layers) * rows
            logits, norms = masses[every_row[start:stop], :, queries[start:stop]].view(torch.uint8)[:, :, None], None
            if self.key_norms is not None:
                logits, norms = logits.float() / STEPS_PER_NAT, self.key_norms.flatten(0, 1)[start:stop]
            evidence = Evidence(logits, self._log_sums[: stop - start], norms, None)
            batch = _rows_of(self._rows, 0, stop - start), _rows_of(self._heads, start, stop)
            ranking = _rows_of(self._ranking, 0, stop - start)
            select_anew(kernel_set, self._selector, evidence, *batch, ranking, self._policy)


class ExactState:
    """Serves the ops of a one-token step and of a verifying pass. It knows a layer by the address of its K."""

    def __init__(self, config: Config, keys: list[Tensor], values: list[Tensor], selects: bool) -> None:
        """Without `selects`, no evidence is kept and every step is dense."""
        self.device = keys[0].device
        self.kernels = kernels.kernels_for(self.device)
        self._policy = replace(Policy.of(config), far_limit=None, drift_limit=None)
        selector = NAMED_SELECTORS[config.selector] if isinstance(config.selector, str) else config.selector
        by_shape: dict[Shape, list[Tensor]] = defaultdict(list)
        for layer_keys, layer_values in zip(keys, values, strict=True):
            rows, heads, length, head_size = layer_keys.shape
            sizes = (1, rows, heads, 1, head_size, layer_values.shape[3], capacity_for(length))
            by_shape[Shape(*sizes, layer_keys.dtype, self.device)].append(layer_keys)
        self._stacks: list[_Stack] = []
        self._places: dict[int, tuple[_Stack, int]] = {}
        for shape, members in by_shape.items():
            self._stacks.append(stack := _Stack(replace(shape, layers=len(members)), self._policy, selector, selects))
            self._places |= {member.data_ptr(): (stack, layer) for layer, member in enumerate(members)}
        self._dense_layers = {keys[layer].data_ptr() for layer in config.dense_layers}
        self._rows = Rows.allocate(self._stacks[0].shape)
        self._starts, self._ends = (torch.zeros_like(self._rows.closed) for _ in range(2))
        self._partials: dict[Shape, Partials] = {}
        self._is_draft = False

    def open_step(self, counts: Tensor, is_draft: bool) -> None:
        """Before a one-token step in which each row has `counts` [B] positions, the new one included, or 0."""
        self._rows.spans[:, 1:] = counts[:, None]
        self._is_draft = is_draft
        for stack in self._stacks if is_draft else ():
            # The way to read nothing, whatever a head has selected.
            stack.slow.copy_((counts == 0)[:, None])

    def open_verification(self, starts: Tensor, queries: Tensor) -> None:
        self._starts.copy_(starts)
        self._ends.copy_((starts + queries) * (queries > 0))

    def select_all(self, counts: Tensor, queries: Tensor) -> None:
        """Select among each row's first `counts` positions, by the last verification's query number `queries`."""
        for stack in self._stacks:
            stack.select(self.kernels, counts, queries)

    def verify(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, upcoming: Tensor | None
    ) -> Tensor:
        stack, layer = self._places[keys.data_ptr()]
        masses, norms = (None if each is None else each[layer] for each in (stack.masses, stack.key_norms))
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        inputs = Verification(query, keys, values, scale, self._starts, self._ends, masses, norms, upcoming)
        return self.kernels.verify(inputs)

    def attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, *terms: Any) -> Tensor:
        (stack, layer), (bias, scale, cap, sink_logits, upcoming) = self._places[keys.data_ptr()], terms
        assert bias is None and cap is None and sink_logits is None, "prefill has refused these"
        is_fast = self._is_draft and keys.data_ptr() not in self._dense_layers
        heads = replace(stack.layers[layer], slow=stack.slow if is_fast else stack.all_slow)
        if (shape := replace(stack.shape, group=query.shape[1] // keys.shape[1])) not in self._partials:
            self._partials[shape] = Partials.allocate(shape)
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        attention = Attention(query, keys, values, None, scale, None, None, False, upcoming)
        output = query.new_empty(*query.shape[:3], values.shape[3])
        policy = self._policy if is_fast else replace(self._policy, max_interval=1)
        self.kernels.attend(attention, output, self._rows, heads, self._partials[shape], None, policy)
        return output

    def _ignore(self, *arguments: Any) -> None:
        """The loop does these ops' work between steps."""

    trigger = select = join = _ignore
