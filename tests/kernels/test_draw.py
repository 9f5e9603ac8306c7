"""The sample: its weighted sums are those of all positions, on average over draws."""

import pytest
import torch
from kernel_rig import DEVICE, random
from paging import batch_of, run_step, state_of, with_sketch

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Shape, capacity_for
from sfi_compile.kernels.common.view import KVView

SINK, RECENT, SELECTED, CANDIDATES = 4, 128, 100, 2300
FIRST = SINK + CANDIDATES + RECENT  # the length at which exactly those are the candidates
DRAWS, PEAK = 300, 1000


@pytest.fixture(scope="module")
def drawn():
    """Each draw's positions and weights, and each position's term of the softmax. The row's length seeds a draw."""
    torch.manual_seed(0)
    keys, query = random(1, 1, FIRST + DRAWS, 32), 1.5 * random(1, 2, 1, 32)
    keys[0, 0, PEAK] = 3 * query[0, 0, 0]
    shape = Shape(1, 1, 1, 2, 32, 32, 4096, 4096, keys.dtype, DEVICE)
    state = state_of("triton" if DEVICE.type == "cuda" else "cpu", shape, selected=SELECTED, recent=RECENT)
    attention = Attention(query, with_sketch(KVView(keys, keys)), 32**-0.5)
    logical, weights = [], []
    for step in range(DRAWS + 1):
        run_step(state, batch_of([0], [FIRST + step], [step == 0]), attention)
        logical.append(state.step.scratch.drawn[0, 0, :SELECTED].long())
        weights.append(state.step.scratch.log_weights[0, 0, :SELECTED].double().exp())
    terms = (query[0, :, 0].double() @ keys[0, 0].double().T * 32**-0.5).exp()
    return torch.stack(logical[1:]), torch.stack(weights[1:]), terms, keys[0, 0].double()


def deviations(logical, weights, terms, values):
    """Of the mean over draws from the true sum, in standard errors: the denominators, and some of the numerators."""
    positions = torch.arange(len(values), device=DEVICE)
    counted = (positions >= SINK) & (positions < SINK + CANDIDATES) & (positions != PEAK)  # which would drown the rest
    addends = terms[:, :, None] * torch.cat([torch.ones_like(values[:, :1]), values[:, :3]], 1) * counted[:, None]
    sums = (addends[:, logical] * weights[..., None]).sum(2)
    return (sums.mean(1) - addends.sum(1)).abs() / (sums.std(1) / DRAWS**0.5)


def test_weighted_sums_are_unbiased(drawn):
    assert deviations(*drawn).max() < 4


def test_without_the_weights_they_are_not(drawn):
    logical, weights, terms, values = drawn
    assert deviations(logical, (weights > 0).double(), terms, values)[:, 0].min() > 50


def test_a_peak_is_always_read_with_a_weight_of_one_and_the_budget_is_used(drawn):
    logical, weights, *_ = drawn
    assert ((logical == PEAK).sum(1) == 1).all()
    torch.testing.assert_close(weights[logical == PEAK], torch.ones(DRAWS).to(weights), rtol=0, atol=1e-5)
    assert (weights > 0).sum(1).min() >= 0.95 * SELECTED
    assert all(len(row[live].unique()) == live.sum() for row, live in zip(logical, weights > 0, strict=True))
    assert len(logical.unique()) > 0.5 * CANDIDATES


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes
@pytest.mark.parametrize(
    ("flavour", "is_ragged", "length", "selected", "draws"),
    [
        ("reference", False, 65_000, 3072, 3072),
        ("reference", False, 131_000, 3072, 6144),
        *[("cpu", False, 70_000, 4000, 35 * 125)] * (DEVICE.type == "cpu"),
        pytest.param("triton", True, 70_000, 4000, 35 * 125, marks=pytest.mark.slow),
        pytest.param("triton", False, 131_000, 3072, 6144, marks=pytest.mark.gpu),
        pytest.param("triton", True, 260_000, 8000, 127 * 250, marks=pytest.mark.gpu),
    ],
)
def test_beyond_64k_positions_the_draws_grow_with_the_context(flavour, is_ragged, length, selected, draws):
    keys, values, query = random(1, 1, length, 32), random(1, 1, length, 32), random(1, 2, 1, 32)
    capacity = capacity_for(length)
    shape = Shape(1, 1, 1, 2, 32, 32, capacity, capacity, keys.dtype, DEVICE, is_ragged=is_ragged)
    state = state_of(flavour, shape, selected=selected, recent=RECENT, tolerance=0)
    attention = Attention(query, with_sketch(KVView(keys, values)), 32**-0.5)
    for step in range(2):
        output = run_step(state, batch_of([0], [length - 1 + step], [step == 0]), attention)
    assert state.step.reads.item() == SINK + draws + RECENT
    scratch = state.step.scratch
    logical, log_weights = scratch.drawn[0, 0, :draws].long(), scratch.log_weights[0, 0, :draws].double()
    assert 0.97 * draws < len(logical[logical > 0].unique()) == (logical > 0).sum()
    assert log_weights.exp().sum().item() == pytest.approx(length, rel=0.1)

    positions = torch.arange(length, device=DEVICE)
    read = torch.cat([logical, positions[:SINK], positions[-RECENT:]])
    logits = query[0, :, 0].double() @ keys[0, 0, read].double().T * 32**-0.5
    logits[:, :draws] += log_weights
    torch.testing.assert_close(
        output[0, :, 0].double(), logits.softmax(1) @ values[0, 0, read].double(), rtol=0, atol=5e-5
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_ragged", [False, True])
def test_several_tokens_fill_larger_strata_even_if_most_draws_are_certain(is_ragged):
    torch.manual_seed(0)
    length, draws, peaks = 11_000, 1476, torch.arange(16, 10_800, 11, device=DEVICE)
    keys, query = random(1, 1, length, 32), random(1, 1, 1, 32).expand(1, 1, 2, 32)
    keys[0, 0, peaks] = 50 * query[0, 0, 0] / query[0, 0, 0].square().sum()
    shape = Shape(1, 1, 1, 1, 32, 32, 11_264, 11_264, keys.dtype, DEVICE, is_ragged=is_ragged, width=2)
    samples = []
    for flavour in ("triton", "reference"):
        state = state_of(flavour, shape, selected=930, recent=RECENT, tolerance=0)
        attention = Attention(query, with_sketch(KVView(keys, keys)), 32**-0.5)
        run_step(state, batch_of([0], [length], [True], queries=[2]), attention)
        logical, log_weights = state.step.scratch.drawn[0, 0, :draws], state.step.scratch.log_weights[0, 0, :draws]
        strata = logical.view(6, -1) // 16 % 6
        assert (strata.eq(torch.arange(6, device=DEVICE)[:, None]) | (logical.view(6, -1) == 0)).all()
        assert 0.97 * draws < len(logical[logical > 0].unique()) == (logical > 0).sum()
        assert torch.isin(peaks, logical[log_weights.abs() < 1e-5]).all()
        assert log_weights.exp().sum().item() == pytest.approx(length, rel=0.1)
        samples.append(log_weights[logical > 0].mean())
    torch.testing.assert_close(*samples, rtol=0.05, atol=0)
