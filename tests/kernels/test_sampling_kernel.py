"""The kernel that cuts and draws, against its reference."""

import pytest
import torch
from kernel_rig import DEVICE

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.token_sampling import Cuts
from sfi_compile.kernels.token_sampling import top_k as kernel

ON_GPU = DEVICE.type == "cuda"


@pytest.fixture(autouse=True)
def few_groups(monkeypatch):
    """The interpreter is slow for each program."""
    if not ON_GPU:
        monkeypatch.setattr(kernel, "_GROUPS", kernel.tl.constexpr(8))


def sample(flavour, logits, top_k, width, temperature=1.0, top_p=float("inf"), min_p=0.0):
    rows, places, _ = logits.shape
    cuts = Cuts(*(torch.full((rows, 1, 1), each, device=DEVICE) for each in (top_k - 1, temperature, top_p, min_p)))
    counts = torch.arange(rows * places, device=DEVICE).view(rows, places)
    return load_kernels(flavour).sample(logits.to(DEVICE), cuts, width, counts[:, 0] * 7 - 3, counts)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6, "top_p": 0.7}, {"temperature": 3.0, "min_p": 0.85}])
def test_it_draws_its_twins_tokens(settings):
    logits = torch.randn((8, 8, 151936) if ON_GPU else (2, 2, 1000)) - 4
    logits[0, 0, :40] += 9  # in few groups
    logits[0, 1, ::128] += 9  # in one, which makes the list long
    cuts = (50, 128) if ON_GPU else (6, 8)
    ours, theirs = (sample(flavour, logits, *cuts, **settings) for flavour in ("triton", "reference"))
    assert torch.equal(ours[0], theirs[0]) and ours[1].all() and theirs[1].all()
    assert (ours[0] != logits.argmax(2).to(DEVICE)).any()


def test_ties_at_the_cut_are_kept_and_lines_without_chances_are_flagged():
    logits = torch.full((4, 40 if ON_GPU else 6, 100), -torch.inf, dtype=torch.float16)
    logits[:3, :, [5, 20, 33, 64, 97]] = 1
    logits[1, :, 7], logits[2, :, 8] = torch.nan, torch.inf
    ours, theirs = (sample(flavour, logits, 1, 8) for flavour in ("triton", "reference"))
    assert torch.equal(ours[0][0], theirs[0][0]) and len(ours[0][0].unique()) > 1
    assert ours[1][:, 0].tolist() == theirs[1][:, 0].tolist() == [True, False, False, False]
    assert ((ours[0] >= 0) & (ours[0] < 100)).all()
