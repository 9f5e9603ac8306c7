import torch
import torch.nn.functional as F
from torch import Tensor

from sfi_compile.kernels import sketch
from sfi_compile.kernels.attention import LOWEST_LOGIT, Attention
from sfi_compile.kernels.attention.twin import by_group, logits_of, with_sink_logits
from sfi_compile.kernels.cohorts import Cohort, cohorts_of
from sfi_compile.kernels.guard.twin import store_new
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.step import BLOCK, Step, round_up
from sfi_compile.kernels.view import KVView
from sfi_compile.kernels.view.twin import KEYS, Address, address, gather, read, scatter


def aim(attention: Attention, step: Step, scratch: Aim) -> None:
    """Store the step's K and V, if given. For each slow head, sketch its new candidates, and fill `scratch`."""
    store_new(attention, step)
    view, size = attention.view, len(scratch.rotation)
    assert view.sketch is not None
    if view.sketch.hashes is not None:
        _forget_if_changed(view, step, view.sketch.hashes)
    extend_sketch(view, step, scratch.rotation)
    for cohort in cohorts_of(step):
        own = cohort.rows, cohort.heads
        ranks = torch.arange(round_up(cohort.candidates.stop, BLOCK), device=step.slow.device)
        query = by_group(attention, attention.query[:, :, 0])[own].float()
        lines, spread = _in_spreads(query := F.pad(query, (0, size - query.shape[2])))
        rotated = (lines @ scratch.rotation.float() * (sketch.QUERY_LEVELS / size**0.5) + 0.5).floor().clamp(-127, 127)
        unit = spread[..., 0] * attention.scale / sketch.QUERY_LEVELS
        unsigned = rotated[..., : size - size * step.policy.bits // 8]
        shift = unit * (rotated.sum(2) / 2 - unsigned.sum(2) * 2 ** (step.policy.bits - 1))
        scratch.query[own] = rotated.to(torch.int8)
        scratch.terms[own] = torch.stack([unit, shift, *_probe(attention, step, cohort)], 1)
        shares = gather(view.sketch.centres, address_of(view, cohort, ranks))
        centres = shares.view(len(query), len(ranks) // BLOCK, -1)[..., :size].float()
        scratch.offsets[block_numbers(cohort, centres.shape[1])] = centres @ query.mT * attention.scale


def extend_sketch(view: KVView, step: Step, rotation: Tensor) -> None:
    """To all of each slow head's candidates."""
    sketched, lengths = step.heads.sketched, step.batch.lengths
    is_behind = sketched[step.batch.slots * (lengths > 0)] * BLOCK < lengths[:, None] - step.policy.recent
    for cohort in cohorts_of(step, is_behind & (step.slow != 0), apart=sketched):
        first = int(sketched[cohort.slots[0], cohort.heads[0]]) * BLOCK
        ranks = torch.arange(max(first - BLOCK, 0), round_up(cohort.candidates.stop, BLOCK), device=lengths.device)
        _sketch(view, step, cohort, ranks, first, rotation)


def address_of(view: KVView, cohort: Cohort, places: Tensor) -> Address:
    return address(view, cohort.rows[:, None], cohort.heads[:, None], places)


def block_numbers(cohort: Cohort, count: int) -> tuple[Tensor, Tensor]:
    """An index [n, count] into `Aim.offsets`."""
    return cohort.heads[:, None], cohort.offsets[:, None] + torch.arange(count, device=cohort.heads.device)


def _forget_if_changed(view: KVView, step: Step, hashes: Tensor) -> None:
    """A head starts afresh if a checked key has changed. The kernel sketches only the run of blocks around that."""
    sketched = step.heads.sketched
    for cohort in cohorts_of(step, apart=sketched):
        ranks = torch.arange(int(sketched[cohort.slots[0], cohort.heads[0]]), device=hashes.device) * BLOCK
        ranks += cohort.length * sketch.CHECK_STRIDE % BLOCK
        is_same = _hashed(_keys_at(view, step, cohort, ranks)[0]) == gather(hashes, address_of(view, cohort, ranks))
        sketched[cohort.slots, cohort.heads] *= is_same.flatten(1).all(1)


def _hashed(keys: Tensor) -> Tensor:
    """Of float32 keys. The sum wraps round at 32 bits, of which the upper half is kept."""
    bits, odd = keys.view(torch.int32), 2 * torch.arange(keys.shape[-1], dtype=torch.int32, device=keys.device) + 1
    terms = (bits ^ (bits >> 15 & 2**17 - 1)) * (odd * sketch.HASH_MIXER)
    return (terms.sum(-1, keepdim=True) >> 16).short()


def _keys_at(view: KVView, step: Step, cohort: Cohort, ranks: Tensor) -> tuple[Tensor, Tensor]:
    """And their positions."""
    positions = step.batch.positions_in(cohort.rows[:, None], ranks)
    return read(view, KEYS, address_of(view, cohort, positions)).float(), positions


def _sketch(view: KVView, step: Step, cohort: Cohort, ranks: Tensor, first: int, rotation: Tensor) -> None:
    """From rank `first` on. `ranks` begin a block earlier, if there is one."""
    assert view.sketch is not None
    size, bits, keys = len(rotation), step.policy.bits, _keys_at(view, step, cohort, ranks)[0]
    keys = keys if first else torch.cat([keys[:, :BLOCK], keys], 1)
    blocks = F.pad(keys, (0, size - keys.shape[2])).unflatten(1, (-1, BLOCK))
    centres = blocks[:, :-1].mean(2).to(view.sketch.centres.dtype)
    centred, spread = _in_spreads((blocks[:, 1:] - centres[:, :, None]).flatten(1, 2))
    rotated, middle = centred @ rotation.float() / size**0.5, 2 ** (bits - 1)
    levels = ((rotated / sketch.LEVEL_WIDTHS[bits]).floor() + middle).nan_to_num().clamp(0, 2 * middle - 1)
    scales = spread * size / ((levels - middle + 0.5) * rotated).sum(2, keepdim=True).clamp(min=1)
    places = 2.0 ** torch.arange(0, 8, bits, device=keys.device)[:, None]
    codes = (levels.unflatten(2, (len(places), -1)) * places).sum(2).sub(128)
    shares = F.pad(centres, (0, max(BLOCK - size, 0))).view(*codes.shape[:2], -1)
    where = address_of(view, cohort, ranks[-codes.shape[1] :])
    for target, new in zip(view.sketch.tensors, (codes, scales.view(torch.int32) + 2**15 >> 16, shares), strict=True):
        scatter(target, where, new)
    if view.sketch.hashes is not None:
        scatter(view.sketch.hashes, where, _hashed(keys[:, BLOCK:]))


def _in_spreads(lines: Tensor) -> tuple[Tensor, Tensor]:
    """Each line over its root mean square, rounded to float16, and that root mean square."""
    spread = lines.square().mean(-1, keepdim=True).sqrt().clamp(min=sketch.SPREAD_FLOOR)
    return (lines / spread).half().float(), spread


def _probe(attention: Attention, step: Step, cohort: Cohort) -> list[Tensor]:
    """Each part's log-sum. The anchors are the first few positions, and the newest but for the step's own.

    A part's largest logit stands for itself alone. If it stood for many, a peak would get too small a share.
    """
    candidates, size, device = cohort.candidates, sketch.PROBES_A_PART, step.slow.device
    places, count = torch.arange(size, device=device), candidates.stop - candidates.start
    newest = cohort.length - 1 - size + places
    anchors = places.where(places < min(step.policy.sink, sketch.MOST_SINK_PROBES), newest)
    spread = (sketch.PROBE_PARTS - 1) * size
    ranks = torch.cat([anchors, candidates.start + torch.arange(spread, device=device) * count // spread])
    own = cohort.rows[:, None], cohort.heads[:, None]
    logits = logits_of(attention, *own, *_keys_at(attention.view, step, cohort, ranks))
    first, others = logits[..., :size], logits[..., size:].unflatten(2, (-1, size)).clamp(min=LOWEST_LOGIT)
    tops = others.amax(3)
    totals = 1 + ((others - tops[..., None]).exp().sum(3) - 1) * (count / spread)
    return [with_sink_logits(attention, *own, first).logsumexp(2), *(tops + totals.log()).unbind(2)]
