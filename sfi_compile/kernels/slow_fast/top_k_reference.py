import torch

from sfi_compile.kernels.attention import Subset
from sfi_compile.kernels.common.addressing_reference import KEYS, VALUES, address, read, write
from sfi_compile.kernels.common.step import Step
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.slow_fast import Ranking


def top_k(step: Step, subset: Subset, ranking: Ranking) -> None:
    """Stores the best candidates of each selecting row in `subset.kept`, after its sink. Ties go to the newer."""
    for row in step.selecting_rows():
        start, count = step.candidates(row).start, step.candidates(row).stop - step.candidates(row).start
        if not (wanted := min(count, step.budget.selected)):
            continue
        scores = step.part_of(ranking.scores, row)[:, :count].nan_to_num(torch.inf, torch.inf, -torch.inf)
        best = scores.sort(stable=True).indices[:, -wanted:].sort().values
        subset.kept[int(step.batch.slots[row]), :, start : start + wanted] = start + best


def pack(step: Step, subset: Subset, ranking: Ranking, view: KVView, packed: KVView) -> None:
    """Copies the kept positions' K and V next to each other."""
    for row in step.selecting_rows():
        slot = int(step.batch.slots[row])
        logical = subset.kept[slot, :, : min(step.candidates(row).stop, subset.most_kept)].long()
        where = address(view, row, step.batch.positions_of(row, logical))
        places = address(packed, slot, torch.arange(logical.shape[1], device=logical.device))
        write(packed, places, read(view, KEYS, where), read(view, VALUES, where))
