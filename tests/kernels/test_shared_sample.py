"""Sampled attention for several tokens a row, which share one scan and one draw."""

from dataclasses import replace

import pytest
import torch
from coding import empty_view, error_of, stored
from kernel_rig import DEVICE, DTYPES, dense_float64, random
from paging import integers, paged, run_step, state_of, with_sketch

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Shape
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import attend_reference

HEADS, CAPACITY = 2, 512
OPTIONS = {"recent": 128, "selected": 9}
FLAVOURS = ["reference", "triton"]
# Tokens a row, query heads a KV head, and a head's size. The last two take several passes of the scan.
SHAPES = [(2, 2, 24), (5, 3, 128), (20, 2, 32)]
GPU_SHAPES = [(4, 4, 128), (8, 4, 128), (16, 4, 128), (16, 8, 128), (16, 8, 64), (8, 2, 256), (16, 4, 256), (16, 4, 64)]


class Case:
    """A whole draft, a shorter one whose last token is repeated, a row that is read whole, and one that has ended."""

    def __init__(self, width, group, size, dtype=torch.float32):
        torch.manual_seed(0)
        self.lengths, self.counts = [500, 384, 140, 0], [width, width - 1, width, 1]
        self.query = random(4, width, HEADS * group, size, dtype=dtype).transpose(1, 2)
        self.query[1, :, -1] = self.query[1, :, -2]
        self.keys, self.values = (random(4, HEADS, CAPACITY, size, dtype=dtype) for _ in range(2))
        self.shape = Shape(1, 4, HEADS, group, size, size, CAPACITY, 4 * CAPACITY, dtype, DEVICE, width=width)
        self.batch = Batch(integers([3, 2, 1, 0]), integers(self.lengths), queries=integers(self.counts))
        self.newest = (self.batch.lengths - self.batch.queries)[:, None] + torch.arange(width, device=DEVICE)
        self.is_real = self.newest < self.batch.lengths[:, None]
        self.is_real[3] = False

    def run(self, flavour, key_bits=None, options=OPTIONS, terms=None, **shape):
        """The real tokens' results. The step itself stores their K and V."""
        earlier = [max(length - count, 0) for length, count in zip(self.lengths, self.counts, strict=True)]
        places = self.newest.clamp(min=0)[:, None, :, None].expand(-1, HEADS, -1, self.keys.shape[3])
        new = KVView(self.keys.gather(2, places), self.values.gather(2, places))
        if key_bits:
            view = empty_view(self.keys, self.values, key_bits, page=128, room=self.shape.width)
            stored(load_kernels("reference"), view, self.keys, self.values, earlier)
        else:
            view = with_sketch(paged(self.keys, self.values, earlier, 16))
        self.state = state_of(flavour, replace(self.shape, key_bits=key_bits, **shape), **options)
        attention = Attention(self.query, view, self.query.shape[3] ** -0.5, new, **terms or {})
        return run_step(self.state, self.batch, attention).transpose(1, 2)[self.is_real]

    def dense(self):
        visible = torch.arange(CAPACITY, device=DEVICE) <= self.newest[:, None, :, None]
        return dense_float64(self.query, self.keys, self.values, visible).transpose(1, 2)[self.is_real]


@pytest.mark.parametrize("key_bits", [None, 6], ids=["plain", "k6v6"])
@pytest.mark.parametrize(
    "shape", SHAPES + [pytest.param(shape, marks=pytest.mark.gpu) for shape in GPU_SHAPES], ids=str
)
def test_the_kernels_give_what_the_references_do(shape, key_bits, monkeypatch):
    case = Case(*shape, torch.float32 if shape in SHAPES else DTYPES[-1])
    terms = {"cap": 4.0, "sink_logits": random(4, HEADS * shape[1])}
    tolerance = 2e-3 if shape in SHAPES else 5e-2
    for is_ragged in (False, True):
        actual, ours = case.run("triton", key_bits, terms=terms, is_ragged=is_ragged), case.state.step
        # A last bit can move a draw, so the reference gets the kernel's.
        drawn = ours.scratch.drawn[..., : ours.budget.selected], ours.scratch.log_weights[..., : ours.budget.selected]
        monkeypatch.setattr(attend_reference, "draw", lambda step, row, both=drawn: [each[row] for each in both])
        expected, theirs = case.run("reference", key_bits, terms=terms), case.state.step
        assert ours.selects.tolist() == theirs.selects.tolist() == [1, 1, 0, 0]
        assert ((actual - expected).float().norm(dim=2) / expected.float().norm(dim=2)).max() < tolerance
        for row in range(2):
            own, other = (each.part_of(each.scratch.weights, row)[:, each.candidates(row)] for each in (ours, theirs))
            assert (own - other).abs().float().mean() < 100 * tolerance  # in 128ths of a weight


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_step_may_be_narrower_than_its_state(flavour):
    case = Case(3, 2, 24)
    narrower = case.run(flavour, options=OPTIONS | {"selected": 3}, width=24, is_ragged=True)  # the same sample
    torch.testing.assert_close(narrower, case.run(flavour, options=OPTIONS | {"selected": 12}, is_ragged=True))


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("key_bits", [None, 8], ids=["plain", "k8v6"])
def test_each_token_finds_its_own_needle_and_none_sees_a_later_one(flavour, key_bits):
    case = Case(18, 2, 64)
    for row, token in case.is_real.nonzero().tolist():
        own = case.query[row, ::2, token]
        case.query[row, 1::2, token] = own
        case.keys[row, :, 9 + 5 * token] = 2 * own
        case.keys[row, :, case.newest[row, token] + 1] = 3 * own
    assert error_of(case.run(flavour, key_bits), case.dense()) < 0.1
    assert case.state.step.reads.tolist()[:2] == [4 + 62 + 128] * 2


def test_each_tokens_sums_are_unbiased(monkeypatch):
    """With a huge sink logit the denominator is fixed, so a result is the numerator. Values of 1 give the other sum."""
    case, starts = Case(4, 2, 16), torch.Generator().manual_seed(0)
    case.values[..., 0], terms = 1, {"sink_logits": torch.full((4, 2 * HEADS), 30.0, device=DEVICE)}
    exact = case.run("reference", options=OPTIONS | {"selected": CAPACITY}, terms=terms)[:7]
    draw = "sfi_compile.kernels.sampled.draw_reference._start"
    monkeypatch.setattr(draw, lambda *_: int(torch.randint(2**19, (), generator=starts)))
    runs = torch.stack([case.run("reference", options=OPTIONS | {"tolerance": 0}, terms=terms)[:7] for _ in range(150)])
    runs, exact = (each.double() * 1e13 for each in (runs, exact))
    scores = (runs.mean(0) - exact) / runs.std(0) * len(runs) ** 0.5
    assert error_of(runs[0], exact) > 0.05 and scores.abs().max() < 4.5 and 0.6 < scores.std() < 1.4


@pytest.mark.parametrize("width", [4, 8])
def test_the_sample_grows_enough_to_bound_the_error_of_unrelated_tokens(width):
    """They are the worst case. Were the sample to grow by the cube root, the ratios would be 5 and 10."""
    torch.manual_seed(0)
    heads, length = 8, 8192
    query, (keys, values) = 3.5 * random(1, heads, width, 64), (random(1, heads, length, 64) for _ in range(2))
    view = with_sketch(KVView(keys, values))

    def squared_error(own):
        count = own.shape[2]
        shape = Shape(1, 1, heads, 1, 64, 64, length, length, own.dtype, DEVICE, width=count)
        batch = Batch(integers([0]), integers([length]), queries=integers([count]) if count > 1 else None)
        result = run_step(state_of("reference", shape, recent=128, selected=96), batch, Attention(own, view, 1 / 8))
        visible = torch.ones(count, length, dtype=torch.bool, device=DEVICE).tril(length - count)
        return (result - dense_float64(own, keys, values, visible[None, None])).square().mean()

    alone = torch.stack([squared_error(each) for each in query.split(1, 2)]).mean()
    assert 1 < squared_error(query) / alone < 4
