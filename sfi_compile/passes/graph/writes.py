"""Which nodes change a tensor in place, and when."""

from torch import fx

from sfi_compile.passes.graph.calls import written_by
from sfi_compile.passes.graph.memory import memory_of, write_count, writes_by_memory
from sfi_compile.passes.graph.nodes import Refusal


class Writes:
    def __init__(self, graph: fx.Graph) -> None:
        self._by_memory = writes_by_memory(graph)

    def to(self, node: fx.Node, what: str) -> list[fx.Node]:
        """All writes to a node's memory, in order. `what` names it, in case some write cannot be found."""
        if not write_count(node):
            return []
        if len(found := self._by_memory[memory_of(node)]) < write_count(node):
            raise _cannot_follow(what)
        return found

    def as_first_argument(self, node: fx.Node, what: str) -> list[fx.Node]:
        """The same, for a caller that reads the writes' arguments."""
        found = self.to(node, what)
        if any(written_by(write) != list(write.args[:1]) for write in found):
            raise _cannot_follow(what)
        return found

    def check_unchanged(self, node: fx.Node, what: str, read_at: fx.Node, needed_at: fx.Node) -> None:
        """The rewritten graph reads at `needed_at` what the original reads at `read_at`."""
        if read_at is not needed_at and any(read_at < write < needed_at for write in self.to(node, what)):
            raise Refusal(f"{what} is changed in place in the middle of attention")


def _cannot_follow(what: str) -> Refusal:
    return Refusal(f"{what} is changed in place in a way that SFI cannot follow")
