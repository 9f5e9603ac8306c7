"""Heads come as `rows` and `heads`, both [n, 1], and their logits as [n, G, positions]."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention, output_of
from sfi_compile.kernels.cohorts import Cohort, cohorts_of
from sfi_compile.kernels.draw.twin import draw_weighed
from sfi_compile.kernels.masks import MASKED_BIAS
from sfi_compile.kernels.step import Evidence, Step
from sfi_compile.kernels.view.twin import KEYS, VALUES, address, read, read_rows


def attend(attention: Attention, step: Step, evidence: Evidence | None) -> Tensor:
    """For one token a row. A row of length 0 gets zeros. The far guard may flag more heads."""
    if step.weighed is not None:
        draw_weighed(step, step.weighed)
    output, policy = output_of(attention).zero_(), step.policy
    by_head, is_whole = by_group(attention, output[:, :, 0]), (step.batch.lengths > 0)[:, None].expand_as(step.slow)
    if not policy.is_dense:
        starts = _recent_starts(step) * is_whole
        rows, heads = starts.nonzero(as_tuple=True)
        if len(rows):
            by_head[rows, heads] = _subsets(attention, step, rows, heads, starts[rows, heads]).to(output.dtype)
        is_whole = is_whole & ((starts == 0) | (step.slow != 0) if policy.far_limit is not None else starts == 0)
    if all(term is None for term in (attention.bias, attention.cap, attention.sink_logits)):
        is_plain = (is_whole if evidence is None else is_whole & (step.slow == 0)).all(1)
        _whole_rows(attention, step, is_plain.tolist(), by_head)
        is_whole = is_whole & ~is_plain[:, None]
    for cohort in cohorts_of(step, is_whole):
        by_head[cohort.rows, cohort.heads] = _whole_heads(attention, step, cohort, evidence).to(output.dtype)
    return output


def _recent_starts(step: Step) -> Tensor:
    """[B, H], and 0 for a head that reads everything."""
    policy, lengths = step.policy, step.batch.lengths[:, None]
    of_slow = (lengths - policy.recent).clamp(min=0) if policy.bits else 0
    starts = step.heads.recent_start[step.batch.slots * (lengths[:, 0] > 0)].where(step.slow == 0, of_slow)
    return starts if policy.far_limit is not None else starts * (starts > policy.most_kept)


def _subsets(attention: Attention, step: Step, rows: Tensor, heads: Tensor, starts: Tensor) -> Tensor:
    """Over sink + selected + recent. Places past a head's own count repeat its newest position, with no weight."""
    batch, policy, view, slots = step.batch, step.policy, attention.view, step.batch.slots[rows].long()
    lengths, counts = batch.lengths[rows, None], policy.kept_before(starts)[:, None]
    places = torch.arange(width := int(counts.max()), device=rows.device)
    recent = starts[:, None] + torch.arange(int((lengths[:, 0] - starts).max()), device=rows.device)
    is_spare = torch.cat([places >= counts, recent >= lengths], 1)
    ranks = torch.where(is_spare, lengths - 1, torch.cat([step.heads.kept[slots, heads, :width], recent], 1))
    own = rows[:, None], heads[:, None]
    positions = batch.positions_in(own[0], ranks)
    sources = [(view, address(view, *own, positions if step.packed is None else positions[:, width:]))]
    if step.packed is not None:
        sources.insert(0, (step.packed, (slots[:, None], own[1], places.minimum(counts - 1))))

    keys, values = ([read(source, which, where) for source, where in sources] for which in (KEYS, VALUES))
    logits = logits_of(attention, *own, _joined(keys), positions)
    if step.heads.boosts is not None:
        logits[..., :width] += step.heads.boosts[slots, heads, None, :width]
    weights = _softmax(attention, *own, logits.masked_fill_(is_spare[:, None], -torch.inf))
    if policy.far_limit is not None:
        far = weights[..., policy.sink : width].sum(-1)
        step.slow[rows, heads] = ((far - step.heads.far[slots, heads]).abs() > policy.far_limit).any(1).int()
    return weights @ _joined(values)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _whole_rows(attention: Attention, step: Step, flags: list[bool], by_head: Tensor) -> None:
    """Neighbours that hold the same positions go together, and a group's queries pose as tokens of one head."""
    batch, first = step.batch, 0
    firsts = [0] * len(flags) if batch.firsts is None else batch.firsts.tolist()
    forms = zip(
        flags, batch.lengths.tolist(), (-1 - row if own < 0 else own for row, own in enumerate(firsts)), strict=True
    )
    for (is_wanted, length, _), run in itertools.groupby(forms):
        rows = slice(first, first := first + len(list(run)))
        if is_wanted:
            keys, values = read_rows(attention.view, rows, batch.positions_of(rows.start, slice(0, length)))
            query = by_group(attention, attention.query[rows, :, 0]).to(keys.dtype)
            by_head[rows] = F.scaled_dot_product_attention(query, keys, values, scale=attention.scale)


def _whole_heads(attention: Attention, step: Step, cohort: Cohort, evidence: Evidence | None) -> Tensor:
    own = cohort.rows[:, None], cohort.heads[:, None]
    positions = step.batch.positions_in(own[0], torch.arange(cohort.length, device=step.slow.device))
    where = address(attention.view, *own, positions)
    logits = logits_of(attention, *own, keys := read(attention.view, KEYS, where), positions)
    weights = _softmax(attention, *own, logits)
    if evidence is not None:
        slow = cohort.only(is_slow := step.slow[cohort.rows, cohort.heads] != 0)
        slow.put(evidence.logits, logits[is_slow])
        evidence.log_sums[slow.rows, slow.heads] = (
            with_sink_logits(attention, *own, logits).logsumexp(2)[is_slow].float()
        )
        if evidence.key_norms is not None:
            slow.put(evidence.key_norms, keys.norm(dim=-1)[is_slow])
        if evidence.sink_logits is not None:
            sinks = attention.sink_logits
            evidence.sink_logits[slow.rows, slow.heads] = (
                -torch.inf if sinks is None else by_group(attention, sinks)[slow.rows, slow.heads].float()
            )
    return weights @ read(attention.view, VALUES, where)


def by_group(attention: Attention, by_query_head: Tensor) -> Tensor:
    """[B, H, G, ...] from [B, H * G, ...]."""
    return by_query_head.unflatten(1, (-1, attention.group))


def logits_of(attention: Attention, rows: Tensor, heads: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
    query = by_group(attention, attention.query[:, :, 0])[rows[:, 0], heads[:, 0]].to(keys.dtype)
    return with_terms(attention, rows, heads, (query @ keys.mT).mul_(attention.scale), positions)


def capped(attention: Attention, logits: Tensor) -> Tensor:
    return logits if attention.cap is None else attention.cap * torch.tanh(logits / attention.cap)


def with_terms(attention: Attention, rows: Tensor, heads: Tensor, logits: Tensor, positions: Tensor) -> Tensor:
    """Capped and biased."""
    logits, bias = capped(attention, logits), attention.bias
    if bias is None:
        return logits
    members = heads * attention.group + torch.arange(attention.group, device=heads.device)
    own = bias[rows[..., None], members[..., None] if bias.shape[1] > 1 else 0, positions[..., None, :]]
    return (logits + own).clamp(min=LOWEST_LOGIT)


def with_sink_logits(attention: Attention, rows: Tensor, heads: Tensor, logits: Tensor) -> Tensor:
    if attention.sink_logits is None:
        return logits
    return torch.cat([logits, by_group(attention, attention.sink_logits)[rows, heads].mT.float()], -1)


def _softmax(attention: Attention, rows: Tensor, heads: Tensor, logits: Tensor) -> Tensor:
    """A query head that may see no position gets weights of 0."""
    count, logits = logits.shape[-1], with_sink_logits(attention, rows, heads, logits)
    weights = logits.softmax(-1)[..., :count]
    return weights if attention.bias is None else weights * ~(logits.amax(-1, keepdim=True) <= MASKED_BIAS)
