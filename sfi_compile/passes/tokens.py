"""Finds the ids of the tokens that a decode step feeds in."""

from dataclasses import dataclass

from torch import fx

from sfi_compile.passes.nodes import argument, equal, op_name, outputs_of, shape_of
from sfi_compile.torch_private import example_value


@dataclass(frozen=True)
class Tokens:
    ids: fx.Node
    embedding_weight: fx.Node
    reaches_logits: bool  # the graph also ends in the vocabulary, so it is a whole model


def find_tokens(graph: fx.Graph) -> Tokens | None:
    """Positions can feed an embedding too. Tokens are those whose table matches the logits, or else come first."""
    output_widths = [shape_of(output)[-1:] for output in outputs_of(graph)]
    candidates = []
    for node in graph.nodes:
        if op_name(node) != "embedding" or example_value(ids := argument(node, 0, "input")).is_floating_point():
            continue
        weight = argument(node, 1, "weight")
        if len(shape_of(ids)) == 1 or equal(shape_of(ids)[1:], [1]):
            reaches_logits = any(equal(width, shape_of(weight)[:1]) for width in output_widths)
            if reaches_logits or not _is_added_to_an_input(node):
                candidates.append(Tokens(ids, weight, reaches_logits))
    return max(candidates, key=lambda tokens: tokens.reaches_logits, default=None)


def _is_added_to_an_input(node: fx.Node) -> bool:
    """As a position embedding is, when the caller passes embeddings instead of ids."""
    return any(
        (op_name(user) == "add" and any(other.op == "placeholder" for other in user.all_input_nodes))
        or (op_name(user) == "to" and _is_added_to_an_input(user))
        for user in node.users
    )
