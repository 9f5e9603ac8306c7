"""Sampled prefill's kernels beside their references, and the references beside the definition."""

from dataclasses import replace

import pytest
import torch
from kernel_rig import DEVICE
from paging import paged
from prefilling import dense_attention, shrink_prefill

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.prefill import Chunks, constants

pytest.importorskip("triton")
TRITON, REFERENCE = load_kernels("triton"), load_kernels("reference")
SINK = 4


def layer(heads, group, size, length, width, dtype=torch.float32, value_size=None, **terms):
    """Two rows, of which the second is the one in use. Keys differ in length, so that their shares do."""
    keys = torch.randn(2, heads, length, size) * torch.rand(2, heads, length, 1) * 2
    values, query = torch.randn(2, heads, length, value_size or size), torch.randn(1, width, heads * group, size)
    query, keys, values = (each.to(DEVICE, dtype) for each in (query.transpose(1, 2), keys, values))
    return Attention(query, KVView(keys, values), size**-0.5, **terms)


def sample_of(kernels, attention, chunks, limit, shares=None):
    spared = torch.zeros((), dtype=torch.int64, device=DEVICE)
    shares = kernels.probe(attention, chunks, SINK) if shares is None else shares
    return kernels.draw_keys(shares, attention.view, chunks, SINK, limit, spared), int(spared)


def weights_by_slot(sample, head, chunk):
    count = sample.counts[head, chunk]
    return dict(
        zip(sample.slots[head, chunk, :count].tolist(), sample.log_weights[head, chunk, :count].tolist(), strict=True)
    )


def check_each_kernel(attention, chunks, limit, tolerance):
    shares, expected = (each.probe(attention, chunks, SINK) for each in (TRITON, REFERENCE))
    for chunk in range(chunks.sampled):
        ours, theirs = (each[:, chunk, :, : chunks.far(chunk)].float() for each in (shares, expected))
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=1e-9)

    (sample, spared), (wanted, _) = (
        sample_of(each, attention, chunks, limit, expected) for each in (TRITON, REFERENCE)
    )
    assert (sample.counts - wanted.counts).abs().max() <= 1 + 0.01 * wanted.counts.max()
    unread = (
        (chunks.far(each) - sample.counts[:, each]).sum() * len(chunks.queries(each)) for each in range(chunks.sampled)
    )
    assert 0 < spared == sum(unread)
    # A chance's last bit moves the draws after it, so it is the keys that both drew that are compared.
    ours, theirs = (weights_by_slot(each, -1, -1) for each in (sample, wanted))
    assert len(both := ours.keys() & theirs.keys()) > 0.3 * len(theirs)
    assert max(abs(ours[slot] - theirs[slot]) for slot in both) < 0.1

    output, expected = (each.attend_chunks(attention, chunks, sample) for each in (TRITON, REFERENCE))
    torch.testing.assert_close(output, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["plain", "paged", "capped, with sinks", "FP8", "float16"])
def test_kernels_match_their_references(monkeypatch, kind):
    shrink_prefill(monkeypatch, chunk=64)
    start, width, dtype = 1093, 150, torch.float16 if kind == "float16" else torch.float32
    group, size, value_size = {"plain": (3, 24, 40), "paged": (1, 16, 16)}.get(kind, (2, 16, 16))
    attention = layer(2 if kind == "paged" else 1, group, size, start + width + 9, width, dtype, value_size)
    view = attention.view
    view.keys[:, :, start + width :], view.values[:, :, start + width :] = torch.nan, torch.nan
    if kind == "paged":
        attention = replace(attention, view=paged(view.keys, view.values, [0, start + width], 16))
    if kind == "capped, with sinks":
        attention = replace(attention, cap=3.0, sink_logits=torch.tensor([[7.0, -1.0]], device=DEVICE))
    if kind == "FP8":
        codes = (each.to(torch.float8_e4m3fn) for each in (view.keys * 2, view.values * 4))
        attention = replace(attention, view=KVView(*codes, scales=torch.tensor([[0.5], [0.25]], device=DEVICE)))
    # The last chunk is a part of one, and is sampled or dense.
    chunks = Chunks(1, start, width, 3 if kind == "plain" else 2, layer=5)
    check_each_kernel(attention, chunks, 1e-3, 1e-4 if dtype == torch.float32 else 5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "group", "size", "page"),
    [(4, 4, 128, 0), (2, 7, 64, 16), (2, 1, 256, 0), (1, 16, 80, 128), (1, 2, 512, 0)],
)
def test_kernels_match_their_references_at_full_size(heads, group, size, page):
    start, width = 20011, 2300
    attention = layer(heads, group, size, start + width, width, torch.bfloat16)
    if page:
        attention = replace(attention, view=paged(attention.view.keys, attention.view.values, [0, start + width], page))
    check_each_kernel(attention, Chunks(1, start, width, 4, layer=1), 1e-4, 2e-2)


@pytest.mark.parametrize("kernels", [TRITON, REFERENCE], ids=["triton", "reference"])
def test_with_a_limit_of_zero_or_no_sample_it_is_dense_attention(monkeypatch, kernels):
    shrink_prefill(monkeypatch, chunk=64)
    attention = layer(1, 2, 16, 300, 140, cap=4.0, sink_logits=torch.randn(1, 2, device=DEVICE))
    chunks, expected = Chunks(1, 160, 140, 3, 0), dense_attention(attention, 1)
    sample, spared = sample_of(kernels, attention, chunks, 0.0)
    assert spared == 0
    torch.testing.assert_close(kernels.attend_chunks(attention, chunks, sample), expected, rtol=1e-4, atol=1e-4)
    without = kernels.attend_chunks(attention, chunks._replace(sampled=0), None)
    torch.testing.assert_close(without, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("gap", [40.0, 90.0, 130.0, 5000.0])
def test_a_far_logit_may_be_any_amount_above_the_near_ones(monkeypatch, gap):
    shrink_prefill(monkeypatch, chunk=64)
    attention = layer(1, 1, 16, 400, 128)
    attention.query[0, 0, :, 0], attention.view.keys[..., 0] = 0, 0
    attention.query[0, 0, 70, 0], attention.view.keys[1, 0, 33, 0] = gap, 4
    chunks = Chunks(1, 272, 128, 2, 0)
    output = TRITON.attend_chunks(attention, chunks, sample_of(REFERENCE, attention, chunks, 0.0)[0])
    torch.testing.assert_close(output, dense_attention(attention, 1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_weighted", [True, False])
def test_the_sums_are_unbiased_only_with_the_weights(monkeypatch, is_weighted):
    """Beside a huge sink logit, attention's result is its numerator, and for a value of 1 its denominator."""
    shrink_prefill(monkeypatch, chunk=64)
    attention = layer(1, 2, 16, 2064, 64, sink_logits=torch.full((1, 2), 30.0, device=DEVICE))
    attention.view.values.abs_()[..., 0] = 1
    exact, outputs = dense_attention(attention, 1), []
    shares = REFERENCE.probe(replace(attention, sink_logits=None), Chunks(1, 2000, 64, 1, 0), SINK)
    for number in range(200):
        sample, _ = sample_of(REFERENCE, attention, chunks := Chunks(1, 2000, 64, 1, number), 1e-2, shares)
        if not is_weighted:
            sample.log_weights.clamp_(max=0)
        outputs.append(REFERENCE.attend_chunks(attention, chunks, sample) / exact)
    assert sample.counts.max() < 0.6 * chunks.far(0)
    ratios = torch.stack(outputs)
    errors = (ratios.mean(0) - 1) / (ratios.std(0) / len(ratios) ** 0.5)
    assert (errors.square().mean().sqrt() < 1.5 and abs(ratios.mean() - 1) < 0.005) == is_weighted


def test_a_head_whose_look_ups_no_probe_can_foresee_reads_more():
    """Each query finds one far key. In the first head it is the one after the last query's, and in the second any."""
    width, start = constants.CHUNK, 6000
    attention = layer(2, 2, 64, start + width, width)
    keys = attention.view.keys.normal_()
    targets = torch.stack([1000 + torch.arange(width), torch.randint(SINK, 5000, (width,))]).to(DEVICE)
    found = keys[1].gather(1, targets[..., None].expand(-1, -1, 64))
    attention.query[0] = 3.5 * found.repeat_interleave(2, 0)
    keys[..., 0], attention.query[..., 0] = 0, 1
    keys[:, :, 0] = 0
    keys[:, :, 0, 0] = 8 * 22  # a sink, as real heads have
    chunks = Chunks(1, start, width, 1, 0)
    sample, _ = sample_of(REFERENCE, attention, chunks, 1e-4)
    copying, jumping = sample.counts[:, 0] / chunks.far(0)
    assert copying < 0.4 and jumping > 0.9
    errors = (REFERENCE.attend_chunks(attention, chunks, sample) - dense_attention(attention, 1)).norm(dim=3)
    assert errors.mean() < 0.02


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_keys_that_are_nan_give_a_sample_that_stays_within_the_row(monkeypatch):
    shrink_prefill(monkeypatch, chunk=64)
    attention, chunks = layer(1, 1, 16, 400, 64), Chunks(1, 336, 64, 1, 0)
    attention.view.keys[1, 0, 100:140] = torch.nan
    for kernels in (TRITON, REFERENCE):
        sample, _ = sample_of(kernels, attention, chunks, 1e-4)
        assert SINK <= sample.counts.item() <= chunks.far(0)
        assert all(0 <= slot < chunks.far(0) for slot in weights_by_slot(sample, 0, 0))
