"""Replaces each matched attention node with the SFI ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from sfi_compile.config import Config, as_config
from sfi_compile.passes.caches import FirstToken
from sfi_compile.passes.layers import Layer, name_layers, placed_by_cache
from sfi_compile.passes.nodes import Refusal, equal, in_place_writes, op_name, shape_of
from sfi_compile.passes.sites import Site, attention_nodes, has_one_key, has_one_query, match_site
from sfi_compile.passes.tokens import Tokens, find_tokens
from sfi_compile.runtime import ops
from sfi_compile.runtime.bound_graph import LEFT_DENSE, BoundGraph, LayerGroup, Plan
from sfi_compile.runtime.state import new_handle
from sfi_compile.torch_private import append_input, copy_graph_module, example_value

_PURE_VIEWS_AND_REPEATS = ("reshape", "view", "flatten", "unsqueeze", "expand", "getitem", "repeat_interleave")


@dataclass(frozen=True)
class RewriteResult:
    graph_module: fx.GraphModule  # takes the original's inputs, then one state handle per group of layers
    _plan: Plan = field(repr=False)

    @property
    def rewritten(self) -> int:
        return sum(len(group.layers) for group in self._plan.groups)

    @property
    def skipped(self) -> dict[str, str]:
        return dict(self._plan.skipped)

    def bind(self) -> Callable[..., Any]:
        """`graph_module` as a function of the original's inputs alone, which a backend can return."""
        return BoundGraph(self._plan, self.graph_module)


def rewrite_attention(gm: fx.GraphModule, config: Config | Mapping[str, Any] | None = None) -> RewriteResult:
    """Rewrite the decode-time attention in a graph from Dynamo. `gm` itself is never changed."""
    config = as_config(config)
    if any(example_value(node) is None for node in gm.graph.find_nodes(op="placeholder")[:1]):
        raise ValueError("rewrite_attention needs a graph from Dynamo, as a torch.compile backend receives it.")
    tokens = find_tokens(gm.graph)
    sites, skipped = _match(gm.graph, tokens, config)
    if not sites:
        return RewriteResult(gm, Plan(config, (), tuple(skipped.items()), None))

    inputs = gm.graph.find_nodes(op="placeholder")
    rewritten, copies = copy_graph_module(gm)
    groups = []
    for members in _group(sites):
        group = list(members.values())
        ids = tokens.ids if tokens and _can_trigger(tokens, group[0]) else None
        _insert_ops(rewritten.graph, copies, group, ids)
        deepest = group[-1].keys
        groups.append(LayerGroup(tuple(members), inputs.index(deepest.graph_input), deepest.graph_output, bool(ids)))
    rewritten.graph.lint()
    rewritten.recompile()
    embedding = inputs.index(tokens.embedding_weight) if tokens and tokens.embedding_weight in inputs else None
    return RewriteResult(rewritten, Plan(config, tuple(groups), tuple(skipped.items()), embedding))


def _match(graph: fx.Graph, tokens: Tokens | None, config: Config) -> tuple[dict[str, Site], dict[str, str]]:
    """By layer name: the sites to rewrite, and the reasons for the rest."""
    whole_model = tokens is not None and tokens.reaches_logits
    nodes = [node for node in attention_nodes(graph) if has_one_query(node)]
    if not nodes and tokens and whole_model and len(shape_of(tokens.ids)) == 2:
        return {}, {"model": "the step feeds one token, but shows no call to SDPA with one query"}
    # With one key as well, this is the prefill of a one-token prompt.
    layers = name_layers([node for node in nodes if not has_one_key(node)], whole_model)
    if whole_model and layers:
        last = max(layer.number or 0 for layer in layers.values())
        if beyond := [number for number in config.dense_layers if number > last]:
            raise ValueError(f"dense_layers names layer {beyond[0]}, but the last attention layer is {last}.")

    writes = in_place_writes(graph)
    sites, skipped = {}, {}
    for node, layer in layers.items():
        try:
            site = match_site(node, writes)
            layer = placed_by_cache(layer, site.keys.graph_input)
            _check_dense_layers(layer, config)
            sites[layer.name] = site
        except Refusal as refusal:
            skipped[layer.name] = str(refusal)
        except FirstToken:
            pass
    return sites, skipped


def _check_dense_layers(layer: Layer, config: Config) -> None:
    if layer.number in config.dense_layers:
        raise Refusal(LEFT_DENSE)
    if layer.number is None and config.dense_layers:
        raise Refusal("dense_layers is set, and this graph does not show which layer it is")


def _group(sites: dict[str, Site]) -> list[dict[str, Site]]:
    groups: list[dict[str, Site]] = []
    for name, site in sites.items():
        group = next((group for group in groups if _can_share_state(next(iter(group.values())), site)), None)
        if group is None:
            groups.append({name: site})
        else:
            group[name] = site
    return groups


def _can_share_state(first: Site, second: Site) -> bool:
    def traits(site: Site) -> tuple[Any, ...]:
        keys = example_value(site.keys.tensor)
        return site.mask, site.mask_writes, keys.dtype, keys.device, site.keys.graph_output is None

    def shapes(site: Site) -> tuple[Any, ...]:
        return shape_of(site.query), shape_of(site.keys.tensor)

    return traits(first) == traits(second) and equal(shapes(first), shapes(second))


def _can_trigger(tokens: Tokens, site: Site) -> bool:
    same_device = example_value(tokens.ids).device == example_value(site.query).device
    return tokens.ids < site.node and same_device and equal(shape_of(tokens.ids)[0], shape_of(site.query)[0])


def _insert_ops(graph: fx.Graph, copies: dict[fx.Node, fx.Node], sites: list[Site], ids: fx.Node | None) -> None:
    """`sites` and `ids` belong to the original graph, and `copies` maps its nodes into `graph`."""
    state = append_input(graph, "sfi_state", new_handle())

    def call(op: Any, name: str, *args: Any) -> fx.Node:
        mapped = fx.map_arg(args, lambda node: copies.get(node, node))
        return graph.create_node("call_function", op, (*mapped, state), name=name)

    for layer, site in enumerate(sites):
        old = copies[site.node]
        # Only the trigger needs a bool mask. Inductor would build it anew for every op that took it.
        bias = site.mask if site.mask is not None and example_value(site.mask).is_floating_point() else None
        attention = (site.query, site.keys.tensor, site.values.tensor, bias, site.scale)
        with graph.inserting_before(old):
            if layer == 0:
                call(ops.trigger, "trigger", site.query, site.keys.tensor, site.mask, ids, sites[-1].keys.graph_input)
            output = call(ops.attend, "attended", layer, *attention, None)
            call(ops.select, "select", layer, site.keys.tensor, site.values.tensor)
        output.meta.update(old.meta)
        old.replace_all_uses_with(output)
        copies[site.node] = output
        _erase_with_repeats(old)
    with graph.inserting_before(graph.output_node()):
        call(ops.join, "join", [site.keys.tensor for site in sites], [site.values.tensor for site in sites])


def _erase_with_repeats(node: fx.Node) -> None:
    """Not eliminate_dead_code(): it would also drop cache writes, which have no users."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and op_name(source) in _PURE_VIEWS_AND_REPEATS and len(shape_of(source)) >= 4:
            _erase_with_repeats(source)
