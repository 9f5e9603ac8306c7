"""Instructions that Triton does not choose by itself, each with a plain equal for other cards and the interpreter."""

import math

import torch
import triton
import triton.language as tl

LN_2, LOG2_E = tl.constexpr(math.log(2)), tl.constexpr(1 / math.log(2))
_STORE_IF = tl.constexpr("{.reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2;} // $0")
# Each byte is spread over 16 bits with its sign, and shifted to bfloat16's place. 2^120 corrects the exponent's bias.
_E4M3_TO_BFLOAT16 = tl.constexpr(
    "{.reg .b32 a, b, bias, zero; mov.b32 bias, 0x7b807b80; mov.b32 zero, 0x80008000;"
    "prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xb3a2; shl.b32 a, a, 4; shl.b32 b, b, 4;"
    "and.b32 a, a, 0x87f087f0; and.b32 b, b, 0x87f087f0;"
    "fma.rn.bf16x2 $0, a, bias, zero; fma.rn.bf16x2 $1, b, bias, zero;}"
)
# Under the high byte of 128, a byte's low seven bits add to it, and its sign doubles it. The value is the difference.
_INT8_TO_BFLOAT16 = tl.constexpr(
    "{.reg .b32 a, b, c, d, less; mov.b32 less, 0xbf80bf80;"
    "prmt.b32 a, $2, 0x43, 0x4140; prmt.b32 b, $2, 0x43, 0x4342; and.b32 c, a, 0xff80ff80; and.b32 d, b, 0xff80ff80;"
    "and.b32 a, a, 0xff7fff7f; and.b32 b, b, 0xff7fff7f; fma.rn.bf16x2 $0, c, less, a; fma.rn.bf16x2 $1, d, less, b;}"
)


def has_ptx(device: torch.device) -> bool:
    """What the functions below take as `PTX`."""
    return device.type == "cuda" and not torch.version.hip


def has_bfloat16_ptx(device: torch.device) -> bool:
    return has_ptx(device) and torch.cuda.get_device_capability(device) >= (8, 0)


@triton.jit
def masked_bytes(values: tl.tensor, MASK: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The int8 values under a mask, four an instruction."""
    if PTX:
        result = tl.inline_asm_elementwise(_and_each_byte(MASK), "=r,r", [values], tl.int8, True, 4)
    else:
        result = (values.to(tl.int32) & MASK).to(tl.int8)
    return result


@triton.constexpr_function
def _and_each_byte(mask: int) -> str:
    return f"and.b32 $0, $1, {mask * 0x01010101};"


@triton.jit
def widened(codes: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """The codes in that dtype. FP8 goes to bfloat16 by moving its bits, where Triton takes two more steps."""
    if PTX and codes.dtype == tl.float8e4nv and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise(_E4M3_TO_BFLOAT16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    elif PTX and codes.dtype == tl.int8 and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise(_INT8_TO_BFLOAT16, "=r,=r,r", [codes], tl.bfloat16, True, 4)
    else:
        result = codes.to(DTYPE)
    return result


@triton.jit
def log2(values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The logarithm in one instruction, where Triton's takes some twenty."""
    if PTX:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)
    else:
        result = tl.log2(values)
    return result


@triton.jit
def ceiling(values: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The ceiling as int32, in one instruction."""
    if PTX:
        result = tl.inline_asm_elementwise("cvt.rpi.s32.f32 $0, $1;", "=r,f", [values], tl.int32, True, 1)
    else:
        result = tl.ceil(values).to(tl.int32)
    return result


@triton.jit
def scatter(targets: tl.tensor, values: tl.tensor, live: tl.tensor, PTX: tl.constexpr) -> None:
    """Stores 32-bit values from the threads that hold them. `tl.store` would first hand them out anew."""
    if PTX:
        operands = [targets, values.to(tl.int32, bitcast=True), live.to(tl.int32)]
        tl.inline_asm_elementwise(_STORE_IF, "=r,l,r,r", operands, tl.int32, False, 1)
    else:
        tl.store(targets, values, live)
