"""The matcher: from an attention node to one typed description of it, or to a reason for leaving it alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from sfi_compile.kernels import why_unfit
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import bare_name, op_name
from sfi_compile.passes.graph.memory import check_unchanged
from sfi_compile.passes.graph.nodes import ancestors_of, argument, before_upcasts, equal, numel, outputs_of, shape_of
from sfi_compile.passes.matching.caches import NEVER_WRITTEN, Cache, find_cache
from sfi_compile.passes.matching.flex import FLEX, read_flex
from sfi_compile.passes.matching.masks import Broadcast, identity_of_mask
from sfi_compile.passes.matching.scores import PRODUCTS
from sfi_compile.passes.matching.spellings import (
    SDPA,
    SOFTMAXES,
    Spelling,
    check_is_torchs,
    path_to_product,
    read_sdpa,
    read_softmax,
)
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor


@dataclass(frozen=True)
class Site:
    spelling: Spelling
    keys: Cache
    values: Cache
    query_heads: Any
    dtype: torch.dtype  # of the query that the kernels get


def attention_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Attention in any spelling, including those that `match_site` refuses."""
    return [node for node in graph.nodes if _is_fused_attention(node) or _is_attention_softmax(node)]


def query_count(node: fx.Node) -> Any:
    """The number of queries. More than 1 is prefill, unless the query heads of a group pose as tokens."""
    return shape_of(node if bare_name(node) in SOFTMAXES else argument(node, 0, "query"))[-2]


def has_one_key(node: fx.Node) -> bool:
    return equal(shape_of(node)[-1] if bare_name(node) in SOFTMAXES else shape_of(argument(node, 1, "key"))[-2], 1)


def match_site(node: fx.Node, may_be_written_earlier: bool) -> Site:
    """The node's site, or else it raises `Refusal`. A cache `may_be_written_earlier`, before a graph break."""
    check_is_torchs(node)
    if op_name(node) in SOFTMAXES:
        spelling = read_softmax(node)
    else:
        spelling = read_sdpa(node) if op_name(node) == SDPA else read_flex(node)
    for each in (spelling.result, spelling.query, spelling.keys.node, spelling.values.node):
        if not is_plain_tensor(tensor := example_value(each)):
            raise Refusal("Q, K and V are not plain tensors; under tensor parallelism, attend to the local ones")
        if reason := why_unfit(tensor.dtype, 0, tensor.device):
            raise Refusal(reason)
    keys, values = (find_cache(operand, spelling.result) for operand in (spelling.keys, spelling.values))
    if not (keys.is_written and values.is_written):
        is_decode = equal(query_count(node), 1)
        # Cross-attention computes its query here. A layer that has written its cache has done so already.
        if not (may_be_written_earlier and is_decode) or _is_projected(spelling.query):
            raise Refusal(NEVER_WRITTEN)
    _check_caches(spelling, keys, values)
    _check_order(spelling)

    stored = example_value(keys.view.source).dtype
    product = example_value(spelling.scores.parts[0] if spelling.scores.parts else spelling.result).dtype
    is_as_stored = example_value(before_upcasts(spelling.query)).dtype == stored
    dtype = stored if is_as_stored else torch.promote_types(product, stored)
    if reason := why_unfit(dtype, max(int(each.view.shape[3]) for each in (keys, values)), tensor.device):
        raise Refusal(reason)
    query_heads = math.prod(spelling.keys.leading) // keys.view.shape[0]
    identity_of_mask(spelling.scores.terms)  # may refuse
    return Site(spelling, keys, values, query_heads, dtype)


def _is_fused_attention(node: fx.Node) -> bool:
    operands = (argument(node, 0, "query"), argument(node, 1, "key"))
    return bare_name(node) in (SDPA, FLEX) and all(len(shape_of(each)) >= 2 for each in operands)


def _is_attention_softmax(node: fx.Node) -> bool:
    if bare_name(node) not in SOFTMAXES or len(shape_of(node)) < 3:
        return False
    return path_to_product(node) is not None or (len(shape_of(node)) == 4 and _leaves_graph(node))


def _leaves_graph(node: fx.Node) -> bool:
    passed_on = (user for user in node.users if op_name(user) in ("to", "type_as", "dropout"))
    return node in outputs_of(node.graph) or any(map(_leaves_graph, passed_on))


def _check_caches(spelling: Spelling, keys: Cache, values: Cache) -> None:
    def traits(cache: Cache) -> tuple[Any, ...]:
        return example_value(cache.view.source).dtype, cache.appended is None

    if traits(keys) != traits(values) or not equal(keys.view.shape[:3], values.view.shape[:3]):
        raise Refusal("K and V differ in their heads, their dtype or how they are cached")
    if values.factors:
        raise Refusal("V is scaled after it is cached")
    if not equal(numel(spelling.query), math.prod(spelling.keys.leading) * keys.view.shape[3]):
        raise Refusal("the query is broadcast against the cache")
    if not spelling.scores.terms and keys.appended is None and keys.is_written and not keys.is_sliced:
        raise Refusal("no mask says which positions of the preallocated cache are written")


def _check_order(spelling: Spelling) -> None:
    scores = spelling.scores
    reads = [
        *(term.values for term in scores.terms),
        *(values for values, _ in scores.query_factors),
        scores.sink_logits,
    ]
    for values in reads:
        if isinstance(values, Broadcast):
            check_unchanged(values.node, "the mask", values.reader, spelling.result)
    check_unchanged(spelling.query, "the query", spelling.keys.reader, spelling.result)


def _is_projected(query: fx.Node) -> bool:
    return any(op_name(node) in (*PRODUCTS, "linear", "addmm", "mm") for node in ancestors_of(query))
