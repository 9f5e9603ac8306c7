"""Finds the ids of the tokens that a decode step feeds in."""

from dataclasses import dataclass

import torch
from torch import fx

from sfi_compile.passes.graph.calls import op_name
from sfi_compile.passes.graph.memory import write_count
from sfi_compile.passes.graph.nodes import ancestors_of, argument, equal, outputs_of, shape_of
from sfi_compile.torch_private.graphs import example_value, is_plain_tensor


@dataclass(frozen=True)
class Tokens:
    ids: fx.Node
    embedding_weight: fx.Node
    reaches_logits: bool  # the graph also ends in the vocabulary, so it is a whole model


def find_tokens(graph: fx.Graph) -> Tokens | None:
    """The ids whose table matches the logits, or else that come first, since positions can feed an embedding too."""
    output_widths = [shape_of(output)[-1:] for output in outputs_of(graph)]
    candidates = []
    for node in graph.nodes:
        if op_name(node) != "embedding" or example_value(argument(node, 0, "input")).is_floating_point():
            continue
        if not is_plain_tensor(example_value(ids := _as_fed(argument(node, 0, "input")))):
            continue
        weight = argument(node, 1, "weight")
        if len(shape_of(ids)) == 1 or equal(shape_of(ids)[1:], [1]):
            reaches_logits = any(equal(width, shape_of(weight)[:1]) for width in output_widths)
            if reaches_logits or not _is_added_to_an_input(node):
                candidates.append(Tokens(ids, weight, reaches_logits))
    return max(candidates, key=lambda tokens: tokens.reaches_logits, default=None)


def _as_fed(ids: fx.Node) -> fx.Node:
    """The ids as they came in. A table that is split between processes gets them wrapped, or shifted and masked."""
    inputs = [node for node in ancestors_of(ids) if node.op == "placeholder" and shape_of(node)]
    if len(inputs) != 1 or write_count(inputs[0]) or not equal(shape_of(inputs[0]), shape_of(ids)):
        return ids
    return inputs[0] if example_value(inputs[0]).dtype in (torch.int32, torch.int64) else ids


def _is_added_to_an_input(node: fx.Node) -> bool:
    """Whether it is added to an input, as a position embedding is when the caller passes embeddings instead of ids."""
    return any(
        (op_name(user) == "add" and any(other.op == "placeholder" for other in user.all_input_nodes))
        or (op_name(user) == "to" and _is_added_to_an_input(user))
        for user in node.users
    )
