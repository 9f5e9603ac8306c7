"""Which layers share a state, and the ops that replace their attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sfi_compile.adapter.ops import join, trigger
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Editor, is_made_of
from sfi_compile.passes.graph.nodes import before_upcasts, equal, first_input, is_no_op, is_pure, outputs_of, shape_of
from sfi_compile.passes.matching.caches import Cache
from sfi_compile.passes.matching.masks import Broadcast, build_mask, identity_of_mask
from sfi_compile.passes.matching.sites import Site
from sfi_compile.runtime.ops import attend, new_handle
from sfi_compile.torch_private.graphs import append_input, example_value, size_expression

_VIEWS = ("select", "unbind", "chunk", "split")


def can_share_state(first: Site, later: Site) -> bool:
    def traits(site: Site) -> tuple[Any, ...]:
        keys = example_value(site.keys.view.source)
        return keys.dtype, keys.device, site.keys.appended is None, site.keys.is_written

    def sizes(site: Site) -> tuple[Any, ...]:
        return site.query_heads, *site.keys.view.shape, site.values.view.shape[3]

    is_at_hand = later.keys.appended is not None or _can_take_early(later.keys.view.source)
    is_alike = traits(first) == traits(later) and is_at_hand and equal(sizes(first), sizes(later))
    # Not kept from the match, since they hold symbols that may since have proved to be equal.
    return is_alike and identity_of_mask(first.spelling.scores.terms) == identity_of_mask(later.spelling.scores.terms)


def insert_ops(editor: Editor, sites: Sequence[Site], ids: fx.Node | None) -> None:
    state = append_input(editor.graph, "sfi_state", new_handle())
    rows = sites[0].keys.view.shape[0]
    query_heads = sites[0].query_heads
    value_size = int(sites[0].values.view.shape[3])
    grows = sites[0].keys.appended is not None
    all_keys, all_values = [], []
    for layer, site in enumerate(sites):
        spelling, scores = site.spelling, site.spelling.scores
        editor.needless.update(editor.copies[node] for node in _needless(site))
        with editor.graph.inserting_before(editor.copies[spelling.result]):
            query = _query(editor, site)
            keys, values = _view(editor, site.keys), _view(editor, site.values)
            if layer == 0:
                mask, bias = build_mask(editor, scores.terms, rows, query_heads)
                deepest = None if grows else keys if len(sites) == 1 else _view_early(editor, sites[-1].keys)
                fed = _on_device_of(editor, ids, spelling.query)
                editor.call(trigger, query, mask, fed, deepest, value_size, state, name="trigger")
            scale, cap = _scale_and_cap(editor, site)
            sinks = scores.sink_logits and scores.sink_logits.build(editor, rows, query_heads)
            output = editor.call(
                attend, layer, query, keys, values, scale, bias, cap, sinks, None, state, name="attended"
            )
            editor.replace(spelling.result, _as_result(editor, site, output))
        if not grows:
            all_keys.append(keys)
            all_values.append(values)
    with editor.graph.inserting_before(editor.graph.output_node()):
        editor.call(join, all_keys, all_values, state, name="join")
    _clear_outputs(editor, sites)


def _needless(site: Site) -> list[fx.Node]:
    """What may have no use once the site is rewritten. The cache's writes are never among it."""
    masks = [term.values.node for term in site.spelling.scores.terms if isinstance(term.values, Broadcast)]
    on_the_way = [node for node in (*site.keys.path[1:], *site.values.path[1:], *masks) if is_pure(node)]
    cats = [cache.view.source for cache in (site.keys, site.values) if cache.appended]
    return [*site.spelling.parts, *on_the_way, *cats]


def _clear_outputs(editor: Editor, sites: Sequence[Site]) -> None:
    """Returns None for each grown cache. The graph's caller puts the caches in those places."""
    appended = [cache.appended for site in sites for cache in (site.keys, site.values) if cache.appended]
    if cleared := {index for each in appended for index in each.outputs}:
        outputs = outputs_of(editor.graph)
        editor.graph.output_node().args = (tuple(None if i in cleared else each for i, each in enumerate(outputs)),)


def _view(editor: Editor, cache: Cache) -> Any:
    """The cache as [B, H, T, D]. If it grows, that is the new position alone."""
    return cache.view.axes.view(editor.proxy(cache.appended.position if cache.appended else cache.view.source))


def _can_take_early(node: Any) -> bool:
    """Whether a view depends on the graph's inputs alone. The trigger needs the deepest layer's first of all."""
    value = example_value(node)
    if isinstance(value, torch.SymInt):
        return is_made_of(value, (size_expression(example_value(n)) for n in node.graph.find_nodes(op="placeholder")))
    if node.op == "placeholder":
        return True
    if is_no_op(node):
        return _can_take_early(first_input(node))
    others = [source for source in node.all_input_nodes[1:] if not isinstance(example_value(source), torch.SymInt)]
    return (is_pure(node) or op_name(node) in _VIEWS) and not others and all(map(_can_take_early, node.all_input_nodes))


def _view_early(editor: Editor, cache: Cache) -> Any:
    def again(node: fx.Node) -> Any:
        if isinstance(value := example_value(node), torch.SymInt):
            return editor.size(value)
        if node.op == "placeholder":
            return editor.proxy(node)
        if is_no_op(node):
            return again(first_input(node))
        return editor.repeat(node, *fx.map_arg((node.args, node.kwargs), again))

    return cache.view.axes.view(again(cache.view.source))


def _on_device_of(editor: Editor, ids: fx.Node | None, query: fx.Node) -> Any:
    device = example_value(query).device
    return ids if ids is None or example_value(ids).device == device else editor.proxy(ids).to(device)


def _query(editor: Editor, site: Site) -> Any:
    """The query as [B, H * G, 1, D]."""
    spelling, source = site.spelling, before_upcasts(site.spelling.query)
    rows, _, _, size = site.keys.view.shape
    shape, query = (rows, site.query_heads, 1, size), editor.proxy(source)
    if is_permuted := list(spelling.query_order) != sorted(spelling.query_order):
        query = query.permute(*spelling.query_order)
    if is_permuted or not equal(shape_of(source), shape):
        query = query.reshape(*editor.sizes(shape))
    for values, power in spelling.scores.query_factors:
        factor = values.build(editor, rows, site.query_heads)
        query = query * factor if power == 1 else query / factor
    return query.to(site.dtype) if spelling.scores.query_factors or example_value(source).dtype != site.dtype else query


def _scale_and_cap(editor: Editor, site: Site) -> tuple[Any, Any]:
    scores, factors = site.spelling.scores, site.keys.factors
    if site.spelling.has_default_scale:
        if not factors:
            return None, None
        factors += ((int(site.keys.view.shape[3]) ** 0.5, -1),)
    scale = editor.product(factors + scores.scale + (scores.cap or ()))
    return scale, None if scores.cap is None else editor.product(scores.cap)


def _as_result(editor: Editor, site: Site, output: Any) -> Any:
    """The output with the original result's shape, dtype and strides, on which later views may rely."""
    spelling = site.spelling
    result: Tensor = example_value(spelling.result)
    shape = (*spelling.values.leading, site.values.view.shape[3])
    if not equal(shape, (site.keys.view.shape[0], site.query_heads, 1, shape[-1])):
        output = output.reshape(*editor.sizes(shape))
    if result.dtype != site.dtype:
        output = output.to(result.dtype)
    if is_permuted := list(spelling.result_order) != sorted(spelling.result_order):
        output = output.permute(*spelling.result_order)
    return with_strides_of(result, output) if is_permuted or not result.is_contiguous() else output


def with_strides_of(original: Tensor, output: Any) -> Any:
    order = original.dim_order()
    return output.permute(*order).contiguous().permute(*map(order.index, range(len(order))))
