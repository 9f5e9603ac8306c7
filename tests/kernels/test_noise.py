"""The random numbers of sampling."""

import torch
from kernel_rig import DEVICE
from scipy import stats

from sfi_compile.kernels import load_kernels


def waits(flavour, seeds, counts, tokens):
    seeds, counts = (torch.tensor(each, device=DEVICE) for each in (seeds, counts))
    return load_kernels(flavour).waits(seeds, counts, tokens.to(DEVICE).expand(*counts.shape, -1))


def test_the_kernel_gives_its_twins_numbers():
    arguments = [0, -1, 2**63 - 1], [[0, 1], [5, 6], [2**40, 7]], torch.arange(3000) * 50
    torch.testing.assert_close(waits("triton", *arguments), waits("reference", *arguments), rtol=2e-5, atol=0)


def test_they_are_exponential_and_independent_across_seeds_counts_and_tokens():
    tokens = torch.arange(20000)
    lines = waits("reference", [0, 1], [[0, 1]] * 2, tokens).flatten(0, 1)
    lines = torch.stack([*lines, lines[0].roll(1)]).cpu()
    assert stats.kstest(lines[:-1].flatten(), "expon").pvalue > 1e-3
    assert (lines.corrcoef() - torch.eye(len(lines))).abs().max() < 0.03
    assert torch.equal(waits("reference", [1], [[1]], tokens[[7, 3]])[0, 0].cpu(), lines[3, [7, 3]])
