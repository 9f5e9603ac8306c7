import pytest
import torch
from kernel_rig import DEVICE, random

from sfi_compile.kernels import load_kernels

pytest.importorskip("triton")


def test_the_kernel_equals_its_reference_whatever_the_size_and_layout():
    large = random(300, 257)
    tensors = [large, large.T, large.flatten()[1:], large.half()[0], large[0, 0], large[:3, :1] > 0, large.double()[:8]]
    ours, references = (load_kernels(flavour).checksums(tensors) for flavour in ("triton", "reference"))
    assert torch.equal(ours, references) and len(ours.unique()) == len(tensors)
    assert torch.equal(ours, load_kernels("reference").checksums([each.contiguous().clone() for each in tensors]))


def test_any_changed_bit_sign_or_order_changes_it():
    weight = random(64, 2048, dtype=torch.bfloat16)
    others = [weight, -weight, weight.roll(2, 0), weight.roll(2, 1), weight * (torch.arange(2048, device=DEVICE) != 7)]
    for bit in range(15):
        others.append(weight.clone())
        others[-1].view(torch.int16)[::2, 3] ^= 2 << bit if bit < 14 else -(2**15)
    assert len(load_kernels("reference").checksums(others).unique()) == len(others)
