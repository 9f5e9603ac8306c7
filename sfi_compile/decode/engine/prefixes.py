"""Which rows read a prefix together, and in which steps that costs less than each reading its own."""

import math
from itertools import pairwise

from sfi_compile.decode.engine.kinds import Kind
from sfi_compile.decode.kv_cache.page_table import PAGE, PageTable
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.costs import machine_of
from sfi_compile.kernels.attention import most_lines
from sfi_compile.runtime.methods.shared_prefix import Group
from sfi_compile.runtime.state import budget_of


def can_share(kind: Kind) -> bool:
    return not (kind.window or kind.is_latent or kind.unfit)


def groups_of(page_table: PageTable, lengths: list[int], most_rows: int) -> list[Group]:
    """The groups of up to so many rows that spare the most reads. A row is in at most one."""
    pages = [page_table.entries[row, : length // PAGE] for row, length in enumerate(lengths)]
    # Rows that share the most are then neighbours.
    order = sorted(range(len(pages)), key=lambda row: pages[row].tolist())
    pairs = ((pages[one][: len(pages[other])], pages[other][: len(pages[one])]) for one, other in pairwise(order))
    common = [int((one == other).cumprod(0).sum()) * PAGE for one, other in pairs]
    best: list[tuple[int, list[Group]]] = [(0, [])]  # for the first rows in that order: what is spared, and how
    for end in range(1, len(order) + 1):
        spared, groups, length = *best[-1], lengths[order[end - 1]]
        for start in range(end - 2, max(end - most_rows, 0) - 1, -1):
            length = min(length, common[start])
            if (total := best[start][0] + length * (end - start - 1)) > spared:
                spared, groups = total, [*best[start][1], Group(order[start:end], length)]
        best.append((spared, groups))
    return best[-1][1]


class Prefixes:
    """One call's groups. The paper's method and a low-bit cache have none."""

    def __init__(self, request: Request, kinds: list[Kind], is_wanted: bool) -> None:
        cache, config = request.cache, request.config
        method = "dense" if request.settings.exact else config.method
        self._machine = machine_of(cache.device)
        self._budget = budget_of(config) if method == "sampled" else None
        self._position_bytes = max(each.position_bytes for each in cache.stores)
        shapes = [kind.shape for kind in kinds if can_share(kind)]
        self.groups: list[Group] = []
        is_wanted &= math.isfinite(self._machine.shared)
        if is_wanted and shapes and cache.page_table.is_paged and method != "slow-fast" and not cache.coding:
            most_rows = min(
                most_lines(max(each.head_size, each.value_size), each.dtype, each.device) // each.group
                for each in shapes
            )
            self.groups = groups_of(cache.page_table, [row.length for row in cache.rows], most_rows)

    @property
    def form(self) -> tuple[int, int]:
        """What a graph of the shared pass is made for: the number of groups, and the largest one's rows."""
        return len(self.groups), max((len(each.rows) for each in self.groups), default=0)

    def pay(self, lengths: list[int]) -> bool:
        """Whether the shared pass is the cheaper for rows of those lengths, with 0 for one that has ended."""
        return bool(self.groups) and self._together(lengths) < self._apart(lengths)

    def least_reads(self, lengths: list[int]) -> float:
        """What a plain step's attention costs, in positions that are read in order."""
        return self._together(lengths) if self.pay(lengths) else self._apart(lengths)

    def _apart(self, lengths: list[int]) -> float:
        if self._budget is None:
            return sum(lengths)
        return self._machine.sampled_reads(self._budget, lengths, self._position_bytes)

    def _together(self, lengths: list[int]) -> float:
        reads = float(sum(lengths))
        for rows, length in self.groups:
            if running := sum(lengths[row] > 0 for row in rows):
                reads += self._machine.dense_reads(length, len(rows)) - running * length
        return reads * self._machine.shared
