"""Reads flex_attention: its block mask, and a score function that scales, caps, adds and masks."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from sfi_compile.adapter import flex
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Editor
from sfi_compile.passes.graph.nodes import equal, is_used, outputs_of, shape_of
from sfi_compile.passes.matching.masks import Term, identity_of
from sfi_compile.passes.matching.scores import Scores, read_scores
from sfi_compile.passes.matching.spellings import Spelling, fused_spelling

FLEX = "flex_attention"


@dataclass(frozen=True)
class _Function:
    """The values of a mask function under its block tables, or the bias of a score function."""

    attention: fx.Node
    function: fx.Node
    captured: tuple[Any, ...]
    tables: tuple[Any, ...] = ()  # counts and indices of the partial blocks, then of the full ones
    block_size: Any = None

    @property
    def dtype(self) -> torch.dtype:
        return torch.bool if self.tables else torch.float32

    def identity(self) -> Hashable:
        numbers = {node: number for number, node in enumerate(_graph_of(self.function).nodes)}
        code = [
            (node.op != "placeholder" and node.target, fx.map_arg((node.args, node.kwargs), lambda n: (numbers[n],)))
            for node in numbers
        ]
        holds_more = any(node.op in ("get_attr", "call_module") for node in numbers)
        inputs = identity_of((self.captured, self.tables, self.block_size), self.attention)
        return self.function if holds_more else repr(code), inputs

    def varies_by_head(self, rows: Any) -> bool:
        return self._reads(1) or any(not equal(shape_of(table)[1], 1) for table in self.tables if table)

    def build(self, editor: Editor, rows: Any, query_heads: Any) -> fx.Proxy:
        query, keys = self.attention.args[:2]
        sizes = editor.sizes(
            (rows if self._reads(0) else 1, query_heads if self._reads(1) else 1, 1, shape_of(keys)[2])
        )
        values = editor.call(flex.evaluate, self.function, self.captured, sizes, query, not self.tables)
        return editor.call(flex.apply_blocks, values, self.tables, self.block_size) if self.tables else values

    def _reads(self, index: int) -> bool:
        """Whether the function reads the row (0) or the head (1)."""
        return bool(_graph_of(self.function).find_nodes(op="placeholder")[index + (not self.tables)].users)


def read_flex(node: fx.Node) -> Spelling:
    arguments: Any = node.args
    query, _, _, score_function, blocks, scale, _, score_captured, mask_captured = arguments
    results = [user for user in node.users if op_name(user) == "getitem" and user.args[1] == 0]
    if len(results) != 1 or is_used(node, apart_from=results):
        raise Refusal("flex_attention's log-sums are used")
    if not equal(shape_of(query)[2], 1):
        raise Refusal("flex_attention has several queries")
    graph = _graph_of(score_function)
    score = graph.find_nodes(op="placeholder")[0]
    modified = read_scores(outputs_of(graph)[0], graph.output_node(), score)
    factors = (*modified.scale, *(modified.cap or ()))
    if modified.query_factors or any(isinstance(value, fx.Node) for value, _ in factors):
        raise Refusal("the score function scales by something other than a constant")
    if any(is_used(part, apart_from=(*modified.parts, graph.output_node())) for part in modified.parts):
        raise Refusal("the score function does more than scale, cap, add and mask")

    terms = [Term(_Function(node, blocks[-1], tuple(mask_captured), tuple(blocks[2:6]), blocks[-2]))]
    if modified.terms:
        terms.append(Term(_Function(node, score_function, tuple(score_captured))))
    scores = Scores((), ((scale, 1), *modified.scale), modified.cap, terms=tuple(terms))
    spelling = fused_spelling(node, results[0], scores, has_default_scale=False)
    return replace(spelling, parts=(*spelling.parts, score_function, blocks[-1]))


def _graph_of(function: fx.Node) -> fx.Graph:
    assert function.graph.owning_module is not None
    return function.graph.owning_module.get_submodule(str(function.target)).graph  # type: ignore[return-value]
