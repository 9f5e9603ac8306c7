"""The C kernels against their references."""

import pytest
import torch
from decoding import assert_close, assert_differs, left_padding, random_tokens, tiny_model
from generating import generate
from kernel_rig import DEVICE, Rig, random, row_masks
from paging import GROUP, HEADS, SIZE, batch_of, paged, run_step, shape_of, state_of, with_sketch

import sfi_compile
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView
from sfi_compile.kernels.cpu import build, launch

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the other tests' tensors are on the GPU")


@pytest.fixture
def only_c(monkeypatch):
    monkeypatch.setattr(launch, "_references", None)
    monkeypatch.setattr(launch, "LEAST_LENGTH", 1)


@pytest.mark.parametrize(
    ("group", "head_size", "dtype", "length", "options"),
    [
        (3, 64, torch.float32, 1285, {"sink": 3, "recent": 128, "selected": 150}),
        (1, 24, torch.float16, 700, {"sink": 0, "selected": 70, "max_interval": 3}),
        (2, 256, torch.bfloat16, 10500, {"selected": 700}),
        (3, 64, torch.float32, 700, {"selected": 0}),
        (3, 64, torch.float32, 700, {"max_interval": 1}),
    ],
    ids=str,
)
def test_steps_match_the_references(group, head_size, dtype, length, options, only_c):
    """Rows are whole, padded, with holes and empty."""
    keys, values = (random(4, length, 2, size, dtype=dtype).transpose(1, 2) for size in (head_size, 40))
    keys[:, :, 100:140] = keys[:, :, 100:101]  # ties
    rig, reference = (Rig(flavour, layers=1, **options) for flavour in ("cpu", "reference"))
    for end in range(length - 6, length):
        valid = torch.cat([masks := row_masks(length, end), masks[:1] & False])
        query, inputs = (
            random(4, 2 * group, 1, head_size, dtype=dtype),
            (each.where(valid.mT, torch.nan) for each in (keys, values)),
        )
        ours, theirs = (each.step(query, *pair, valid) for pair in [list(inputs)] for each in (rig, reference))
        assert torch.equal(rig.selects, reference.selects) and rig.counters.tolist() == reference.counters.tolist()
        # A weight on the edge between two levels may fall either way, and move a few draws.
        is_same = torch.ones(4, 2, 1, dtype=torch.bool)
        if rig.selects.any():
            is_same = rig.scratch.drawn == reference.scratch.drawn
        alike = is_same.all(2).repeat_interleave(group, 1)
        assert is_same.float().mean() > 0.97 and alike[:3].any()
        torch.testing.assert_close(ours[alike], theirs[alike], rtol=0, atol=2e-3 if dtype == torch.float32 else 2e-2)
    assert (rig.counters[3] < 0.9 * rig.counters[4]) == (options != {"max_interval": 1})


def test_they_store_and_read_through_pages_and_slots(only_c):
    keys, values = (random(2, HEADS, 256, SIZE) for _ in "kv")
    lengths, options = torch.tensor([250, 200]), {"sink": 2, "recent": 128, "selected": 20}
    states = [state_of(flavour, shape_of(3), **options) for flavour in ("cpu", "reference")]
    views = [paged(keys, values, lengths, 16), KVView(keys, values)]
    views = [with_sketch(own) for own in views]
    for step in range(3):
        query, batch = random(2, HEADS * GROUP, 1, SIZE), batch_of([2, 0], lengths + step + 1, [not step] * 2)
        new = KVView(*(each[[0, 1], :, lengths + step, None] for each in (keys, values)))
        ours, theirs = (
            run_step(state, batch, Attention(query, view, 0.2, new)) for state, view in zip(states, views, strict=True)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3)
    assert states[0].step.selects.all()


def test_generate_uses_them_in_long_rows_and_says_if_it_cannot(monkeypatch):
    model, prompt, warnings = tiny_model(), random_tokens(2, 1100), []
    mask, options = left_padding(prompt, 0, 700), {"selected": 50, "recent": 128}
    with monkeypatch.context() as patch, sfi_compile.report() as report:
        patch.setattr(launch, "_references", None)
        in_c = torch.stack(generate(model, prompt, mask, 6, options).logits)
    assert report.kv_read_share < 0.7
    assert_differs(in_c, torch.stack(generate(model, prompt, mask, 6).logits))

    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(launch, "library_for", build.functools.cache(build.library_for.__wrapped__))
    monkeypatch.setattr(build._log, "warning", lambda message, name: warnings.append(message % name))
    assert_close(torch.stack(generate(model, prompt, mask, 6, options).logits), in_c)
    assert len(warnings) == 1 and "no-such-compiler" in warnings[0]
