"""Rewrites exact mode's verifying pass, in which each row feeds a few tokens into the decode loop's own cache."""

from torch import fx

from sfi_compile.passes.calls import op_name
from sfi_compile.passes.editor import Editor
from sfi_compile.passes.groups import with_strides_of
from sfi_compile.passes.layers import name_layers
from sfi_compile.passes.masks import Broadcast
from sfi_compile.passes.nodes import Refusal, equal, is_pure, shape_of
from sfi_compile.passes.operands import Operand, factors_on, find_view, path_to
from sfi_compile.passes.sites import attention_nodes, check_head_sizes, check_tensors
from sfi_compile.passes.spellings import SDPA, read_sdpa
from sfi_compile.runtime import ops
from sfi_compile.runtime.handles import new_handle
from sfi_compile.torch_private.graphs import append_input, example_value


def rewrite_verification(gm: fx.GraphModule) -> tuple[fx.GraphModule, list[str]]:
    """A copy that also takes the state's handle, and its layers' names. Raises `Refusal`.

    The op is causal by itself, so the mask is dropped. The loop's prefill has shown that the model adds nothing to it.
    """
    editor, nodes = Editor(gm), attention_nodes(gm.graph)
    if not nodes:
        raise Refusal("its forward pass shows no attention")
    state = append_input(editor.graph, "sfi_state", new_handle())
    for node in nodes:
        if op_name(node) != SDPA or len(shape_of(node)) != 4:
            raise Refusal("attention is not one SDPA call")
        spelling, result = read_sdpa(node), example_value(node)
        check_tensors(spelling)
        check_head_sizes(spelling, result.dtype)
        keys, values = _path_from_cache(spelling.keys), _path_from_cache(spelling.values)
        masks = [term.values.node for term in spelling.scores.terms if isinstance(term.values, Broadcast)]
        editor.needless.update(
            editor.copies[each] for each in (node, *filter(is_pure, (*keys[1:], *values[1:], *masks)))
        )
        with editor.graph.inserting_before(editor.copies[node]):
            scale = None if spelling.has_default_scale else editor.product(spelling.scores.scale)
            output = editor.call(ops.verify, spelling.query, keys[0], values[0], scale, None, state, name="verified")
            by_token = output.transpose(1, 2).flatten(2, 3)
            editor.replace(node, with_strides_of(result, by_token.transpose(1, 2).to(result.dtype)))
    return editor.finish(), [name.under() for name in name_layers(nodes).values()]


def _path_from_cache(operand: Operand) -> list[fx.Node]:
    path = path_to(operand.node)
    view = find_view(operand, path)
    is_as_stored = view.source is path[0] and equal(view.shape, shape_of(path[0]))
    if path[0].op != "placeholder" or not is_as_stored or factors_on(path):
        raise Refusal("K or V is changed between the cache and attention")
    return path
