import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import sketch
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.twin import logits_of, with_sink_logits
from sfi_compile.kernels.guard.twin import store_new
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import BLOCK, Step, round_up
from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.twin import address, read


def aim(attention: Attention, step: Step, scratch: Aim) -> None:
    """Store the step's K and V, if given. For each slow head, sketch its new candidates, and fill `scratch`."""
    store_new(attention, step)
    view, size = attention.view, len(scratch.rotation)
    for row, slot, head in step.slow_heads():
        ranks = slice(int(step.heads.sketched[slot, head]) * BLOCK, round_up(step.candidates(row).stop, BLOCK))
        if ranks.start < ranks.stop:
            _sketch(view, step, row, head, ranks, scratch.rotation)
        query = attention.query[row, :, 0].unflatten(0, (-1, attention.group))[head].float()
        query, spread = _in_spreads(F.pad(query, (0, size - query.shape[1])))
        rotated = (query @ scratch.rotation.float() * (sketch.QUERY_LEVELS / size**0.5) + 0.5).floor().clamp(-127, 127)
        unit = spread[:, 0] * attention.scale / sketch.QUERY_LEVELS
        unsigned = rotated[:, : size - size * step.policy.bits // 8]
        shift = unit * (rotated.sum(1) / 2 - unsigned.sum(1) * 2 ** (step.policy.bits - 1))
        scratch.query[row, head] = rotated
        scratch.terms[row, head] = torch.stack([unit, shift, *_probe(attention, step, row, head)])
        centres = stored(view, row, head, slice(0, ranks.stop))[2].reshape(ranks.stop // BLOCK, -1)[:, :size]
        offsets = scratch.offsets[head, int(step.offsets[row]) :][: len(centres)]
        offsets.copy_(centres.float() @ query.T * spread.T * attention.scale)


def stored(view: KVView, row: int, head: int, ranks: slice) -> list[Tensor]:
    """Codes, scales and centres."""
    assert view.sketch is not None
    return [each.transpose(0, 1)[address(view, row, head, ranks)] for each in view.sketch.tensors]


def _sketch(view: KVView, step: Step, row: int, head: int, ranks: slice, rotation: Tensor) -> None:
    assert view.sketch is not None
    size, bits, first = len(rotation), step.policy.bits, max(ranks.start - BLOCK, 0)
    keys = read(view, row, head, step.batch.positions_of(row, slice(first, ranks.stop)))[0].float()
    blocks = F.pad(keys, (0, size - keys.shape[1], BLOCK * (ranks.start == 0), 0)).view(-1, BLOCK, size)
    centres = _as_half(blocks[:-1].mean(1))
    centred, spread = _in_spreads((blocks[1:] - centres[:, None]).flatten(0, 1))
    rotated, middle = centred @ rotation.float() / size**0.5, 2 ** (bits - 1)
    levels = ((rotated / sketch.LEVEL_WIDTHS[bits]).floor() + middle).nan_to_num().clamp(0, 2 * middle - 1)
    scales = spread * size / ((levels - middle + 0.5) * rotated).sum(1, keepdim=True).clamp(min=1)
    shifts = torch.arange(0, 8, bits, device=keys.device)[:, None]
    codes = (levels.long().unflatten(1, (len(shifts), -1)) << shifts).sum(1).sub(128).to(torch.int8)
    shares = F.pad(centres, (0, max(BLOCK - size, 0))).view(len(codes), -1)
    for target, new in zip(view.sketch.tensors, (codes, _as_half(scales), shares), strict=True):
        target.transpose(0, 1)[address(view, row, head, ranks)] = new


def _in_spreads(lines: Tensor) -> tuple[Tensor, Tensor]:
    """Each line over its root mean square, rounded to float16, and that root mean square."""
    spread = lines.square().mean(1, keepdim=True).sqrt().clamp(min=sketch.SPREAD_FLOOR)
    return (lines / spread).half().float(), spread


def _as_half(values: Tensor) -> Tensor:
    return values.clamp(-sketch.LARGEST_HALF, sketch.LARGEST_HALF).half()


def _probe(attention: Attention, step: Step, row: int, head: int) -> list[Tensor]:
    """Each part's log-sum. The anchors are the first few positions, and the newest but for the step's own.

    A part's largest logit stands for itself alone. If it stood for many, a peak would get too small a share.
    """
    candidates, size, device = step.candidates(row), sketch.PROBES_A_PART, step.slow.device
    places, count = torch.arange(size, device=device), candidates.stop - candidates.start
    newest = int(step.batch.lengths[row]) - 1 - size + places
    anchors = places.where(places < min(step.policy.sink, sketch.MOST_SINK_PROBES), newest)
    spread = (sketch.PROBE_PARTS - 1) * size
    ranks = torch.cat([anchors, candidates.start + torch.arange(spread, device=device) * count // spread])
    positions = step.batch.positions_of(row, ranks)
    logits = logits_of(attention, row, head, read(attention.view, row, head, positions)[0], positions)
    first, others = logits[:, :size], logits[:, size:].unflatten(1, (-1, size)).clamp(min=LOWEST_LOGIT)
    tops = others.amax(2)
    totals = 1 + ((others - tops[..., None]).exp().sum(2) - 1) * (count / spread)
    return [with_sink_logits(attention, row, head, first).logsumexp(1), *(tops + totals.log()).T]
