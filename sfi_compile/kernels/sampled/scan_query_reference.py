import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.decode_reference import logits_of, queries_of, with_sink_logits
from sfi_compile.kernels.common.addressing_reference import KEYS, address, gather, read
from sfi_compile.kernels.common.balance import log_sizes
from sfi_compile.kernels.common.step import BLOCK, round_up
from sfi_compile.kernels.common.store_reference import store_kv
from sfi_compile.kernels.low_bit.addressing_reference import decoded
from sfi_compile.kernels.sampled import SampledStep, constants, rotation_for
from sfi_compile.kernels.sampled.sketch_reference import balance_in, hashed, in_spreads, sketch_row


def make_scan_query(attention: Attention, step: SampledStep) -> None:
    """Stores the step's K and V, if given. For each fast row, sketches its new candidates, and prepares the scan."""
    view, scratch = attention.view, step.scratch
    assert view.sketch is not None
    store_kv(attention, step.batch)
    if view.codes is None:
        extend_sketch(attention, step)
    rotation = rotation_for(view.keys.shape[3], view.keys.device).float()
    size = len(rotation)
    for row in step.selecting_rows():
        query = F.pad(queries_of(attention, row).float(), (0, size - view.keys.shape[3]))
        lines, spread = in_spreads(query * balance_in(view, row))
        rotated = (lines @ rotation * (constants.QUERY_LEVELS / size**0.5) + 0.5).floor().clamp(-127, 127)
        unit = spread[..., 0] * attention.scale / constants.QUERY_LEVELS
        unsigned = rotated[..., : size - size * constants.BITS // 8]
        shift = unit * (rotated.sum(2) / 2 - unsigned.sum(2) * 2 ** (constants.BITS - 1))
        scratch.query[row] = rotated.to(torch.int8)
        scratch.terms[row] = torch.stack([unit, shift, *_probe(attention, step, row)], 1)
        logical = torch.arange(round_up(step.candidates(row).stop, BLOCK), device=query.device)
        shares = gather(view.sketch.centres, address(view, row, logical))
        centres = shares.view(len(query), len(logical) // BLOCK, -1)[..., :size].float()
        scratch.offsets.narrow(1, int(step.offsets[row]), centres.shape[1]).copy_(centres @ query.mT * attention.scale)


def extend_sketch(attention: Attention, step: SampledStep) -> None:
    """Extends the sketch to all of each fast row's candidates.

    A row starts afresh if a checked key has changed. The kernel sketches only the run of blocks around that.
    """
    view = attention.view
    assert view.sketch is not None
    for row in step.selecting_rows():
        needed = round_up(step.candidates(row).stop, BLOCK) // BLOCK
        sketched = min(int(step.sketched[row]), needed)
        if view.sketch.hashes is not None and not sketched:
            view.sketch.balance[row] = _find_balance(attention, step, row)
        elif view.sketch.hashes is not None:
            checked = torch.arange(sketched, device=view.keys.device) * BLOCK
            checked += int(step.batch.lengths[row]) * constants.CHECK_STRIDE % BLOCK
            keys = read(view, KEYS, address(view, row, step.batch.positions_of(row, checked))).float()
            sketched *= torch.equal(hashed(keys), gather(view.sketch.hashes, address(view, row, checked)))
        sketch_row(view, step.batch, row, range(sketched, needed))


def _find_balance(attention: Attention, step: SampledStep, row: int) -> Tensor:
    """A row's own balance, from the step's queries and the differences of evenly spread pairs of its keys."""
    view, pairs, gap = attention.view, constants.BALANCE_PAIRS, constants.BALANCE_GAP
    logical = torch.arange(1, pairs + 1, device=view.keys.device) * ((int(step.batch.lengths[row]) - gap - 2) // pairs)
    earlier, later = (
        read(view, KEYS, address(view, row, step.batch.positions_of(row, each))).float()
        for each in (logical, logical + gap)
    )
    queries, keys = (_excess(each.square().sum(1)) for each in (queries_of(attention, row).float(), later - earlier))
    return (((keys - queries) / 2).minimum(keys - constants.BALANCE_LEEWAY) + 0.5).floor().clamp(min=0).exp2()


def _excess(squares: Tensor) -> Tensor:
    """The logarithm of each channel's size over its head's geometric mean."""
    sizes = log_sizes(squares)
    sizes = sizes.maximum(sizes.amax(1, keepdim=True) - constants.BALANCE_RANGE)
    return sizes - sizes.mean(1, keepdim=True)


def _probe(attention: Attention, step: SampledStep, row: int) -> list[Tensor]:
    """Each part's log-sum. The anchors are the first few positions, and the newest but for the step's own.

    A part's largest logit stands for itself alone. If it stood for many, a peak would get too small a share.
    """
    view, candidates, size = attention.view, step.candidates(row), constants.PROBES_A_PART
    places, count = torch.arange(size, device=view.keys.device), candidates.stop - candidates.start
    newest = int(step.batch.lengths[row]) - 1 - size + places
    anchors = places.where(places < min(step.budget.sink, constants.MOST_SINK_PROBES), newest)
    spread = (constants.PROBE_PARTS - 1) * size
    logical = torch.cat([anchors, candidates.start + torch.arange(spread, device=places.device) * count // spread])
    positions = step.batch.positions_of(row, logical)
    keys = read(view, KEYS, address(view, row, positions)) if view.codes is None else decoded(view, row, positions)[0]
    logits = logits_of(attention, row, keys.float(), positions)
    others = logits[..., size:].unflatten(2, (-1, size)).clamp(min=LOWEST_LOGIT)
    tops = others.amax(3)
    totals = 1 + ((others - tops[..., None]).exp().sum(3) - 1) * (count / spread)
    return [with_sink_logits(attention, row, logits[..., :size]).logsumexp(2), *(tops + totals.log()).unbind(2)]
