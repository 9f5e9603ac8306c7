import torch

from sfi_compile.kernels import guard
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.cohorts import cohorts_of
from sfi_compile.kernels.step import Evidence, Ranking, Step
from sfi_compile.kernels.view.twin import address, write


def prepare(attention: Attention, step: Step) -> None:
    """Before attention: store the step's own K and V if they are given, and run the drift guard if it is on."""
    store_new(attention, step)
    if step.policy.drift_limit is not None:
        _check_drift(attention, step, step.policy.drift_limit)


def store_new(attention: Attention, step: Step) -> None:
    if (new := attention.new) is None:
        return
    batch, (_, head_count, width, _) = step.batch, new.keys.shape
    counts = batch.lengths.sign() if batch.queries is None else batch.lengths.sign() * batch.queries
    rows, tokens = (torch.arange(width, device=counts.device) < counts[:, None]).nonzero(as_tuple=True)
    positions = batch.positions_in(rows[:, None], ((batch.lengths - counts)[rows] + tokens)[:, None])
    where = address(attention.view, rows[:, None], torch.arange(head_count, device=rows.device), positions)
    write(attention.view, where, new.keys[rows, :, tokens], new.values[rows, :, tokens])


def _check_drift(attention: Attention, step: Step, limit: float) -> None:
    """Flag the heads at risk. Every slow head then takes this query as its anchor."""
    heads, rows = step.heads, step.batch.lengths.nonzero()[:, 0]
    slots = step.batch.slots[rows].long()
    anchor, usual, steps = heads.anchor[slots], heads.usual_drift[slots], heads.steps[slots][..., None]
    query, is_first = attention.query[rows].reshape(anchor.shape).float(), steps == 0
    if is_first.any():
        heads.miss[slots] = heads.miss[slots].masked_fill(is_first, guard.MISS_PRIOR)
        heads.miss_count[slots] = heads.miss_count[slots].masked_fill(is_first, guard.MISS_PRIOR_WEIGHT)
    moved = (query - anchor).square().sum(-1) / (query.square() + anchor.square()).sum(-1).clamp(min=guard.DRIFT_FLOOR)
    usual += (moved - usual) / steps.clamp(1, guard.DRIFT_MEMORY)
    risk = (heads.miss[slots] * (moved / usual.clamp(min=guard.DRIFT_FLOOR)) ** guard.DRIFT_POWER).mean(-1)
    heads.usual_drift[slots] = usual.masked_fill_(is_first, 0)
    is_slow = (step.slow[rows] != 0) | ((heads.recent_start[slots] > step.policy.most_kept) & (risk.sqrt() > limit))
    step.slow[rows] = is_slow.int()
    heads.anchor[slots] = query.where((is_slow[..., None] | is_first)[..., None], anchor)


def note_misses(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    """Fold what each slow head's old selection would have missed into its record. Runs before it selects again."""
    heads, most_kept = step.heads, step.policy.most_kept
    for cohort in cohorts_of(step):
        own = cohort.slots, cohort.heads
        # A selection that left nothing out says nothing about the head.
        cohort = cohort.only((heads.steps[own] != 0) & (heads.recent_start[own] > most_kept))
        if not len(cohort.rows):
            continue
        own, ranks = (cohort.slots, cohort.heads), torch.arange(cohort.length, device=cohort.rows.device)
        is_missed = (ranks < heads.recent_start[own][:, None]).scatter_(1, heads.kept[own][:, :most_kept].long(), False)
        logits = cohort.part_of(evidence.logits, slice(0, cohort.length))
        weights = logits.sub_(evidence.log_sums[cohort.rows, cohort.heads, :, None]).exp_()
        missed = weights.masked_fill_(~is_missed[:, None], 0).square_().sum(-1)
        heads.miss_count[own] = count = (heads.miss_count[own] + 1).clamp(max=guard.MISS_MEMORY)
        heads.miss[own] += (missed - heads.miss[own]) / count


def note_far(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    """Store the `far` that each slow head's own query has under its new selection."""
    assert evidence.sink_logits is not None
    for cohort in cohorts_of(step):
        candidates, logits = cohort.candidates, cohort.part_of(evidence.logits, slice(0, cohort.length))
        kept = step.heads.kept[cohort.slots, cohort.heads, None, : min(candidates.stop, step.policy.most_kept)].long()
        sinks = evidence.sink_logits[cohort.rows, cohort.heads, :, None]
        weights = torch.cat([logits.take_along_dim(kept, 2), logits[..., candidates.stop :], sinks], -1).softmax(-1)
        step.heads.far[cohort.slots, cohort.heads] = weights[..., candidates.start : kept.shape[2]].sum(-1)
