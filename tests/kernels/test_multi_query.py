"""The kernel that verifies a draft, and its reference, against float64."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, dense_float64, random

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.step import Batch
from sfi_compile.kernels.common.view import KVView

HEADS, LENGTH = 2, 300
# Query tokens, query heads a KV head, and the sizes of K's and V's heads. The last two need several tiles of queries.
SHAPES = [(8, 4, 32, 32), (2, 1, 24, 24), (5, 3, 32, 16), (16, 7, 16, 16), (64, 2, 16, 16)]
GPU_SHAPES = [(2, 4, 128, 128), (8, 4, 128, 128), (64, 4, 128, 128), (16, 8, 64, 64), (8, 2, 256, 256), (4, 71, 64, 64)]


def inputs_for(width, group, head_size, value_size, dtype):
    """A whole draft, one that a tile's edge cuts, a short row with one query, and a row that has ended."""
    queries, lengths = torch.tensor(
        [[width, width, 1, 0], [LENGTH, 127 + width, 1, 0]], dtype=torch.int32, device=DEVICE
    )
    query = 2 * random(4, width, HEADS * group, head_size, dtype=dtype).transpose(1, 2)
    keys, values = (random(4, HEADS, LENGTH, size, dtype=dtype) for size in (head_size, value_size))
    for row, end in enumerate(lengths):
        keys[row, :, end:] = values[row, :, end:] = torch.nan
    return query, keys, values, queries, lengths


def verify(flavour, query, keys, values, queries, lengths, oldest=None, **terms):
    batch = Batch(torch.arange(4, dtype=torch.int32, device=DEVICE), lengths, queries=queries, oldest=oldest)
    attention = Attention(query, KVView(keys, values), keys.shape[3] ** -0.5, **terms)
    return load_kernels(flavour).attend_multi_query(attention, batch)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", SHAPES + [pytest.param(shape, marks=pytest.mark.gpu) for shape in GPU_SHAPES], ids=str
)
def test_each_query_gets_causal_attention(shape, dtype):
    query, keys, values, queries, ends = inputs = inputs_for(*shape, dtype)
    newest = (ends - queries)[:, None] + torch.arange(shape[0], device=DEVICE)
    is_query = newest < ends[:, None]
    visible = torch.arange(LENGTH, device=DEVICE) <= newest[:, None, :, None]
    expected = dense_float64(query, keys, values, visible).transpose(1, 2)
    for flavour in ("reference", "triton"):
        output = verify(flavour, *inputs).transpose(1, 2)
        assert output.isfinite().all()
        tolerance = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(output[is_query].double(), expected[is_query], rtol=0, atol=tolerance)


@pytest.mark.parametrize("flavour", ["reference", "triton"])
def test_a_window_a_cap_and_sink_logits(flavour):
    query, keys, values, queries, ends = inputs_for(4, 2, 16, 16, torch.float32)
    newest = (ends - queries)[:, None] + torch.arange(4, device=DEVICE)
    oldest, sinks = (newest - 70).clamp(min=0).int(), random(4, 2 * HEADS)
    output = verify(flavour, query, keys, values, queries, ends, oldest, cap=2.0, sink_logits=sinks)

    keys, values = (each.nan_to_num().repeat_interleave(2, 1) for each in (keys, values))
    logical = torch.arange(LENGTH, device=DEVICE)
    is_hidden = (logical > newest[:, None, :, None]) | (logical < oldest[:, None, :, None])
    logits = (2 * torch.tanh(query @ keys.mT / 8)).masked_fill(is_hidden, -torch.inf)
    expected = torch.cat([logits, sinks[..., None, None].expand(-1, -1, 4, 1)], 3).softmax(3)[..., :-1] @ values
    is_query = newest < ends[:, None]
    torch.testing.assert_close(*(each.transpose(1, 2)[is_query] for each in (output, expected)), rtol=0, atol=2e-5)
