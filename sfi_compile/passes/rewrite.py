"""Replaces each matched attention node with the SFI ops."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, fx

from sfi_compile.adapter.bound_graph import BoundGraph
from sfi_compile.adapter.plan import Growth, LayerGroup, LayerName, Plan
from sfi_compile.config import Config, as_config, check_dense_layers
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.editor import Editor
from sfi_compile.passes.graph.nodes import equal, shape_of
from sfi_compile.passes.groups import can_share_state, insert_ops
from sfi_compile.passes.matching.caches import Cache, FirstToken, may_rewrite_old_positions
from sfi_compile.passes.matching.layers import cache_index, name_layers, number_layers
from sfi_compile.passes.matching.sites import Site, attention_nodes, has_one_key, match_site, query_count
from sfi_compile.passes.matching.tokens import Tokens, find_tokens
from sfi_compile.passes.prefill import rewrite_prefill
from sfi_compile.runtime.notices import LEFT_DENSE
from sfi_compile.torch_private.graphs import example_value
from sfi_compile.torch_private.tracing import borders_on_graph_break

_GRADIENTS = "gradients are enabled; decode under torch.no_grad()"
_Matches = dict[LayerName, Site | Refusal]


@dataclass(frozen=True)
class RewriteResult:
    graph_module: fx.GraphModule  # takes the original's inputs, then one state handle per group of layers
    _plan: Plan = field(repr=False)
    _prefills: int = field(default=0, repr=False)  # layers whose attention of many tokens is sampled

    @property
    def rewritten(self) -> int:
        return sum(len(group.layers) for group in self._plan.groups) + self._prefills

    @property
    def skipped(self) -> dict[str, str]:
        return {layer.under(): reason for layer, reason in self._plan.skipped}

    def bind(self) -> Callable[..., Any]:
        """`graph_module` as a function of the original's inputs alone, which a backend can return."""
        return BoundGraph(self._plan, self.graph_module)


def rewrite_attention(gm: fx.GraphModule, config: Config | Mapping[str, Any] | None = None) -> RewriteResult:
    """Rewrites a Dynamo graph's decode-time attention, and with `prefill="sampled"` its prefill. `gm` is unchanged."""
    return rewrite_unless(lambda site: None, gm, as_config(config))


def rewrite_unless(fallback_reason: Callable[[Site], str | None], gm: fx.GraphModule, config: Config) -> RewriteResult:
    """Rewrites all attention but the sites for which the caller has a `fallback_reason`, from outside the graph."""
    inputs = gm.graph.find_nodes(op="placeholder")
    if any(example_value(node) is None for node in inputs[:1]):
        raise ValueError("rewrite_attention needs a graph from Dynamo, as a torch.compile backend receives it.")
    tokens = find_tokens(gm.graph)
    is_cut = borders_on_graph_break(gm)
    # Where the graph is cut off, another output may happen to be as wide as the vocabulary.
    whole_model = tokens is not None and tokens.reaches_logits and not (is_cut and not attention_nodes(gm.graph))
    matches = _match(gm.graph, tokens if whole_model else None, is_cut and not whole_model)
    has_numbers = whole_model or sum(isinstance(match, Site) for match in matches.values()) > 1
    if not has_numbers:
        matches = {_placed_by_cache(layer, match): match for layer, match in matches.items()}
    numbers = number_layers(list(matches)) if has_numbers else [layer.cache_index for layer in matches]
    if whole_model and any(isinstance(match, Site) for match in matches.values()):
        check_dense_layers(config, max(number or 0 for number in numbers))

    sites, skipped = {}, []
    trains = any(isinstance(value := example_value(node), Tensor) and value.grad_fn for node in gm.graph.nodes)
    for (layer, match), number in zip(matches.items(), numbers, strict=True):
        if isinstance(match, Refusal):
            skipped.append((layer, str(match)))
        elif number in config.dense_layers:
            skipped.append((layer, LEFT_DENSE))
        elif reason := _GRADIENTS if trains else fallback_reason(match):
            skipped.append((layer, reason))
        else:
            sites[layer] = match
    plan = Plan(config, (), tuple(skipped), is_whole_model=whole_model, has_layer_numbers=has_numbers)
    if not matches and config.prefill == "sampled":
        rewritten, count = rewrite_prefill(gm, config)
        return RewriteResult(rewritten, plan, count)
    if not sites:
        return RewriteResult(gm, plan)

    editor = Editor(gm)
    groups = tuple(_rewrite_group(editor, members, tokens, inputs) for members in _group(sites))
    embedding = inputs.index(tokens.embedding_weight) if tokens and tokens.embedding_weight in inputs else None
    return RewriteResult(editor.finish(), replace(plan, groups=groups, embedding_input=embedding))


def _match(graph: fx.Graph, model_tokens: Tokens | None, is_cut: bool) -> _Matches:
    """Each decoding layer's site or refusal. `model_tokens` is None unless the graph is a whole model."""
    matches = {node: _match_one(node, is_cut) for node in attention_nodes(graph)}
    # Beside a layer that decodes, none is prefill.
    if not any(isinstance(match, Site) for match in matches.values()):
        if any(isinstance(match, FirstToken) for match in matches.values()):
            return {}
        matches = {node: match for node, match in matches.items() if equal(query_count(node), 1)}
    if not matches and model_tokens and len(shape_of(model_tokens.ids)) == 2:
        return {LayerName("model"): Refusal("the step feeds one token, but shows no attention with one query")}
    return {layer: matches[node] for node, layer in name_layers(list(matches)).items()}


def _match_one(node: fx.Node, is_cut: bool) -> Site | Refusal:
    is_step = equal(queries := query_count(node), 1)
    if is_step and has_one_key(node):
        return FirstToken()
    if not is_step and not isinstance(queries, int):
        return Refusal("it has several queries")
    try:
        return match_site(node, is_cut)
    except Refusal as refusal:
        return refusal.with_traceback(None)


def _placed_by_cache(layer: LayerName, match: Site | Refusal) -> LayerName:
    return replace(layer, cache_index=cache_index(match.keys.graph_input)) if isinstance(match, Site) else layer


def _group(sites: dict[LayerName, Site]) -> list[dict[LayerName, Site]]:
    groups: list[dict[LayerName, Site]] = []
    for name, site in sites.items():
        group = next((group for group in groups if can_share_state(next(iter(group.values())), site)), None)
        if group is None:
            groups.append({name: site})
        else:
            group[name] = site
    return groups


def _rewrite_group(
    editor: Editor, members: dict[LayerName, Site], tokens: Tokens | None, inputs: list[fx.Node]
) -> LayerGroup:
    def growth(cache: Cache) -> Growth:
        assert cache.appended is not None
        return Growth(inputs.index(cache.graph_input), cache.appended.outputs, cache.view.axes)

    sites = list(members.values())
    first, deepest = sites[0], sites[-1].keys
    can_trigger = (
        tokens and tokens.ids < first.spelling.result and equal(shape_of(tokens.ids)[0], deepest.view.shape[0])
    )
    insert_ops(editor, sites, tokens.ids if tokens and can_trigger else None)
    growths = tuple((growth(site.keys), growth(site.values)) for site in sites if deepest.appended)
    caches = [cache for site in sites for cache in (site.keys, site.values)]
    return LayerGroup(
        layers=tuple(members),
        keys_input=inputs.index(deepest.graph_input),
        cache_inputs=tuple(inputs.index(cache.graph_input) for cache in caches),
        growths=growths,
        is_written_earlier=not deepest.is_written,
        only_appends=deepest.is_written and not may_rewrite_old_positions(caches),
        sees_token_ids=bool(can_trigger),
    )
