"""The low-bit cache's kernels, against their references and against the K and V that they were given."""

from dataclasses import replace

import pytest
import torch
from coding import empty_view, error_of, rows_of, stored
from kernel_rig import DEVICE, DTYPES, dense_float64, random
from paging import integers, run_step, state_of

from sfi_compile.kernels import load_kernels, low_bit
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import address, gather
from sfi_compile.kernels.common.balance import balance_of
from sfi_compile.kernels.common.step import Shape
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.low_bit.addressing_reference import decoded, read_coded
from sfi_compile.kernels.low_bit.rebalance import rebalance
from sfi_compile.kernels.sampled.scan_reference import estimates

pytest.importorskip("triton")
FLAVOURS = ["reference", "triton"]
REFERENCE, TRITON = map(load_kernels, FLAVOURS)
NARROW = DTYPES[-1]
# The key's bits, the sizes of a key and a value, the page, and the dtype.
FORMS = [(6, 128, 128, None, NARROW), (8, 80, 24, 256, torch.float32), (8, 256, 64, 128, torch.float16)]


def up_to(count):
    return torch.arange(count, device=DEVICE)


def pair(rows, length, key_size=64, value_size=64, dtype=torch.float32, heads=2):
    """The keys have a bias that is far larger than their spread."""
    keys = random(rows, heads, length, key_size) + 8 * random(1, heads, 1, key_size)
    return keys.to(dtype), random(rows, heads, length, value_size, dtype=dtype)


def some_balance(size):
    return 2.0 ** torch.randint(-1, 2, (2, size)).to(DEVICE)


def test_a_position_of_a_head_of_128_takes_200_bytes_or_232():
    assert [low_bit.coded_bytes(128, 128, bits, torch.bfloat16) for bits in (6, 8)] == [200, 232]


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(("bits", "bound"), [(6, 0.025), (8, 0.007)])
def test_codes_err_as_little_as_their_bits_allow_whatever_the_bias(flavour, bits, bound):
    keys, values = pair(1, 200, 128, 128)
    view = stored(load_kernels(flavour), empty_view(keys, values, bits), keys, values, [200])
    ours = decoded(view, 0, up_to(200))
    assert bound / 1.3 < (ours[0] - keys[0]).square().mean().sqrt() < bound
    assert 0.02 < error_of(ours[1], values[0]) < 0.025


@pytest.mark.parametrize(("bits", "key_size", "value_size", "page", "dtype"), FORMS)
def test_rebalanced_keys_are_rounded_once_more_and_all_else_stays(bits, key_size, value_size, page, dtype):
    keys, values = pair(1, 200, key_size, value_size, dtype)
    old, new = some_balance(key_size), some_balance(key_size)
    new[0] = old[0]
    view, direct = (
        stored(REFERENCE, empty_view(keys, values, bits, page, each.clone()), keys, values, [200])
        for each in (old, new)
    )
    before = decoded(view, 0, up_to(200))
    rebalance(view, up_to(len(view.codes.lines)), new)
    view.sketch.balance[0] = new
    after, spread = decoded(view, 0, up_to(200)), (decoded(direct, 0, up_to(200))[0] - keys[0])[1].std()
    assert torch.equal(after[1], before[1]) and torch.equal(after[0][0], before[0][0])
    assert 0.8 * spread < (after[0] - before[0])[1].std() < 1.2 * spread
    where = address(view, 0, up_to(200))
    scales = [gather(each.sketch.scales, where).view(torch.bfloat16).float() for each in (view, direct)]
    assert error_of(*scales) < 0.05


@pytest.mark.parametrize(("bits", "key_size", "value_size", "page", "dtype"), FORMS)
def test_the_kernels_write_widen_and_restore_as_the_references_do(bits, key_size, value_size, page, dtype):
    keys, values = pair(3, 140, key_size, value_size, dtype)
    balance, results = some_balance(key_size), []
    for kernels in (REFERENCE, TRITON):
        view = stored(kernels, empty_view(keys, values, bits, page, balance, room=3), keys, values, [123, 2, 0])
        stored(kernels, view, keys, values, lengths := [131, 140, 0], starts := [123, 2, 0])
        wide, batch = KVView(torch.zeros_like(keys), torch.zeros_like(values)), rows_of(lengths, [8, 138, 0])
        kernels.widen(view, KVView(keys, values), wide, batch, 140, integers(starts))
        for ours, exact in ((wide.keys, keys), (wide.values, values)):
            assert torch.equal(ours[1], exact[1]) and torch.equal(ours[0, :, 115:131], exact[0, :, 115:131])
            assert torch.equal(ours[0, :, :4], exact[0, :, :4]) and not ours[2].any() and not ours[0, :, 131:].any()
            assert 1e-4 < error_of(ours[0, :, 4:115], exact[0, :, 4:115]) < 0.03
        kernels.restore_edges(view, rows_of([100, 0, 0]), has_sink=True)
        kernels.restore_edges(view, rows_of([0, 140, 0], [0, 5, 0]), has_sink=False)
        edges = [
            read_coded(view, rows_of([100, 140, 0]), row, up_to(length))[1] for row, length in enumerate((100, 140))
        ]
        assert torch.equal(edges[0][:, :4], values[0, :, :4].float())
        assert torch.equal(edges[1][:, 135:], values[1, :, 135:].float())
        assert error_of(edges[0][:, 4:], decoded(view, 0, up_to(100))[1][:, 4:]) < 2e-3
        assert error_of(edges[1][:, :135], decoded(view, 1, up_to(135))[1]) < 2e-3
        results.append([wide.keys, wide.values, *decoded(view, 0, up_to(131)), *decoded(view, 1, up_to(140))])
    for ours, theirs in zip(*results, strict=True):
        assert error_of(ours, theirs) < 3e-3  # a code may fall on the other side


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_finite_value_is_cut_off_or_overflows(flavour, dtype):
    kernels, info, (keys, values) = load_kernels(flavour), torch.finfo(dtype), pair(1, 64, dtype=dtype, heads=1)
    values[0, 0, 10], values[0, 0, 11], values[0, 0, 12] = info.max, 0, info.max * values[0, 0, 12].sign()
    values[0, 0, 13, 5], values[0, 0, 14] = info.max, values[0, 0, 14] * (1e-4 if dtype == torch.float16 else 1e-30)
    values[0, 0, 15] = 100 * low_bit.signs_for(DEVICE)[:64]  # which the rotation gathers in one element
    keys[0, 0, 10, 3], keys[0, 0, 11] = info.max, -info.max / 2
    view = stored(kernels, empty_view(keys, values), keys, values, [64])
    wide = KVView(torch.zeros_like(keys), torch.zeros_like(values))
    kernels.widen(view, wide, wide, rows_of([64], [0]), 64)
    assert wide.keys.isfinite().all() and not wide.values[0, 0, 11].any()
    assert all(error_of(wide.values[0, 0, each], values[0, 0, each]) < 0.03 for each in (10, 12, 13, 14, 15))
    assert all(error_of(wide.keys[0, 0, each], keys[0, 0, each]) < 0.03 for each in (10, 11))


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_one_and_spoils_no_other_position(flavour):
    keys, values = pair(1, 40, heads=1)
    keys[0, 0, 9, 1] = values[0, 0, 20, 2] = torch.nan
    ours = decoded(stored(load_kernels(flavour), empty_view(keys, values), keys, values, [40]), 0, up_to(40))
    assert [each[0].isnan().any(1).nonzero().flatten().tolist() for each in ours] == [[9], [20]]


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize(("bits", "key_size", "value_size", "page", "dtype"), FORMS)
def test_dense_steps_and_verification_store_and_attend(bits, key_size, value_size, page, dtype, width):
    keys, values = pair(4, 200, key_size, value_size, dtype)
    lengths, counts = [129, 200, 0, 3], [min(width, most) for most in (5, 4, 0, 2)]
    starts = [length - count for length, count in zip(lengths, counts, strict=True)]
    places = (integers(starts)[:, None] + up_to(width)).clamp(max=199)[:, None, :, None].long()
    new, query = (
        KVView(*(each.take_along_dim(places, 2) for each in (keys, values))),
        random(4, 6, width, key_size, dtype=dtype),
    )
    terms, results = {"cap": 30.0, "sink_logits": random(4, 6)} if page == 256 else {}, []
    batch, balance = rows_of(lengths, counts if width > 1 else None), some_balance(key_size)
    for kernels in (REFERENCE, TRITON):
        view = stored(REFERENCE, empty_view(keys, values, bits, page, balance), keys, values, starts)
        output = kernels.attend_coded(Attention(query, view, key_size**-0.5, new, **terms), batch)
        assert not output[2].any() and output.isfinite().all()
        results.append([output[row, :, :count] for row, count in enumerate(counts) if count])
        results[-1] += [*decoded(view, 0, up_to(129)), *read_coded(view, batch, 1, up_to(200))]
    for ours, theirs in zip(*results, strict=True):
        assert error_of(ours, theirs) < (8e-3 if dtype != torch.float32 else 2e-3)
    if not terms:
        exact = dense_float64(query[1:2, :, counts[1] - 1, None], keys[1:2], values[1:2], None)
        assert 5e-3 < error_of(results[1][1][:, -1], exact[0, :, 0]) < 0.06


@pytest.mark.parametrize(("is_ragged", "sink", "group"), [(False, 2, 3), (True, 40, 4)])
def test_a_sampled_step_scans_the_top_bits_and_reads_the_codes(is_ragged, sink, group):
    dtype, lengths = (NARROW if is_ragged else torch.float32), [513, 150, 0]
    keys, values = pair(3, 513, dtype=dtype)
    query, balance = random(3, 2 * group, 1, 64, dtype=dtype), some_balance(64)
    keys[0, :, 200] += 2 * query[0, ::group, 0]  # a peak, which the scan must find
    shape = Shape(1, 3, 2, group, 64, 64, 1024, 2048, dtype, DEVICE, key_bits=6, is_ragged=is_ragged)
    new = KVView(
        *(
            torch.stack([each[row, :, length - 1, None] for row, length in enumerate(lengths)])
            for each in (keys, values)
        )
    )
    outputs, states, batch = [], [], rows_of(lengths, is_new=integers([1, 1, 1]))
    for flavour in FLAVOURS:
        view = stored(REFERENCE, empty_view(keys, values, 6, 128 * is_ragged, balance), keys, values, [512, 149, 0])
        states.append(state_of(flavour, shape, sink=sink, recent=130, selected=64, tolerance=0))
        outputs.append(run_step(states[-1], batch, attention := Attention(query, view, 0.125, new)))
        assert states[-1].step.selects.tolist() == [1, 0, 0] and (states[-1].step.scratch.drawn[0] == 200).sum() == 2
        assert error_of(decoded(view, 0, up_to(513))[1][:, -1], values[0, :, -1]) < 0.03
    ours, theirs = (state.step.scratch for state in states[::-1])
    assert (ours.drawn[0] == theirs.drawn[0]).float().mean() > 0.8
    assert error_of(ours.terms[0], theirs.terms[0]) < 1e-3
    exact = (query[0, :, 0].view(2, group, 64).float() @ keys[0].float().mT * 0.125)[..., sink:383]
    assert (estimates(attention, states[0].step, 0) - exact).std() < 0.7
    # The kernel's own draws, since a weight's last bit can move one.
    positions = torch.cat([ours.drawn[0], torch.cat([up_to(max(sink, 4)), up_to(513)[383:]]).expand(2, -1)], 1).long()
    seen = read_coded(view, batch, 0, positions)
    logits = query[0, :, 0].view(2, group, 64).float() @ seen[0].mT * 0.125
    logits[..., :64] += ours.log_weights[0].where(ours.drawn[0] >= 4, -torch.inf)[:, None]
    assert error_of(outputs[1][0, :, 0], (logits.softmax(2) @ seen[1]).flatten(0, 1)) < 8e-3
    assert error_of(outputs[1][1], outputs[0][1]) < 8e-3 and not outputs[1][2].any()


def test_the_balance_undoes_outlier_channels_and_leaves_others_alone():
    query, keys = random(4, 256, 64), random(2, 256, 64) + 50
    assert (balance_of(query, keys) == 1).all() and (balance_of(query * 0, keys * 0) == 1).all()
    factors = torch.ones(64, device=DEVICE).index_fill(0, up_to(2) * 32, 40)
    balance = balance_of(query / factors, keys * factors)
    assert torch.equal(balance, factors.clamp(max=32).expand(2, -1))
    errors = []
    for own in (balance, torch.ones_like(balance)):
        view = stored(REFERENCE, empty_view(large := keys[None] * factors, large, balance=own), large, large, [256])
        errors.append((decoded(view, 0, up_to(256))[0] / factors - keys).std())
    assert errors[0] < 0.025 and errors[1] > 0.1


def test_a_page_is_read_with_its_own_centre_whatever_page_comes_before():
    keys, values = pair(2, 256)
    keys[1, :, :128] += 50
    view = stored(REFERENCE, empty_view(keys, values, page=128), keys, values, [256, 256])
    mixed = replace(view, pages=torch.stack([view.pages[1, 0], view.pages[0, 1]])[None])
    assert torch.equal(decoded(mixed, 0, up_to(256))[0][:, 128:], decoded(view, 0, up_to(256))[0][:, 128:])
