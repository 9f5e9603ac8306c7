"""The matcher: from an attention node to one typed description of it, or to a reason for leaving it alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from sfi_compile.kernels import can_run_on
from sfi_compile.passes.caches import Cache, find_cache
from sfi_compile.passes.nodes import Refusal, argument, equal, op_name, shape_of, share_memory, skip_no_ops
from sfi_compile.torch_private import example_value, is_plain_tensor, write_count

_SDPA = "scaled_dot_product_attention"
_MATMULS = ("matmul", "bmm", "baddbmm", "einsum")
_SHAPE_AND_TYPE_OPS = ("to", "type", "type_as", "float", "dropout", "view", "reshape", "getitem", "contiguous", "mul")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MAX_HEAD_SIZE = 256


@dataclass(frozen=True)
class Site:
    node: fx.Node
    query: fx.Node
    keys: Cache
    values: Cache
    mask: fx.Node | None
    mask_writes: int  # in-place changes to the mask so far; sites share a mask only if these agree
    scale: float | fx.Node | None


def attention_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Attention in any spelling, including those that `match_site` refuses."""
    return [
        node
        for node in graph.nodes
        if op_name(node) in (_SDPA, "flex_attention") or (op_name(node) == "softmax" and _feeds_matmul(node))
    ]


def has_one_query(node: fx.Node) -> bool:
    return equal(shape_of(node if op_name(node) == "softmax" else argument(node, 0, "query"))[-2], 1)


def has_one_key(node: fx.Node) -> bool:
    return equal(shape_of(node)[-1] if op_name(node) == "softmax" else shape_of(argument(node, 1, "key"))[-2], 1)


def match_site(node: fx.Node, writes: list[fx.Node]) -> Site:
    """Raises `Refusal` or `FirstToken`."""
    if op_name(node) != _SDPA:
        spelling = "matmul and softmax" if op_name(node) == "softmax" else "flex_attention"
        raise Refusal(f"attention is written as {spelling}; use SDPA (attn_implementation='sdpa' in transformers)")
    query, key, value = (argument(node, index, name) for index, name in enumerate(("query", "key", "value")))
    mask, scale = argument(node, 3, "attn_mask"), argument(node, 6, "scale")
    if argument(node, 4, "dropout_p", 0) != 0:
        raise Refusal("attention dropout is on")
    if example_value(node).requires_grad:
        raise Refusal("gradients are enabled; decode under torch.no_grad()")
    if argument(node, 5, "is_causal", False) is not False:
        raise Refusal("is_causal=True lets a single query see the first position only")
    _check_tensors(node, query, key, value)

    keys, values = find_cache(key, node, writes), find_cache(value, node, writes)
    if not equal(shape_of(keys.tensor), shape_of(values.tensor)):
        raise Refusal("K and V differ in shape")
    rows, heads, _, _ = shape_of(keys.tensor)
    if not equal(shape_of(query)[0], rows) or not (equal(heads, 1) or _heads_divide(node, query, key)):
        raise Refusal("the query is broadcast against the cache")

    if mask is None:
        if keys.graph_output is None:
            raise Refusal("no mask says which positions of the preallocated cache are written")
        return Site(node, query, keys, values, None, 0, scale)
    mask = skip_no_ops(mask)
    return Site(node, query, keys, values, mask, _count_mask_writes(mask, node, writes), scale)


def _check_tensors(node: fx.Node, *operands: Any) -> None:
    tensors = [example_value(each) for each in (node, *operands)]
    if not all(is_plain_tensor(tensor) and tensor.dim() == 4 for tensor in tensors):
        raise Refusal("Q, K and V are not plain [batch, heads, length, size] tensors")
    if len({tensor.dtype for tensor in tensors}) > 1 or tensors[0].dtype not in _DTYPES:
        raise Refusal("Q, K, V and the result are not all float16, all bfloat16 or all float32")
    if int(tensors[1].shape[-1]) > _MAX_HEAD_SIZE:
        raise Refusal(f"heads are wider than {_MAX_HEAD_SIZE}")
    if not can_run_on(tensors[0].device):
        raise Refusal("Triton is not installed")


def _heads_divide(node: fx.Node, query: fx.Node, key: fx.Node) -> bool:
    # With enable_gqa, SDPA has checked that they do.
    return node.kwargs.get("enable_gqa") is True or equal(shape_of(query)[1], shape_of(key)[1])


def _count_mask_writes(mask: fx.Node, attention: fx.Node, writes: list[fx.Node]) -> int:
    if not is_plain_tensor(example_value(mask)):
        raise Refusal("the mask is not a plain tensor")
    if len(shape_of(mask)) >= 3 and not equal(shape_of(mask)[-3], 1):
        raise Refusal("the mask differs between heads, as with ALiBi")
    if not write_count(mask):
        return 0
    own = [write for write in writes if share_memory(write.args[0], mask)]
    if len(own) < write_count(mask):
        raise Refusal("the mask is changed in place in a way that SFI cannot follow")
    return sum(write < attention for write in own)


def _feeds_matmul(node: fx.Node, hops: int = 5) -> bool:
    """Tells attention's softmax from a router's or a sampler's."""
    if hops == 0 or len(shape_of(node)) < 3:
        return False
    return any(
        op_name(user) in _MATMULS or (op_name(user) in _SHAPE_AND_TYPE_OPS and _feeds_matmul(user, hops - 1))
        for user in node.users
    )
