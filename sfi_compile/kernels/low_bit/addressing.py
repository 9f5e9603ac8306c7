"""How kernels reach a view's codes and edges, and turn codes into levels."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from sfi_compile.kernels import absent, low_bit
from sfi_compile.kernels.common import ptx
from sfi_compile.kernels.common.addressing import Cache, cache_of
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import padded_size

_BLOCK, _VALUE_BITS = tl.constexpr(BLOCK), tl.constexpr(low_bit.VALUE_BITS)
SINK, NEWEST = tl.constexpr(low_bit.SINK), tl.constexpr(low_bit.NEWEST)
_OPERANDS = tl.constexpr("=r,=r,r,r,r")


class Coded(NamedTuple):
    """A view's sketch and codes. Each tensor is followed by the stride of its blocks, within which it is dense."""

    tops: Tensor
    top_block: int
    top_scales: Tensor
    top_scale_block: int
    centres: Tensor
    centre_block: int
    lines: Tensor
    line_block: int
    scales: Tensor
    scale_block: int
    addresses: Tensor | None
    pages: Tensor | None
    pages_stride: int
    positions: int  # of a block
    balance: Tensor
    signs: Tensor
    PAGE: tl.constexpr  # 0 without pages
    RING: tl.constexpr  # places for the newest positions
    KEY_BITS: tl.constexpr
    D: tl.constexpr
    SIZE_D: tl.constexpr
    SIZE_E: tl.constexpr
    LINE: tl.constexpr
    CENTRE: tl.constexpr  # elements a position
    LARGEST: tl.constexpr  # finite value of K and V
    PTX: tl.constexpr  # products are in 16 bits, and not in float32

    @property
    def widest(self) -> int:
        """The larger padded size, for launches."""
        return max(self.SIZE_D.value, self.SIZE_E.value)


class Head(NamedTuple):
    """Where one head's tensors start."""

    tops: tl.tensor
    top_scales: tl.tensor
    centres: tl.tensor
    lines: tl.tensor
    scales: tl.tensor
    row: tl.tensor
    number: tl.tensor


def coded_of(view: KVView) -> Coded:
    if view.codes is None or view.sketch is None:
        return absent(Coded)
    codes, keys, page = view.codes, view.keys, view.page
    tensors = *view.sketch.tensors, codes.lines, codes.scales
    assert page % BLOCK == 0 and all(each[0].is_contiguous() for each in tensors)
    size: Any = int if view.pages is None else tl.constexpr  # a pool's never change, and addresses then cost less
    stored = [field for each in tensors for field in (each, size(each.stride(0)))]
    paging = view.sketch.addresses, view.pages, 0 if view.pages is None else view.pages.stride(0), size(page)
    sizes = keys.shape[3], padded_size(keys.shape[3]), padded_size(view.values.shape[3])
    widths = codes.lines.shape[3], view.sketch.centres.shape[3]
    is_narrow = keys.itemsize == 2 and ptx.has_bfloat16_ptx(keys.device)
    form = 0 if view.pages is None else page, keys.shape[2] - low_bit.SINK, codes.key_bits, *sizes, *widths
    constants = map(tl.constexpr, (*form, torch.finfo(keys.dtype).max, is_narrow))
    return Coded._make((*stored, *paging, view.sketch.balance, low_bit.signs_for(keys.device), *constants))


def padded_cache(view: KVView | None) -> Cache:
    """A plain view, with tiles as wide as the codes."""
    if view is None:
        return absent(Cache)
    sizes = (tl.constexpr(padded_size(each.shape[3])) for each in (view.keys, view.values))
    return cache_of(view)._replace(BLOCK_D=next(sizes), BLOCK_E=next(sizes))


def edges_of(view: KVView) -> Cache:
    """The edges, whose rows are slots, and whose positions are those of `edge_places`."""
    return padded_cache(KVView(view.keys, view.values, addresses=view.addresses))


def tile_of(coded: Coded, elements: int) -> int:
    """The positions in a tile of about so many 16-bit elements. It divides a block."""
    return min(max(elements // coded.widest // (1 if coded.PTX.value else 2), 16), BLOCK)


@triton.jit
def edge_places(coded: Coded, positions: tl.tensor) -> tl.tensor:
    return tl.where(positions < SINK, positions, SINK + positions % coded.RING)


@triton.jit
def edge_positions(numbers: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The positions of those of a row's sink and `COUNT` newest, which count from 0, and whether each exists."""
    positions = tl.where(numbers < SINK, numbers, numbers + (length - COUNT - SINK))
    return positions, (positions < length) & ((numbers < SINK) | (positions >= SINK))


@triton.jit
def _start(
    coded: Coded, WHICH: tl.constexpr, data: tl.tensor, block: tl.tensor, row: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    if coded.addresses is not None:
        data = tl.multiple_of(tl.load(coded.addresses + WHICH).to(data.dtype), 16)
    if coded.pages is None:
        data += row * block
    return data + offset


@triton.jit
def open_codes(coded: Coded, row: tl.tensor, head: tl.tensor) -> Head:
    row, first = row.to(tl.int64), head.to(tl.int64) * coded.positions
    return Head(
        _start(coded, 0, coded.tops, coded.top_block, row, first * (coded.SIZE_D // 4)),
        _start(coded, 1, coded.top_scales, coded.top_scale_block, row, first),
        _start(coded, 2, coded.centres, coded.centre_block, row, first * coded.CENTRE),
        _start(coded, 3, coded.lines, coded.line_block, row, first * coded.LINE),
        _start(coded, 4, coded.scales, coded.scale_block, row, first),
        row,
        head,
    )


@triton.jit
def locate_codes(coded: Coded, head: Head, positions: tl.tensor) -> tl.tuple:
    """The blocks of positions that the row has, and their places in those."""
    positions = tl.cast(positions, tl.uint32)
    if coded.pages is None:
        return (positions * 0).to(tl.int64), positions.to(tl.int64)
    else:
        blocks = tl.load(coded.pages + head.row * coded.pages_stride + positions // coded.PAGE)
        return blocks.to(tl.uint32).to(tl.int64), (positions % coded.PAGE).to(tl.int64)


@triton.jit
def locate_centre(coded: Coded, head: Head, where: tl.tuple) -> tl.tensor:
    return head.centres + where[0] * coded.centre_block + where[1] // _BLOCK * (_BLOCK * coded.CENTRE)


@triton.jit
def key_factors(coded: Coded, head: Head) -> tl.tensor:
    """Each channel's balance, with its sign in the rotation."""
    dims = tl.arange(0, coded.SIZE_D)
    return (tl.load(coded.balance + head.number * coded.D + dims, dims < coded.D, 1.0) * tl.load(coded.signs + dims))[
        None, :
    ]


@triton.jit
def value_signs(coded: Coded) -> tl.tensor:
    return tl.load(coded.signs + tl.arange(0, coded.SIZE_E))[None, :]


@triton.jit
def hadamard(lines: tl.tensor) -> tl.tensor:
    """Each line times the Hadamard matrix of ±1, by butterflies. It needs neither the matrix nor a 16-bit rounding."""
    COUNT: tl.constexpr = lines.shape[0]
    SIZE: tl.constexpr = lines.shape[1]
    is_first = tl.arange(0, 2)[None, None, :, None] == 0
    for stage in tl.static_range(_log2(SIZE)):
        pairs = tl.reshape(lines, COUNT, SIZE // 2 ** (stage + 1), 2, 2**stage)
        sums = tl.sum(pairs, 2, keep_dims=True)
        lines = tl.reshape(tl.where(is_first, sums, sums - 2 * pairs), COUNT, SIZE)
    return lines


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.constexpr_function
def _levels_of_four(quarter: int, bits: int, is_bfloat16: bool) -> str:
    """Gathers four codes in a word, spreads them over the mantissas of two pairs, and works the cubic out on those."""
    fields = [("$2", quarter % 2 * 4, bits - 6, 15), ("$3", quarter * 2, bits - 2, 3)]
    text = "{.reg .b32 code, part, u, cubic, gain, less, one, zero; mov.b32 code, 0;"
    for source, start, place, mask in fields + [("$4", quarter * 2, 0, 3)] * (bits == 8):
        text += f"{'shl' if place > start else 'shr'}.b32 part, {source}, {abs(place - start)};"
        text += f"and.b32 part, part, {(mask << place) * 0x01010101}; or.b32 code, code, part;"
    text += f"xor.b32 code, code, {0x01010101 << bits - 1};" * (quarter == 3)  # whose top bits are signed
    # Under the byte `high`, a code c is 2 + c / 64 in bfloat16, and 1 + c / 1024 in float16.
    high, gain, less, one = (0x40, 0x4000, 0xC0A0, 0x3F80) if is_bfloat16 else (0x3C, 0x5000, 0xD020, 0x3C00)
    gain, less = (0x4800, 0xC880) if bits == 8 else (gain, less)
    for name, value in (("gain", gain), ("less", less), ("one", one), ("zero", 0x8000)):
        text += f"mov.b32 {name}, {value * 0x10001};"
    fma = "fma.rn.bf16x2" if is_bfloat16 else "fma.rn.f16x2"
    for result, order in (("$0", 0x4140), ("$1", 0x4342)):
        text += f"prmt.b32 u, code, {high}, {order}; {fma} u, u, gain, less;"
        text += f"{fma} cubic, u, u, one; {fma} {result}, u, cubic, zero;"
    return text + "}"


@triton.jit
def _quarter(planes: tl.tuple, QUARTER: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    if tl.float32 == DTYPE:
        middle, top, last = planes[0].to(tl.int32), planes[1].to(tl.int32) + 128, planes[2].to(tl.int32)
        codes = (top >> 2 * QUARTER & 3) << 4 | middle >> QUARTER % 2 * 4 & 15
        if BITS == 8:
            codes = codes << 2 | last >> 2 * QUARTER & 3
        u = codes.to(tl.float32) * 2.0 ** (1 - BITS) - 1
        return u * (1 + u * u)
    elif tl.float16 == DTYPE:
        return tl.inline_asm_elementwise(_levels_of_four(QUARTER, BITS, False), _OPERANDS, planes, tl.float16, True, 4)
    else:  # not as pure, or Triton would transpose V's bytes, which costs far more than its levels
        return tl.inline_asm_elementwise(_levels_of_four(QUARTER, BITS, True), _OPERANDS, planes, tl.bfloat16, False, 4)


@triton.jit
def _levels(starts: tl.tuple, SIZE: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The levels [positions, SIZE], from pointers to each position's middle, top and last bits."""
    columns = tl.arange(0, SIZE // 4)[None, :]
    front, back = tl.load(starts[0][:, None] + columns), tl.load(starts[0][:, None] + SIZE // 4 + columns)
    top = tl.load(starts[1][:, None] + columns)
    last = tl.load(starts[2][:, None] + columns) if BITS == 8 else top
    even = tl.join(_quarter((front, top, last), 0, BITS, DTYPE), _quarter((back, top, last), 2, BITS, DTYPE))
    odd = tl.join(_quarter((front, top, last), 1, BITS, DTYPE), _quarter((back, top, last), 3, BITS, DTYPE))
    return tl.reshape(tl.permute(tl.join(even, odd), 0, 2, 3, 1), top.shape[0], SIZE)


@triton.jit
def key_planes(coded: Coded, head: Head, where: tl.tuple) -> tl.tuple:
    lines = head.lines + where[0] * coded.line_block + where[1] * coded.LINE
    tops = head.tops + where[0] * coded.top_block + where[1] * (coded.SIZE_D // 4)
    return lines, tops, lines + (coded.SIZE_D // 2 + coded.SIZE_E * 3 // 4)


@triton.jit
def value_planes(coded: Coded, head: Head, where: tl.tuple) -> tl.tuple:
    lines = head.lines + where[0] * coded.line_block + where[1] * coded.LINE + coded.SIZE_D // 2
    return lines, lines + coded.SIZE_E // 2, lines


@triton.jit
def key_levels(coded: Coded, head: Head, where: tl.tuple) -> tl.tensor:
    DTYPE: tl.constexpr = tl.float16 if coded.PTX else tl.float32
    return _levels(key_planes(coded, head, where), coded.SIZE_D, coded.KEY_BITS, DTYPE)


@triton.jit
def value_levels(coded: Coded, head: Head, where: tl.tuple, NARROW: tl.constexpr) -> tl.tensor:
    DTYPE: tl.constexpr = NARROW if coded.PTX else tl.float32
    return _levels(value_planes(coded, head, where), coded.SIZE_E, _VALUE_BITS, DTYPE)


@triton.jit
def scales_at(coded: Coded, head: Head, where: tl.tuple, live: tl.tensor) -> tl.tuple:
    """The keys' scales and the values'. Any bytes are finite levels, so a scale of 0 hides an unwritten position."""
    both = tl.where(live, tl.load(head.scales + where[0] * coded.scale_block + where[1]), 0)
    return (both << 16).to(tl.float32, bitcast=True), (both >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def finite(coded: Coded, values: tl.tensor) -> tl.tensor:
    """The values, of which rounding may have taken some past their dtype's largest."""
    return tl.where(tl.abs(values) > coded.LARGEST, tl.where(values > 0, coded.LARGEST, -coded.LARGEST), values)


@triton.jit
def decoded(coded: Coded, head: Head, positions: tl.tensor) -> tl.tuple:
    """K and V in float32, as the codes of those positions give them."""
    where = locate_codes(coded, head, positions)
    key_scales, value_scales = scales_at(coded, head, where, positions >= 0)
    centres = tl.load(locate_centre(coded, head, where)[:, None] + tl.arange(0, coded.SIZE_D)[None, :])
    k = hadamard(key_levels(coded, head, where).to(tl.float32)) * key_factors(coded, head) * key_scales[:, None]
    v = hadamard(value_levels(coded, head, where, tl.float16).to(tl.float32)) * value_signs(coded)
    return finite(coded, k + centres.to(tl.float32)), finite(coded, v * value_scales[:, None])
