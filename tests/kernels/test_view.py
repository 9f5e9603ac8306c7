"""Every kernel gives on any view of a cache what the references give on the contiguous one."""

from dataclasses import replace

import pytest
import torch
from kernel_rig import BOUNDARY, DEVICE, DTYPES, assert_same_state, dense_float64, random
from paging import CAPACITY, GROUP, HEADS, PAPER, SIZE, batch_of, paged, run_step, shape_of, state_of

from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS, SHARED, SCALE = range(2), 100, SIZE**-0.5
LENGTHS = torch.tensor([190, 126])  # the second soon crosses a page's edge
FLAVOURS = pytest.mark.parametrize("flavour", ["reference", "triton"])


def contents(dtype):
    keys, values = (random(2, HEADS, CAPACITY, SIZE, dtype=dtype) for _ in "kv")
    keys[1, :, :SHARED], values[1, :, :SHARED] = keys[0, :, :SHARED], values[0, :, :SHARED]
    return keys, values


def newest(keys, values, lengths, count=1):
    return KVView(
        *(torch.stack([each[row, :, end - count : end] for row, end in enumerate(lengths)]) for each in (keys, values))
    )


def assert_near(actual, expected):
    tolerance = max(2e-5, 4 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance)


def assert_decodes_as_contiguous(flavour, view, keys, values, **options):
    """`view` holds the first `LENGTHS` positions, and each step appends one."""
    ours, theirs = (state_of(each, shape_of(2, keys.dtype), **PAPER | options) for each in (flavour, "reference"))
    query, slow = random(2, HEADS * GROUP, 1, SIZE, dtype=keys.dtype), []
    for step in range(5):
        lengths = LENGTHS + 1 + step
        batch = batch_of(ROWS, lengths, [step == 0] * 2, [0, BOUNDARY * (step == 1)])
        query = query + 0.1 * torch.randn_like(query)
        output = run_step(ours, batch, Attention(query, view, SCALE, newest(keys, values, lengths)))
        assert_near(output, run_step(theirs, batch, Attention(query, KVView(keys, values), SCALE)))
        if keys.dtype == torch.float32:
            assert_same_state(ours, theirs)
        if step == 0:
            valid = torch.arange(CAPACITY, device=DEVICE) < batch.lengths[:, None, None, None]
            assert_near(output, dense_float64(query, keys, values, valid))
        slow.append(ours.step.slow.float().mean())
    assert ours.config.method == "dense" or min(slow) < 0.5


@FLAVOURS
@pytest.mark.parametrize(
    ("page", "dtype", "options"),
    [
        *((16, dtype, {}) for dtype in DTYPES),
        (32, torch.float32, {"layout": "packed"}),
        (48, torch.float32, {"trigger": "sentence_start"}),
        (128, torch.float32, {"max_interval": 1}),
        pytest.param(256, torch.float32, {"selector": lambda step: step.key_norms}, id="own selector"),
    ],
    ids=str,
)
def test_shuffled_and_shared_pages(flavour, page, dtype, options):
    keys, values = contents(dtype)
    view = paged(keys, values, LENGTHS, page, SHARED)
    assert (view.pages[0, 0] == view.pages[1, 0]) == (page <= SHARED)
    assert_decodes_as_contiguous(flavour, view, keys, values, **options)


@FLAVOURS
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.float8_e4m3fn, marks=pytest.mark.gpu)], ids=str)
def test_scales_multiply_what_is_read_and_divide_what_is_written(flavour, dtype):
    scales = torch.tensor([[0.5, 2.0], [0.125, 0.25]], device=DEVICE)
    stored = [
        (each / scale[:, None, None]).to(dtype).float()
        for each, scale in zip(contents(torch.float32), scales, strict=True)
    ]
    keys, values = (each * scale[:, None, None] for each, scale in zip(stored, scales, strict=True))
    view = paged(*stored, LENGTHS, 16)
    assert_decodes_as_contiguous(
        flavour, KVView(view.keys.to(dtype), view.values.to(dtype), view.pages, scales), keys, values
    )


def test_addresses_stand_for_the_tensors_own():
    keys, values = contents(torch.float32)
    view = paged(keys, values, LENGTHS, 16)
    addresses = torch.tensor([view.keys.data_ptr(), view.values.data_ptr()], device=DEVICE)
    other = paged(keys, values, [0, 0], 16)
    assert_decodes_as_contiguous("triton", replace(other, pages=view.pages, addresses=addresses), keys, values)


@FLAVOURS
def test_a_draft_is_stored_and_verified_in_pages(flavour):
    keys, values = contents(torch.float32)
    view, lengths, query = paged(keys, values, LENGTHS, 16, SHARED), LENGTHS + 4, random(2, HEADS * GROUP, 4, SIZE)
    ours, theirs = (state_of(flavour, shape_of(2), preset="dense") for _ in range(2))
    batch = batch_of([1, 0], lengths, [0, 0], queries=[4, 4])
    visible = torch.arange(CAPACITY) < (LENGTHS[:, None] + 1 + torch.arange(4))[:, None, :, None]
    for state, own, new in ((ours, view, newest(keys, values, lengths, 4)), (theirs, KVView(keys, values), None)):
        output = run_step(state, batch, Attention(query, own, SCALE, new))
        assert_near(output, dense_float64(query, keys, values, visible.to(DEVICE)))
