"""Replaces causal attention of many tokens with sampled prefill. The op reads the mask when it runs."""

import warnings

import torch
from torch import Tensor, fx

from sfi_compile.checks import SFIWarning
from sfi_compile.config import Config
from sfi_compile.passes.graph import Refusal
from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.editor import Editor
from sfi_compile.passes.graph.nodes import argument, constant_of, equal
from sfi_compile.passes.groups import with_strides_of
from sfi_compile.passes.matching.layers import name_layers, number_layers
from sfi_compile.passes.matching.sites import attention_nodes, query_count
from sfi_compile.passes.matching.spellings import SDPA, check_is_torchs
from sfi_compile.runtime.prefill import Sampler
from sfi_compile.runtime.prefill.sdpa import prefill
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor


def rewrite_prefill(gm: fx.GraphModule, config: Config) -> tuple[fx.GraphModule, int]:
    """The rewritten graph, and the number of layers that it samples. It warns of each other, since the user asked."""
    nodes = [node for node in attention_nodes(gm.graph) if not equal(query_count(node), 1) and _may_be_causal(node)]
    if not nodes:
        return gm, 0
    names, editor, count, reasons = name_layers(nodes), Editor(gm), 0, dict[str, str]()
    for (node, name), number in zip(names.items(), number_layers(list(names.values())), strict=True):
        try:
            _check(node)
            if config.dense_layers and len(nodes) == 1:
                raise Refusal("dense_layers is set, and a graph of one layer does not show its number")
        except Refusal as refusal:
            reasons.setdefault(str(refusal), name.under())
        else:
            if number not in config.dense_layers:
                _replace(editor, node, Sampler.of(config), name.under(), number)
                count += 1
    for reason, layer in reasons.items():
        warnings.warn(f"Prefill stays dense in {layer} and any like it: {reason}.", SFIWarning, stacklevel=1)
    return (editor.finish() if count else gm), count


def _may_be_causal(node: fx.Node) -> bool:
    return op_name(node) != SDPA or argument(node, 3, "attn_mask") is not None or argument(node, 5, "is_causal", False)


def _check(node: fx.Node) -> None:
    check_is_torchs(node)
    if op_name(node) != SDPA:
        raise Refusal("only scaled_dot_product_attention is sampled; use attn_implementation='sdpa'")
    result: Tensor = example_value(node)
    if result.requires_grad or constant_of(argument(node, 4, "dropout_p", 0)) != 0:
        raise Refusal("gradients or dropout are enabled; call model.eval(), under torch.no_grad()")
    if not all(is_plain_tensor(each) and each.dim() == 4 for each in map(example_value, _operands(node))):
        raise Refusal("Q, K and V are not plain tensors with axes for rows, heads, positions and elements")


def _operands(node: fx.Node) -> list[fx.Node]:
    return [argument(node, index, name) for index, name in enumerate(("query", "key", "value"))]


def _replace(editor: Editor, node: fx.Node, sampler: Sampler, name: str, number: int) -> None:
    result, mask = example_value(node), argument(node, 3, "attn_mask")
    terms = argument(node, 5, "is_causal", False), argument(node, 6, "scale"), argument(node, 7, "enable_gqa", False)
    with editor.graph.inserting_before(old := editor.copies[node]):
        # As autocast would cast them.
        operands = [editor.proxy(each).to(result.dtype) for each in _operands(node)]
        if mask is not None and example_value(mask).dtype not in (torch.bool, result.dtype):
            mask = editor.proxy(mask).to(result.dtype)
        output = editor.call(prefill, *operands, mask, *terms, *sampler, name, number, name="prefilled")
        editor.replace(node, with_strides_of(result, output))
    editor.needless.add(old)
