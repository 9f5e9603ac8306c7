import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, output_of
from sfi_compile.kernels.draw.twin import draw_weighed
from sfi_compile.kernels.masks import MASKED_BIAS
from sfi_compile.kernels.step import Evidence, Step
from sfi_compile.kernels.view.twin import read


def attend(attention: Attention, step: Step, evidence: Evidence | None) -> Tensor:
    """For one token a row. A row of length 0 gets zeros. The far guard may flag more heads."""
    if step.weighed is not None:
        draw_weighed(step, step.weighed)
    output = output_of(attention).zero_()
    is_plain = all(term is None for term in (attention.bias, attention.cap, attention.sink_logits))
    for (row,) in torch.nonzero(step.batch.lengths).tolist():
        valid = step.batch.positions_of(row, slice(0, int(step.batch.lengths[row])))
        if step.policy.is_dense and is_plain:  # the same as head by head, but faster on a CPU
            keys, values = read(attention.view, row, slice(None), valid)
            query = attention.query[row, None].to(keys.dtype)
            output[row] = F.scaled_dot_product_attention(
                query, keys[None], values[None], scale=attention.scale, enable_gqa=True
            )[0]
            continue
        for head, members in enumerate(output[row, :, 0].split(attention.group)):
            if not step.policy.is_dense and (step.policy.bits or not step.slow[row, head]):
                members.copy_(_fast(attention, step, row, head))
            if step.policy.is_dense or (step.slow[row, head] and not step.policy.bits):
                members.copy_(_slow(attention, step, row, head, valid, evidence))
    return output


def _fast(attention: Attention, step: Step, row: int, head: int) -> Tensor:
    batch, policy, slot = step.batch, step.policy, int(step.batch.slots[row])
    start = step.candidates(row).stop if step.slow[row, head] else int(step.heads.recent_start[slot, head])
    # A head that leaves nothing out takes all for recent, and needs no list.
    start *= start > policy.most_kept or policy.far_limit is not None
    count = min(start, policy.most_kept)
    kept = batch.positions_of(row, step.heads.kept[slot, head, :count])
    recent = batch.positions_of(row, slice(start, int(batch.lengths[row])))
    older = (
        read(attention.view, row, head, kept) if step.packed is None else read(step.packed, slot, head, slice(0, count))
    )
    keys, values = map(torch.cat, zip(older, read(attention.view, row, head, recent), strict=True))
    logits = logits_of(attention, row, head, keys, kept, recent)
    if step.heads.boosts is not None:
        logits[:, :count] += step.heads.boosts[slot, head, :count]
    weights, _ = _softmax(attention, row, head, logits)
    if policy.far_limit is not None and start:
        far = weights[:, policy.sink : count].sum(-1)
        step.slow[row, head] = ((far - step.heads.far[slot, head]).abs() > policy.far_limit).any()
    return weights @ values


def _slow(
    attention: Attention, step: Step, row: int, head: int, valid: slice | Tensor, evidence: Evidence | None
) -> Tensor:
    keys, values = read(attention.view, row, head, valid)
    logits = logits_of(attention, row, head, keys, valid)
    weights, log_sums = _softmax(attention, row, head, logits)
    if evidence is not None:
        step.part_of(evidence.logits[head], row).copy_(logits)
        evidence.log_sums[row, head] = log_sums
        if evidence.key_norms is not None:
            step.part_of(evidence.key_norms[head], row).copy_(keys.norm(dim=-1))
        if evidence.sink_logits is not None:
            sinks = attention.sink_logits
            evidence.sink_logits[row, head] = -torch.inf if sinks is None else sinks[row, _members(attention, head)]
    return weights @ values


def _members(attention: Attention, head: int) -> slice:
    return slice(head * attention.group, (head + 1) * attention.group)


def logits_of(attention: Attention, row: int, head: int, keys: Tensor, *positions: slice | Tensor) -> Tensor:
    logits = attention.query[row, _members(attention, head), 0].float() @ keys.T * attention.scale
    return with_terms(attention, row, head, logits, *positions)


def with_terms(attention: Attention, row: int, head: int, logits: Tensor, *positions: slice | Tensor) -> Tensor:
    """Capped and biased."""
    if attention.cap is not None:
        logits = attention.cap * torch.tanh(logits / attention.cap)
    if attention.bias is None:
        return logits
    bias = attention.bias[row, _members(attention, head)] if attention.bias.shape[1] > 1 else attention.bias[row]
    return (logits + torch.cat([bias[:, part] for part in positions], -1)).clamp(min=LOWEST_LOGIT)


def with_sink_logits(attention: Attention, row: int, head: int, logits: Tensor) -> Tensor:
    if attention.sink_logits is None:
        return logits
    sinks = attention.sink_logits[row, _members(attention, head), None].float()
    return torch.cat([logits, sinks.expand(*logits.shape[:-1], 1)], -1)


def _softmax(attention: Attention, row: int, head: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log-sums. A query head that may see no position gets weights of 0."""
    count, logits = logits.shape[-1], with_sink_logits(attention, row, head, logits)
    weights, log_sums = logits.softmax(-1)[:, :count], logits.logsumexp(-1)
    return weights if attention.bias is None else weights * ~(log_sums <= MASKED_BIAS)[:, None], log_sums
