"""Which nodes change a tensor in place, and when."""

import operator
from collections import defaultdict

from torch import fx

from sfi_compile.passes.nodes import Refusal, memory_of, op_name
from sfi_compile.torch_private import write_count

_WRITERS = (
    *(operator.setitem, operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.iand, operator.ior),
    "__setitem__",
)
_READERS = (operator.and_, operator.or_, operator.not_, operator.is_)


class Writes:
    def __init__(self, graph: fx.Graph) -> None:
        self._by_memory: defaultdict[int | None, list[fx.Node]] = defaultdict(list)
        for node in filter(_writes_first_argument, graph.nodes):
            self._by_memory[memory_of(node.args[0])].append(node)

    def to(self, node: fx.Node, what: str) -> list[fx.Node]:
        """All writes to a node's memory, in order. `what` names it, in case some write cannot be found."""
        if not write_count(node):
            return []
        if len(found := self._by_memory[memory_of(node)]) < write_count(node):
            raise Refusal(f"{what} is changed in place in a way that SFI cannot follow")
        return found

    def check_unchanged(self, node: fx.Node, what: str, read_at: fx.Node, needed_at: fx.Node) -> None:
        """The rewritten graph reads at `needed_at` what the original reads at `read_at`."""
        if read_at is not needed_at and any(read_at < write < needed_at for write in self.to(node, what)):
            raise Refusal(f"{what} is changed in place in the middle of attention")


def _writes_first_argument(node: fx.Node) -> bool:
    name = op_name(node)
    by_name = name.endswith("_") and not name.startswith("__") and node.target not in _READERS
    return bool(name and node.args) and (by_name or node.target in _WRITERS)
