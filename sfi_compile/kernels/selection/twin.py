from sfi_compile.kernels.step import Ranking, Step
from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.twin import read, write


def top_k(step: Step, ranking: Ranking) -> None:
    """Store the best candidates' ranks in `Heads.kept`, after those of sink. Ties go to the newer."""
    for row, slot, head in step.slow_heads():
        start, stop = step.candidates(row).start, step.candidates(row).stop
        order = step.part_of(ranking.scores[head], row)[: stop - start].argsort(stable=True)
        best = order[max(len(order) - step.policy.selected, 0) :]
        step.heads.kept[slot, head, start : start + len(best)] = start + best.sort().values


def pack(view: KVView, step: Step, ranking: Ranking) -> None:
    """Copy the kept positions' K and V next to each other."""
    assert step.packed is not None
    for row, slot, head in step.slow_heads():
        ranks = step.heads.kept[slot, head, : min(step.candidates(row).stop, step.policy.most_kept)]
        write(
            step.packed, slot, head, slice(0, len(ranks)), *read(view, row, head, step.batch.positions_of(row, ranks))
        )
