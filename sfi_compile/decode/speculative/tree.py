"""A row's draft: a tree of the tokens that are likeliest to follow its newest one, as in RACER."""

from collections.abc import Sequence
from heapq import heappop, heappush
from operator import itemgetter

from sfi_compile.decode.speculative.lookup import Proposal
from sfi_compile.decode.speculative.recycled import CONTEXT, Context, Recycled

_BEST_CHILD = 0.5  # its chance, as a guess, until a node's children are looked up


class Tree:
    """It grows by its likeliest next node, so its first nodes are also the best smaller tree. Node 0 is the root."""

    def __init__(self, context: Context, chain: Sequence[int], room: int, branches: bool) -> None:
        """Begins with the root and a `chain` of tokens that steps have drafted. It may have `room` nodes in all."""
        self.tokens, self.parents, self.depths, self.ancestors = [context[-1]], [0], [0], [1]
        self.contexts = [context]
        self._gains = [0.0]  # the tokens to expect from the nodes up to each, beyond the chain
        self._room, self._branches = room, branches
        # For each node: minus the reach of its best child that is not yet in the tree, and all those once looked up.
        self._frontier: list[tuple[float, int, list[tuple[int, float]] | None]] = []
        self._reaches: dict[int, float] = {}  # the chance that a node stands
        for parent, token in enumerate(chain):
            self._add(parent, token, 0.0)

    def sprout(self, proposal: Proposal, recycled: Recycled) -> "Tree":
        """Lets it grow from its last node, at which the look-up's `proposal` starts."""
        self._proposal, self._recycled = proposal, recycled
        self._looked_up = len(self.tokens) - 1, 0  # the deepest node that follows the proposal, and how far
        self._reaches[len(self.tokens) - 1] = 1.0
        self._open(len(self.tokens) - 1)
        return self

    def grow(self, size: int) -> None:
        while len(self.tokens) < min(size, self._room) and self._frontier:
            negated, parent, children = heappop(self._frontier)
            if children is None:
                self._open(parent)
                continue
            token, _ = children.pop()
            if self._branches:
                self._offer(parent, children)
            node, (last, place) = self._add(parent, token, -negated), self._looked_up
            self._reaches[node] = -negated
            if parent == last and self._proposal.tokens[place : place + 1] == [token]:
                self._looked_up = node, place + 1
                self._open(node)
            else:  # most stay leaves, and the device waits while the tree grows
                heappush(self._frontier, (negated * _BEST_CHILD, node, None))

    def size_within(self, width: int) -> int:
        return min(len(self.tokens), width)

    def gain(self, width: int) -> float:
        """The tokens to expect from so many of the nodes that it has."""
        return self._gains[self.size_within(width) - 1]

    def most_gain(self, width: int) -> float:
        """What growing to that width could add at best."""
        return max(min(width, self._room) - len(self.tokens), 0) * -self._frontier[0][0] if self._frontier else 0.0

    def child_of(self, node: int, token: int, width: int) -> int | None:
        nodes = range(node + 1, self.size_within(width))
        return next((each for each in nodes if self.parents[each] == node and self.tokens[each] == token), None)

    def _add(self, parent: int, token: int, gain: float) -> int:
        node = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.depths.append(self.depths[parent] + 1)
        self.ancestors.append(self.ancestors[parent] | 1 << node)
        self.contexts.append((*self.contexts[parent], token)[-CONTEXT:])
        self._gains.append(self._gains[-1] + gain)
        return node

    def _open(self, node: int) -> None:
        (last, place), (tokens, odds) = self._looked_up, self._proposal
        chances = {tokens[place]: odds[place]} if node == last and place < len(tokens) else {}
        self._recycled.add_chances(self.contexts[node], chances, 1 - sum(chances.values()))
        self._offer(node, sorted(chances.items(), key=itemgetter(1)))

    def _offer(self, node: int, children: list[tuple[int, float]]) -> None:
        if children:
            heappush(self._frontier, (-self._reaches[node] * children[-1][1], node, children))
