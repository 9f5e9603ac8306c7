import torch

from sfi_compile.kernels import guard
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.step import Evidence, Ranking, Step
from sfi_compile.kernels.view.twin import read, write


def prepare(attention: Attention, step: Step) -> None:
    """Before attention: store the step's own K and V if they are given, and run the drift guard if it is on."""
    store_new(attention, step)
    if step.policy.drift_limit is not None:
        for (row,) in torch.nonzero(step.batch.lengths).tolist():
            _check_drift(attention, step, row, step.policy.drift_limit)


def store_new(attention: Attention, step: Step) -> None:
    if attention.new is None:
        return
    batch = step.batch
    for (row,) in torch.nonzero(batch.lengths).tolist():
        length, count = int(batch.lengths[row]), 1 if batch.queries is None else int(batch.queries[row])
        new = read(attention.new, row, slice(None), slice(0, count))
        write(attention.view, row, slice(None), batch.positions_of(row, slice(length - count, length)), *new)


def _check_drift(attention: Attention, step: Step, row: int, limit: float) -> None:
    """Flag the heads at risk. Every slow head then takes this query as its anchor."""
    heads, slot = step.heads, int(step.batch.slots[row])
    anchor = heads.anchor[slot]
    usual = heads.usual_drift[slot]
    miss = heads.miss[slot]
    steps = heads.steps[slot, :, None]
    query = attention.query[row].reshape(anchor.shape).float()
    miss.masked_fill_(steps == 0, guard.MISS_PRIOR)
    heads.miss_count[slot].masked_fill_(steps == 0, guard.MISS_PRIOR_WEIGHT)
    moved = (query - anchor).square().sum(-1) / (query.square() + anchor.square()).sum(-1).clamp(min=guard.DRIFT_FLOOR)
    usual += (moved - usual) / steps.clamp(1, guard.DRIFT_MEMORY)
    risk = (miss * (moved / usual.clamp(min=guard.DRIFT_FLOOR)) ** guard.DRIFT_POWER).mean(-1)
    usual.masked_fill_(steps == 0, 0)
    step.slow[row].masked_fill_((heads.recent_start[slot] > step.policy.most_kept) & (risk.sqrt() > limit), 1)
    anchor.copy_(query.where((step.slow[row, :, None, None] != 0) | (steps[..., None] == 0), anchor))


def note_misses(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    """Fold what each slow head's old selection would have missed into its record. Runs before it selects again."""
    heads, most_kept = step.heads, step.policy.most_kept
    for row, slot, head in step.slow_heads():
        older = int(heads.recent_start[slot, head])
        # A selection that left nothing out says nothing about the head.
        if heads.steps[slot, head] == 0 or older <= most_kept:
            continue
        weights = (step.part_of(evidence.logits[head], row)[:, :older] - evidence.log_sums[row, head, :, None]).exp()
        missed = weights.index_fill(1, heads.kept[slot, head, :most_kept].long(), 0).square().sum(-1)
        count = heads.miss_count[slot, head].add_(1).clamp_(max=guard.MISS_MEMORY)
        heads.miss[slot, head] += (missed - heads.miss[slot, head]) / count


def note_far(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    """Store the `far` that each slow head's own query has under its new selection."""
    assert evidence.sink_logits is not None
    for row, slot, head in step.slow_heads():
        candidates, logits = step.candidates(row), step.part_of(evidence.logits[head], row)
        kept = step.heads.kept[slot, head, : min(candidates.stop, step.policy.most_kept)]
        attended = [logits[:, kept], logits[:, candidates.stop :], evidence.sink_logits[row, head, :, None]]
        step.heads.far[slot, head] = torch.cat(attended, -1).softmax(-1)[:, candidates.start : len(kept)].sum(-1)
