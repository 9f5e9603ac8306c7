"""Each function has its twin's signature. The C trusts what it is given, so all that it assumes is checked here."""

import struct
from ctypes import CDLL, c_double, c_int64, c_void_p

import torch
from torch import Tensor

from sfi_compile.kernels import DTYPES, load_kernels
from sfi_compile.kernels.attention import Attention, output_of
from sfi_compile.kernels.cpu.build import library_for, selector_library
from sfi_compile.kernels.scan import most_factor
from sfi_compile.kernels.sketch import Aim
from sfi_compile.kernels.sketch.twin import extend_sketch
from sfi_compile.kernels.step import Evidence, Ranking, Step
from sfi_compile.selectors import LookaheadSelector

LEAST_LENGTH = 1024  # of the longest row, from which compiling is worth it
_MOST_GROUP_ELEMENTS = 2**14  # of a group's queries, which are on a thread's stack
_twins = load_kernels("twin")


def prepare(attention: Attention, step: Step) -> None:
    if (library := _library(attention, step)) is None:
        return _twins.prepare(attention, step)
    limit = step.policy.drift_limit
    library.prepare(_step(step), _layer(attention), c_double(-1 if limit is None else limit))


def aim(attention: Attention, step: Step, scratch: Aim) -> None:
    if (library := _library(attention, step)) is None:
        return _twins.aim(attention, step, scratch)
    packed, layer, own = _step(step), _layer(attention), _aim(attention, step, scratch)
    library.prepare(packed, layer, c_double(-1))
    if library.unsketched(packed, layer, own):
        extend_sketch(attention.view, step, scratch.rotation)
    library.aim(packed, layer, own)


def scan(attention: Attention, step: Step, aim: Aim, evidence: Evidence | None) -> None:
    if evidence is not None or (library := _library(attention, step)) is None:
        return _twins.scan(attention, step, aim, evidence)
    library.scan(_step(step), _layer(attention), _aim(attention, step, aim))


def attend(attention: Attention, step: Step, evidence: Evidence | None) -> Tensor:
    is_usual = (
        step.packed is None and step.policy.far_limit is None and (evidence is None or evidence.key_norms is None)
    )
    if not is_usual or (library := _library(attention, step)) is None:
        return _twins.attend(attention, step, evidence)
    packed, output = _step(step), output_of(attention)
    if step.weighed is not None:
        library.draw(packed, _aim(attention, step, step.weighed), c_double(most_factor(step.policy.tolerance)))
    wide = (
        output if output.dtype == torch.float32 and output.is_contiguous() else output.new_empty(output.shape).float()
    )
    method = 0 if step.policy.is_dense else 2 if step.policy.bits else 1
    if not library.attend(packed, _layer(attention), _evidence(evidence), method, c_void_p(wide.data_ptr())):
        raise MemoryError("There is no memory for attention's partial results.")
    return output if wide is output else output.copy_(wide)


def note_misses(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    if not _is_long(step) or (library := selector_library()) is None:
        return _twins.note_misses(step, evidence, ranking)
    library.note_misses(_step(step), _evidence(evidence))


def lookahead_scores(selector: LookaheadSelector, step: Step, evidence: Evidence, ranking: Ranking) -> None:
    if not _is_long(step) or (library := selector_library()) is None:
        return _twins.lookahead_scores(selector, step, evidence, ranking)
    terms = map(c_double, (selector.penalty, selector.decay, selector.recency))
    library.lookahead_scores(_step(step), _evidence(evidence), c_void_p(ranking.scores.data_ptr()), *terms)


def top_k(step: Step, ranking: Ranking) -> None:
    if not _is_long(step) or (library := selector_library()) is None:
        return _twins.top_k(step, ranking)
    library.top_k(_step(step), c_void_p(ranking.scores.data_ptr()), c_int64(ranking.scores.shape[1]))


def _is_long(step: Step) -> bool:
    batch = step.batch
    integers = (each for each in (batch.slots, batch.lengths, batch.firsts, batch.positions) if each is not None)
    return max(batch.lengths.tolist()) >= LEAST_LENGTH and all(map(_is_int32, integers))


def _library(attention: Attention, step: Step) -> CDLL | None:
    query, view, new, group = attention.query, attention.view, attention.new, attention.group
    others = attention.bias, attention.cap, attention.sink_logits, view.scales, step.batch.queries
    tensors = query, view.keys, view.values, *(() if new is None else (new.keys, new.values))
    sizes = query.shape[3], view.values.shape[3]
    is_usual = (
        all(each is None for each in others)
        and all(each.dtype == query.dtype and each.stride(3) == 1 for each in tensors)
        and query.dtype in DTYPES
        and group * max(sizes) <= _MOST_GROUP_ELEMENTS
        and (view.pages is None or _is_int32(view.pages[0]))
    )
    return library_for(query.dtype, group, *sizes, step.policy.bits) if is_usual and _is_long(step) else None


def _is_int32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.int32 and tensor.is_contiguous()


def _packed(*fields: Tensor | int | None) -> bytes:
    """A struct of `step.h` or the like."""
    numbers = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in fields]
    return struct.pack(f"{len(numbers)}q", *numbers)


def _stored(*tensors: Tensor | None) -> list[int]:
    fields: list[int] = []
    for tensor in tensors:
        if tensor is None:
            fields += 0, 0, 0, 0
        else:
            (block, head, position, _), size = tensor.stride(), tensor.itemsize
            fields += tensor.data_ptr(), block * size, head * size, position * size
    return fields


def _step(step: Step) -> bytes:
    batch, heads, policy = step.batch, step.heads, step.policy
    return _packed(
        *(batch.slots, batch.lengths, batch.firsts, batch.positions, step.slow, step.offsets),
        *(batch.width, *step.slow.shape, torch.get_num_threads(), policy.sink, policy.recent, policy.selected),
        *(heads.steps, heads.recent_start, heads.kept),
        *(heads.boosts, heads.anchor, heads.usual_drift, heads.miss, heads.miss_count, heads.width),
    )


def _layer(attention: Attention) -> bytes:
    view, new = attention.view, attention.new
    stored = _stored(
        attention.query, view.keys, view.values, *((None, None) if new is None else (new.keys, new.values))
    )
    pages = view.pages, None if view.pages is None else view.pages.stride(0), view.keys.shape[2]
    return _packed(*stored, *pages) + struct.pack("d", attention.scale)


def _aim(attention: Attention, step: Step, aim: Aim) -> bytes:
    sketch = attention.view.sketch
    assert sketch is not None
    scratch = aim.query, aim.terms, aim.offsets, aim.weights, aim.rotation, aim.reads
    return _packed(*_stored(*sketch.tensors, sketch.hashes), *scratch, step.heads.sketched, aim.blocks)


def _evidence(evidence: Evidence | None) -> bytes:
    if evidence is None:
        return _packed(None, None, 0, 0)
    return _packed(evidence.logits, evidence.log_sums, evidence.size, evidence.logits.shape[1])
