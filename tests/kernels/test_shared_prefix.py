"""The dense pass in which rows read their prefix together, against float64."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, dense_float64, random
from paging import integers, paged, run_step

from sfi_compile import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch, Shape
from sfi_compile.kernels.common.view import KVView
from sfi_compile.runtime.methods.shared_prefix import Group, SharedPrefix

HEADS, CAPACITY = 2, 512
# The larger group's rows, query heads a KV head, and a head's size.
SHAPES = [(3, 3, 24), *(pytest.param(each, marks=pytest.mark.gpu) for each in [(16, 4, 128), (32, 4, 128), (9, 7, 64)])]


@pytest.mark.parametrize("flavour", ["reference", "triton"])
@pytest.mark.parametrize("has_terms", [False, True], ids=["plain", "capped, with sinks"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_row_gets_dense_attention_and_a_prefix_is_read_once(shape, has_terms, flavour):
    """One row shares nothing, a group's first row has ended, and so has a whole group."""
    (most, group, size), dtype = shape, DTYPES[-1] if shape[2] > 24 else torch.float32
    groups = [Group([5, 0], 128), Group([*range(6, 6 + most)], 384), Group([1, 3], 256)]
    lengths = [129, 0, 77, 0, 300, 500, 0, *range(385, 385 + 3 * (most - 1), 3)]
    rows = len(lengths)
    query = 2 * random(rows, HEADS * group, 1, size, dtype=dtype)
    keys, values = (random(rows, HEADS, CAPACITY, size, dtype=dtype) for _ in range(2))
    stored = [max(each - 1, 0) for each in lengths]
    for own, length in groups:
        keys[own, :, :length], values[own, :, :length] = (each[own[0], :, :length].clone() for each in (keys, values))
        stored[own[0]] = max(stored[own[0]], length)
    newest = integers(lengths).long().sub(1).clamp(min=0).view(-1, 1, 1, 1).expand(-1, HEADS, 1, size)
    view, new = paged(keys, values, stored, 128), KVView(keys.gather(2, newest), values.gather(2, newest))
    terms = {"cap": 3.0, "sink_logits": random(rows, HEADS * group)} if has_terms else {}

    form = Shape(1, rows, HEADS, group, size, size, CAPACITY, rows * CAPACITY, dtype, DEVICE)
    counters = torch.zeros(6, dtype=torch.int64, device=DEVICE)
    state = SharedPrefix(Config(preset="dense"), form, load_kernels(flavour), counters, None)
    state.share([Group(each.rows[::-1], 128) for each in groups])  # an earlier call's
    state.share(groups)
    batch = Batch(integers(range(rows)), integers(lengths))
    output = run_step(state, batch, Attention(query, view, size**-0.5, new, **terms))

    visible = torch.arange(CAPACITY, device=DEVICE) < batch.lengths[:, None, None, None]
    expected = dense_float64(query, keys, values, visible)
    if has_terms:
        keys, values = (each.double().repeat_interleave(group, 1) for each in (keys, values))
        logits = (3 * torch.tanh(query.double() @ keys.mT * size**-0.5 / 3)).masked_fill(~visible, -torch.inf)
        expected = torch.cat([logits, terms["sink_logits"][..., None, None]], 3).softmax(3)[..., :-1] @ values
    tolerance, is_running = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps, batch.lengths > 0
    torch.testing.assert_close(output[is_running].double(), expected[is_running], rtol=0, atol=tolerance)
    assert output.isfinite().all()
    assert counters[3:5].tolist() == [HEADS * (sum(lengths) - 128 - 384 * (most - 2)), HEADS * sum(lengths)]
