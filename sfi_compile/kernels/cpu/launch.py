"""Calls of the C, with their references' signatures. The C trusts its input, so all that it assumes is checked here."""

import struct
from ctypes import CDLL, c_double, c_void_p

import torch
from torch import Tensor

from sfi_compile.kernels import DTYPES, load_kernels
from sfi_compile.kernels.attention import Attention, Subset, output_of
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.cpu.build import library_for
from sfi_compile.kernels.sampled import SampledStep, rotation_for
from sfi_compile.kernels.sampled.constants import most_factor
from sfi_compile.kernels.sampled.scan_query_reference import extend_sketch

LEAST_LENGTH = 1024  # of the longest row, from which compiling is worth it
_MOST_GROUP_ELEMENTS = 2**14  # of a group's queries, which are on a thread's stack
_references = load_kernels("reference")


def store_kv(attention: Attention, batch: Batch) -> None:
    if (library := _library(attention, batch)) is None:
        return _references.store_kv(attention, batch)
    library.store_kv(_step(attention, batch), _layer(attention))


def attend(attention: Attention, batch: Batch, subset: Subset | None = None, packed: KVView | None = None) -> Tensor:
    if subset is not None or (library := _library(attention, batch)) is None:
        return _references.attend(attention, batch, subset, packed)
    return _attend(library, attention, _step(attention, batch), None)


def make_scan_query(attention: Attention, step: SampledStep) -> None:
    if (library := _library(attention, step.fed)) is None:
        return _references.make_scan_query(attention, step)
    arguments = _arguments(attention, step)
    library.store_kv(*arguments[:2])
    if library.unsketched(*arguments):
        extend_sketch(attention, step)
    library.make_scan_query(*arguments)


def scan(attention: Attention, step: SampledStep) -> None:
    if (library := _library(attention, step.fed)) is None:
        return _references.scan(attention, step)
    library.scan(*_arguments(attention, step))


def attend_sampled(attention: Attention, step: SampledStep) -> Tensor:
    if (library := _library(attention, step.fed)) is None:
        return _references.attend_sampled(attention, step)
    packed, _, scratch = _arguments(attention, step)
    library.draw(packed, scratch, c_double(most_factor(step.budget.tolerance)))
    return _attend(library, attention, packed, scratch)


def _attend(library: CDLL, attention: Attention, step: bytes, scratch: bytes | None) -> Tensor:
    output = output_of(attention)
    is_wide = output.dtype == torch.float32 and output.is_contiguous()
    wide = output if is_wide else output.new_empty(output.shape, dtype=torch.float32)
    if not library.attend(step, _layer(attention), scratch, c_void_p(wide.data_ptr())):
        raise MemoryError("There is no memory for attention's partial results.")
    return output if is_wide else output.copy_(wide)


def _library(attention: Attention, batch: Batch) -> CDLL | None:
    query, view, new, group = attention.query, attention.view, attention.new, attention.group
    others = attention.bias, attention.cap, attention.sink_logits, view.scales, view.codes, batch.queries
    tensors = query, view.keys, view.values, *(() if new is None else (new.keys, new.values))
    integers = batch.slots, batch.lengths, batch.firsts, batch.positions, None if view.pages is None else view.pages[0]
    sizes = query.shape[3], view.values.shape[3]
    is_usual = (
        all(each is None for each in others)
        and all(each.dtype == query.dtype and each.stride(3) == 1 for each in tensors)
        and all(each is None or (each.dtype == torch.int32 and each.is_contiguous()) for each in integers)
        and query.dtype in DTYPES
        and group * max(sizes) <= _MOST_GROUP_ELEMENTS
        and max(batch.lengths.tolist()) >= LEAST_LENGTH
    )
    return library_for(query.dtype, group, *sizes) if is_usual else None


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


def _step(attention: Attention, batch: Batch, *sampling: Tensor | int) -> bytes:
    """The struct `Step`, whose last six fields are `sampling`."""
    sizes = batch.width, len(batch.lengths), attention.view.keys.shape[1], torch.get_num_threads()
    return _packed(batch.lengths, batch.firsts, batch.positions, *sizes, *(sampling or [0] * 6))


def _layer(attention: Attention) -> bytes:
    view, new = attention.view, attention.new
    stored = _stored(
        attention.query, view.keys, view.values, *((None, None) if new is None else (new.keys, new.values))
    )
    pages = view.pages, None if view.pages is None else view.pages.stride(0), view.keys.shape[2]
    return _packed(*stored, *pages) + struct.pack("d", attention.scale)


def _arguments(attention: Attention, step: SampledStep) -> tuple[bytes, bytes, bytes]:
    """The step, the layer and the scratch."""
    sketch, own, budget = attention.view.sketch, step.scratch, step.budget
    assert sketch is not None
    sampling = step.selects, step.offsets, step.sketched, budget.sink, budget.recent, budget.selected
    rotation = rotation_for(step.shape.head_size, step.shape.device)
    tensors = own.query, own.terms, own.offsets, own.weights, own.drawn, own.log_weights, rotation, own.reads
    scratch = _packed(*_stored(*sketch.tensors, sketch.hashes), *tensors, sketch.balance, own.width, own.blocks)
    return _step(attention, step.batch, *sampling), _layer(attention), scratch
