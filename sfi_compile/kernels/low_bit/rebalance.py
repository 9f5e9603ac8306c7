"""Codes stored keys again for another balance. Only new weights need that, so it has no kernel."""

import torch
from torch import Tensor

from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing_reference import line_parts, turned_back
from sfi_compile.kernels.low_bit.encode_reference import planes_of, quantised, rounded

_POSITIONS = 2**15  # at a time, for memory


def rebalance(view: KVView, blocks: Tensor, balance: Tensor) -> None:
    """Makes those blocks fit `balance`, which the caller then gives the view. Values and centres stay as they are."""
    assert view.codes is not None and view.sketch is not None
    old, bits = view.sketch.balance[0], view.codes.key_bits
    for head in (old != balance).any(1).nonzero()[:, 0].tolist():
        for own in blocks.split(max(_POSITIONS // view.page, 1)):
            lines, scales = view.codes.lines[own, head], view.codes.scales[own, head].view(torch.bfloat16)
            middle, _, _, last = line_parts(view, lines)
            levels = turned_back(middle, view.sketch.codes[own, head], last, view.keys.shape[3])
            codes, *factors = quantised(levels, old[head] / balance[head], bits)
            scale, top_scale = (rounded(each * scales[..., :1]) for each in factors)
            middle[:], top, last[:] = planes_of(codes, bits)
            scales[..., :1] = scale
            view.codes.lines[own, head], view.codes.scales[own, head] = lines, scales.view(torch.int32)
            view.sketch.codes[own, head], view.sketch.scales[own, head] = top.char(), top_scale.view(torch.int16)
