import torch

from sfi_compile.kernels.cohorts import cohorts_of
from sfi_compile.kernels.step import Ranking, Step
from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.twin import KEYS, VALUES, address, read, write


def top_k(step: Step, ranking: Ranking) -> None:
    """Store the best candidates' ranks in `Heads.kept`, after those of sink. Ties go to the newer."""
    for cohort in cohorts_of(step):
        start, count = cohort.candidates.start, cohort.candidates.stop - cohort.candidates.start
        if not (wanted := min(count, step.policy.selected)):
            continue
        scores = cohort.part_of(ranking.scores, slice(0, count)).nan_to_num_(torch.inf, torch.inf, -torch.inf)
        least = scores.kthvalue(count - wanted + 1, keepdim=True).values
        is_kept, ties = scores >= least, scores == least
        is_kept &= ~ties | (ties.cumsum(1) > is_kept.sum(1, keepdim=True) - wanted)
        best = is_kept.nonzero()[:, 1].view(-1, wanted)
        step.heads.kept[cohort.slots, cohort.heads, start : start + wanted] = (start + best).int()


def pack(view: KVView, step: Step, ranking: Ranking) -> None:
    """Copy the kept positions' K and V next to each other."""
    assert step.packed is not None
    for cohort in cohorts_of(step):
        ranks = step.heads.kept[cohort.slots, cohort.heads, : min(cohort.candidates.stop, step.policy.most_kept)]
        rows, slots, heads = cohort.rows[:, None], cohort.slots[:, None], cohort.heads[:, None]
        where = address(view, rows, heads, step.batch.positions_in(rows, ranks.long()))
        places = torch.arange(ranks.shape[1], device=ranks.device)
        write(step.packed, (slots, heads, places), read(view, KEYS, where), read(view, VALUES, where))
