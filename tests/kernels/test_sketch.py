"""Sketching, scanning, drawing and attending: the Triton kernels against their references, and both against float64."""

import math
from dataclasses import replace

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, Rig, random, row_masks
from naive.sample import chances, estimated_products
from paging import GROUP, HEADS, SIZE, batch_of, paged, run_step, shape_of, state_of, with_sketch

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.sampled import rotation_for, scan_reference

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes

FLAVOURS = ("triton", "reference")
SINK, RECENT, SELECTED = 3, 128, 70
BUDGET = {"sink": SINK, "recent": RECENT, "selected": SELECTED}
TOLERANCE = {torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def exact_logits(query, keys, bias=None, cap=None, **_):
    """[B, H, G, T]."""
    logits = query.double().view(*keys.shape[:2], -1, keys.shape[3]) @ keys.double().mT * keys.shape[3] ** -0.5
    logits = logits if cap is None else cap * torch.tanh(logits / cap)
    return logits if bias is None else logits + bias.double().expand(*query.shape[:3], -1).reshape(logits.shape)


def attention_over_the_selection(scratch, logits, values, mask, sink_logits=None, selected=SELECTED):
    """Over sink, recent and what the scratch lists, with its weights."""
    output = []
    for row, valid in enumerate(mask[:, 0, 0]):
        positions = valid.nonzero()[:, 0]
        for head, drawn in enumerate(scratch.drawn[row, :, :selected].long()):
            where = torch.cat([positions[drawn], positions[:SINK], positions[-RECENT:]])
            read = logits[row, head][:, where]
            read[:, :selected] += scratch.log_weights[row, head, :selected]
            extra = read[:, :1] - math.inf if sink_logits is None else sink_logits.view(-1, len(read), 1)[head]
            output.append(torch.cat([read, extra], 1).softmax(1)[:, :-1] @ values[row, head, where].double())
    return torch.stack(output).view(len(values), -1, 1, values.shape[3])


def rotation_of(size):
    rotation = rotation_for(size, DEVICE).double()
    return rotation / len(rotation) ** 0.5


def agreement(one, other):
    return (one == other).float().mean()


def on_gpu(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("group", "head_size", "dtype", "terms"),
    [
        (4, 128, DTYPES[-1], ""),
        (1, 24, torch.float32, "bias"),
        (7, 80, torch.float32, "cap, sinks"),
        (11, 64, torch.float32, "bias a head"),
        (2, 32, torch.float32, "sinks"),
        on_gpu(8, 96, torch.bfloat16, "bias a head, cap, sinks"),
        on_gpu(8, 128, torch.bfloat16, ""),
        on_gpu(5, 128, torch.bfloat16, ""),
        on_gpu(3, 64, torch.float16, ""),
        on_gpu(2, 256, torch.float16, ""),
        on_gpu(2, 512, torch.bfloat16, ""),
        on_gpu(71, 64, torch.bfloat16, ""),
    ],
    ids=str,
)
def test_steps_match_the_reference_and_attend_exactly_over_what_they_drew(group, head_size, dtype, terms):
    """Rows are whole, padded and with holes. The last step needs one more block of the first row's sketch."""
    keys, values = (random(3, 600, 1, size, dtype=dtype).transpose(1, 2) for size in (head_size, 40))
    keys += random(1, 1, 1, head_size, dtype=dtype)
    bias = random(3, group if "a head" in terms else 1, 1, 600, dtype=dtype) if "bias" in terms else None
    more = {
        "cap": 3.0 if "cap" in terms else None,
        "sink_logits": random(group, 1, 1) + 4 if "sinks" in terms else None,
    }
    rig, reference = (Rig(flavour, layers=1, **BUDGET) for flavour in FLAVOURS)
    for end in (511, 512, 513):
        query, valid = 1.5 * random(3, group, 1, head_size, dtype=dtype), row_masks(600, end)
        inputs = (
            *(each.where(valid.mT, torch.nan) for each in (keys, values)),
            valid if bias is None else bias.where(valid, -torch.inf),
        )
        output, _ = (each.step(query, *inputs, **more) for each in (rig, reference))
        assert torch.equal(rig.selects, reference.selects) and rig.counters.tolist() == reference.counters.tolist()
        if end == 511:
            continue
        # A key or a weight on the edge between two levels may fall either way, and move a few draws.
        assert agreement(rig.scratch.drawn, reference.scratch.drawn) > 0.9
        logits = exact_logits(query, keys, bias, **more)
        expected = attention_over_the_selection(rig.scratch, logits, values, valid, more["sink_logits"])
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=TOLERANCE[dtype])
    assert rig.counters[3] < 0.9 * rig.counters[4]

    (codes, scales, _), (reference_codes, reference_scales, _) = (
        each.adapter.buffers.sketches[0].tensors for each in (rig, reference)
    )
    assert agreement(codes[:, :, :384], reference_codes[:, :, :384]) > 0.999
    torch.testing.assert_close(
        *(each[:, :, :384].view(torch.bfloat16) for each in (scales, reference_scales)), rtol=0.03, atol=0
    )
    torch.testing.assert_close(rig.scratch.terms, reference.scratch.terms, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(("group", "head_size", "has_terms"), [(4, 128, False), (9, 40, True)])
def test_each_drawn_position_has_the_chance_that_the_method_gives_it(flavour, group, head_size, has_terms):
    length, scale = 1100, head_size**-0.5
    keys, query = random(1, 1, length, head_size) + random(head_size), 2 * random(1, group, 1, head_size)
    bias, cap, sinks = (random(1, group, 1, length), 9.0, random(group, 1, 1) + 8) if has_terms else (None, None, None)
    rig = Rig(flavour, layers=1, **BUDGET)
    for end in (length - 1, length):
        mask = None if bias is None else bias[..., :end]
        rig.step(query, keys[:, :, :end], keys[:, :, :end], mask, cap=cap, sink_logits=sinks)

    rotation = rotation_of(head_size)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(len(rotation)).to(rotation))
    estimates = scale * estimated_products(query[0, :, 0].double(), keys[0, 0].double(), rotation)
    if has_terms:
        estimates = cap * torch.tanh(estimates / cap) + bias[0, :, 0, : estimates.shape[1]]
    sinks = torch.full([group], -math.inf, device=DEVICE) if sinks is None else sinks.flatten()
    expected = chances(estimates, exact_logits(query, keys, bias, cap)[0, 0], sinks, **BUDGET)
    logical, log_weights = (each[0, 0, :SELECTED] for each in (rig.scratch.drawn, rig.scratch.log_weights))
    errors = (log_weights + expected[logical].log())[logical > 0].abs()
    # Weights keep 8 bits, and a value on the edge between two levels may fall either way.
    assert len(errors) >= SELECTED - 2 and errors.median() < 0.01 and (errors < 0.03).float().mean() > 0.9


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(
    ("length", "selected", "size", "dtype"),
    [(10240 + RECENT + 1, 960, 32, torch.float32), on_gpu(40000, 3072, 128, torch.bfloat16)],
    ids=str,
)
def test_a_long_row_follows_the_method_on_both_sides_of_the_change_to_larger_strata(
    flavour, length, selected, size, dtype
):
    keys, values = (random(1, 1, length, size, dtype=dtype) for _ in "kv")
    query, budget = 2 * random(1, 4, 1, size, dtype=dtype), BUDGET | {"selected": selected}
    rig, sinks = Rig(flavour, layers=1, **budget), torch.full([4], -math.inf, device=DEVICE)
    for end in (length - 2, length - 1, length):
        valid = (torch.arange(length, device=DEVICE) < end)[None, None, None]
        output = rig.step(query, keys, values, valid)
        if end == length - 2:
            continue
        logits, rotation = exact_logits(query, keys), rotation_of(size)
        expected = attention_over_the_selection(rig.scratch, logits, values, valid, selected=selected)
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=TOLERANCE[dtype])
        lines = query[0, :, 0].double(), keys[0, 0, :end].double()
        estimates = size**-0.5 * estimated_products(*lines, rotation)
        expected = chances(estimates, logits[0, 0, :, :end], sinks, **budget)
        logical, log_weights = (each[0, 0, :selected] for each in (rig.scratch.drawn, rig.scratch.log_weights))
        errors = (log_weights + expected[logical].log())[logical > 0].abs()
        assert len(errors) >= 0.98 * selected and errors.median() < 0.01


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_estimates_err_as_little_as_two_bits_allow_whatever_the_keys_offset_and_outliers(flavour):
    keys, query = random(1, 1, 900, 128), random(1, 4, 1, 128)
    keys[..., :3] *= 8
    spread = keys.square().mean().sqrt()
    keys += 20 * random(128)
    rig = Rig(flavour, layers=1, **BUDGET)
    for end in (899, 900):
        rig.step(query, keys[:, :, :end], keys[:, :, :end], None)
    attention = Attention(query, KVView(keys, keys, sketch=rig.adapter.buffers.sketches[0]), 128**-0.5)
    errors = scan_reference.estimates(attention, rig.state.step, 0) - exact_logits(query, keys)[0, ..., SINK:-RECENT]
    assert 0.21 < errors.square().mean().sqrt() / spread < 0.42


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("page", [None, 16, 128])
def test_a_sketch_that_is_made_ahead_of_the_steps_is_the_one_that_they_would_make(flavour, page):
    keys, query = random(2, HEADS, 768, SIZE), random(2, HEADS * GROUP, 1, SIZE)
    states = [state_of(flavour, replace(shape_of(2), capacity=1024, scratch=2048), **BUDGET) for _ in "ab"]
    view = paged(keys, keys, [768, 768], page) if page else KVView(keys, keys)
    ahead, late = with_sketch(view), with_sketch(view)
    for tensor in (*ahead.sketch.tensors, *late.sketch.tensors):
        tensor.zero_()
    for spans in ([range(0), range(1)], [range(5), range(1, 3)]):
        states[0].kernels.sketch_blocks(ahead, spans)
    states[0].resume(torch.tensor([5, 3], device=DEVICE))
    batch = batch_of([0, 1], [700, 500], [0, 0])
    expected = run_step(states[1], batch, Attention(query, late, 0.2))
    for one, other in zip(ahead.sketch.tensors, late.sketch.tensors, strict=True):
        assert other.any() and (one == other).float().mean() > 0.999
        one.copy_(other)
    assert torch.equal(run_step(states[0], batch, Attention(query, ahead, 0.2)), expected)
    assert states[0].step.selects.all() and states[0].step.sketched.tolist() == [5, 3]


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_max_interval_is_the_most_steps_between_two_that_read_everything(flavour):
    keys, query, rig, is_dense = (
        random(1, 1, 500, 32),
        random(1, 2, 1, 32),
        Rig(flavour, 1, **BUDGET, max_interval=3),
        [],
    )
    for end in range(493, 500):
        dense = exact_logits(query, keys[:, :, :end]).softmax(-1) @ keys[:, :, :end].double()
        output = rig.step(query, keys[:, :, :end], keys[:, :, :end], None)
        is_dense.append(bool((output[0, :, 0] - dense[0, 0]).abs().max() < 2e-5))
    assert is_dense == [True, False, False] * 2 + [True] and rig.counters[:3].tolist() == [7, 7, 3]


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("page", [16, 48, 128, 384])
def test_a_sketch_in_shuffled_and_shared_pages_gives_what_a_contiguous_one_does(flavour, page):
    """The rows part in the middle of a block of the sketch, and the pool is full of another's leavings."""
    keys, values = (random(2, HEADS, 640, SIZE) for _ in "kv")
    keys[1, :, :336], values[1, :, :336] = keys[0, :, :336], values[0, :, :336]
    shape = replace(shape_of(2), capacity=1024, scratch=2048)
    states = [state_of(flavour, shape, **BUDGET) for _ in "ab"]
    views = [paged(keys, values, [640, 640], page, shared=336), KVView(keys, values)]
    views = [with_sketch(view) for view in views]
    for tensor in views[0].sketch.tensors:
        tensor.fill_(torch.nan if tensor.is_floating_point() else 99)
    for step in range(3):
        query, batch = (
            random(2, HEADS * GROUP, 1, SIZE),
            batch_of([0, 1], [639 - 2 + step, 511 + step], [step == 0] * 2),
        )
        outputs = [
            run_step(state, batch, Attention(query, view, 0.2)) for state, view in zip(states, views, strict=True)
        ]
        # Compiled for pages, a denominator can differ in its last bit, and so a weight.
        torch.testing.assert_close(*outputs, rtol=0, atol=2e-5)
        assert states[0].step.selects.all()


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_step_stores_its_own_keys_and_values_and_nothing_for_a_row_that_waits(flavour, is_ragged):
    keys, values = (random(3, HEADS, 640, SIZE) for _ in "kv")
    states = [
        state_of(flavour, replace(shape_of(3), capacity=1024, scratch=3072, is_ragged=is_ragged), **BUDGET)
        for _ in "ab"
    ]
    views = [paged(keys, values, [510, 20, 0], 16), KVView(keys, values)]
    views = [with_sketch(view) for view in views]
    for step in range(3):
        query, newest = random(3, HEADS * GROUP, 1, SIZE), [510 + step, 20 + step, 0]
        batch = batch_of([0, 1, 2], [511 + step, 21 + step, 0], [step == 0] * 3)
        new = KVView(*(each[range(3), :, newest][:, :, None] for each in (keys, values)))
        stored = run_step(states[0], batch, Attention(query, views[0], 0.2, new))
        assert torch.equal(stored[:2], run_step(states[1], batch, Attention(query, views[1], 0.2))[:2])
    assert views[0].keys.isfinite().sum() == (513 + 23) * HEADS * SIZE
    assert states[0].step.selects.tolist() == [1, 0, 0]


def test_a_ragged_batch_in_a_work_queue_gives_what_the_grid_does(monkeypatch):
    """Rows are long, short, waiting, told to be slow, and past the scratch. Each program has many turns."""
    for module in ("scan.PROGRAMS", "attend.PROGRAMS", "constants.QUERY_PROGRAMS"):
        monkeypatch.setattr(f"sfi_compile.kernels.sampled.{module}", 5)
    monkeypatch.setattr("sfi_compile.kernels.sampled.constants.WHOLE_ITEMS", 12)
    keys, values = (random(6, HEADS, 1300, SIZE) for _ in "kv")
    shape = replace(shape_of(6), capacity=2048, scratch=3200)
    states = [state_of("triton", replace(shape, is_ragged=each), **BUDGET) for each in (True, False)]
    views = [paged(keys, values, [1300] * 6, 16), KVView(keys, values)]
    views = [with_sketch(view) for view in views]
    for step in range(2):
        batch = batch_of(
            [5, 0, 1, 2, 3, 4], [20, 1290 + step, 0, 500, 639 + step, 900], [step == 0] * 3 + [1, 1 - step, 0]
        )
        batch = batch._replace(is_slow=(batch.lengths == 500).int())
        query = random(6, HEADS * GROUP, 1, SIZE)
        outputs = [
            run_step(state, batch, Attention(query, view, 0.2)) for state, view in zip(states, views, strict=True)
        ]
        torch.testing.assert_close(*outputs, rtol=0, atol=2e-5)
    assert states[0].step.selects.tolist() == [0, 1, 0, 0, 1, 0] and states[0].step.queue.scan.total > 2


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_row_that_is_new_or_too_short_for_a_scan_reads_everything_beside_one_that_scans(flavour):
    keys, whole = random(3, 1, 500, 32), SINK + RECENT + 3 * SELECTED
    rig = Rig(flavour, layers=1, **BUDGET)
    for step in range(2):
        ends = torch.tensor([whole - 1 + step, whole + step, 400 + 50 * step], device=DEVICE)
        query, mask = random(3, 2, 1, 32), (torch.arange(500, device=DEVICE) < ends[:, None])[:, None, None]
        dense = exact_logits(query, keys).where(mask, -torch.inf).softmax(-1) @ keys.double()
        errors = (rig.step(query, keys, keys, mask)[:, :, 0] - dense[:, 0]).abs().amax((1, 2))
        assert (errors < 2e-5).tolist() == [True, step == 0, True]


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30, 0.0])
def test_keys_and_queries_of_any_value_spoil_no_other_row(flavour, value):
    keys, query = random(3, 1, 500, 32), random(3, 2, 1, 32)

    def outputs():
        rig = Rig(flavour, layers=1, **BUDGET)
        # The self-check's probes are kept clean, or the row would count as new.
        output = [rig.step(query, keys[:, :, :end], keys[:, :, :end], None) for end in (499, 500)][-1]
        assert rig.selects.all() and 0 <= rig.scratch.drawn.min() <= rig.scratch.drawn.max() < 500
        return output

    clean = outputs()
    keys[0, :, 130:180], query[1] = value, value
    spoilt = outputs()
    assert torch.equal(spoilt[2], clean[2]) and (value != 0 or spoilt.isfinite().all())


@pytest.mark.parametrize("flavour", [*FLAVOURS, *["cpu"] * (DEVICE.type == "cpu")])
@pytest.mark.parametrize(
    ("options", "tolerance", "sink_product"),
    [({"tolerance": 0.004}, 0.004, 62), ({}, 0.0001, 83)],
    ids=["set", "default"],
)
def test_a_head_that_looks_mostly_at_its_sink_draws_fewer_within_the_tolerance(
    flavour, options, tolerance, sink_product
):
    length, query = 1100, random(1, 2, 1, 32)
    keys, values = (random(1, 2, length, 32) for _ in "kv")
    keys[0, 0, 0] = sink_product * query[0, 0, 0] / query[0, 0, 0].square().sum()
    logits, counts = exact_logits(query, keys), {}
    for name, given in {"whole": {"tolerance": 0}, "cut": options}.items():
        rig = Rig(flavour, layers=1, **BUDGET, **given)
        for end in (length - 1, length):
            rig.counters.zero_()
            output = rig.step(query, keys[:, :, :end], values[:, :, :end], None)
        logical, log_weights = (each[0, :, :SELECTED] for each in (rig.scratch.drawn, rig.scratch.log_weights))
        counts[name] = (logical > 0).sum(1).tolist()
        assert 0 <= rig.counters[3] - 2 * (SINK + RECENT) - sum(counts[name]) <= 2
        mask = torch.ones(1, 1, 1, length, dtype=torch.bool, device=DEVICE)
        expected = attention_over_the_selection(rig.scratch, logits, values, mask)
        torch.testing.assert_close(output.double(), expected, rtol=0, atol=5e-5)
    whole, cut = counts.values()
    assert min(whole) >= SELECTED - 2 and 0 < cut[0] < 0.7 * SELECTED and cut[1] == whole[1]
    stood_for = logits[0, 0, 0].softmax(0)[logical[0]] * log_weights[0].exp()
    assert stood_for.max() < 2 * tolerance, "by the estimate, it is within the tolerance itself"
    implied = logits[0, 0, 0].softmax(0)[logical[0]] * (log_weights[0] / 0.8).exp()  # the share whose chance would be 1
    assert implied[logical[0] > 0].median().item() == pytest.approx(tolerance, rel=0.3)
