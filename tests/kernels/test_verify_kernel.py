"""The kernel that verifies a draft, and its twin, against float64."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, dense_float64, random

from sfi_compile import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.step import BLOCK, Batch, Heads, Policy, Shape, Step
from sfi_compile.kernels.verification import LEAST_LOG_MASS, STEPS_PER_NAT, Masses
from sfi_compile.kernels.view import KVView
from sfi_compile.runtime import drafts

HEADS, LENGTH, CAPACITY = 2, 300, 512
# Query tokens, query heads a KV head, and the sizes of K's and V's heads. The last two need several tiles of queries.
SHAPES = [(8, 4, 32, 32), (2, 1, 24, 24), (5, 3, 32, 16), (16, 7, 16, 16), (4, 20, 16, 16)]
GPU_SHAPES = [(2, 4, 128, 128), (8, 4, 128, 128), (16, 4, 128, 128), (16, 8, 64, 64), (8, 2, 256, 256), (4, 71, 64, 64)]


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


def verify(flavour, query, keys, values, queries, lengths):
    """The output, the masses [B, H, 16, CAPACITY], and the key norms."""
    slots, policy = torch.arange(4, dtype=torch.int32, device=DEVICE), Policy.of(Config())
    heads = Heads.allocate(Shape(1, 4, HEADS, 1, 1, 1, CAPACITY, 0, keys.dtype, DEVICE), policy).layer(0)
    step = Step(Batch(slots, lengths, None, slots, queries), policy, heads, heads.age, slots * (CAPACITY // BLOCK))
    masses = torch.zeros(HEADS, 16, 4, CAPACITY, dtype=torch.uint8, device=DEVICE)
    norms = torch.zeros(HEADS, 4, CAPACITY, device=DEVICE)
    attention = Attention(query, KVView(keys, values), keys.shape[3] ** -0.5)
    output = load_kernels(flavour).verify(attention, step, Masses(masses.flatten(2), norms.flatten(1), 4 * CAPACITY))
    return output, masses.movedim(2, 0), norms


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", SHAPES + [pytest.param(shape, marks=pytest.mark.gpu) for shape in GPU_SHAPES], ids=str
)
def test_each_query_gets_causal_attention_and_leaves_its_evidence(shape, dtype):
    query, keys, values, queries, ends = inputs = inputs_for(*shape, dtype)
    newest = (ends - queries)[:, None] + torch.arange(shape[0], device=DEVICE)
    is_query = newest < ends[:, None]
    visible = torch.arange(LENGTH, device=DEVICE) <= newest[:, None, :, None]
    expected = dense_float64(query, keys, values, visible).transpose(1, 2)
    evidence = {}
    for flavour in ("twin", "kernel"):
        output, *evidence[flavour] = verify(flavour, *inputs)
        output = output.transpose(1, 2)
        assert output.isfinite().all()
        tolerance = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(output[is_query].double(), expected[is_query], rtol=0, atol=tolerance)

    (twin_masses, twin_norms), (our_masses, our_norms) = evidence.values()
    assert (our_masses.int() - twin_masses.int()).abs().max() <= 1 and (our_masses != twin_masses).sum() < 20
    torch.testing.assert_close(our_norms, twin_norms)


@pytest.mark.parametrize("flavour", ["twin", "kernel"])
def test_evidence_is_the_groups_attention_relative_to_the_landmarks_and_saturates(flavour):
    query, keys, *_ = inputs = inputs_for(4, 2, 16, 16, torch.float32)
    keys[0, 0, 100], keys[0, 0, 101] = 100 * query[0, 0, 2], -100 * query[0, :2, 2].sum(0)
    _, masses, _ = verify(flavour, *inputs)
    assert masses[0, 0, 2, 100:102].tolist() == [255, 0]
    logits = (query[0, 2:, 2] @ keys[0, 1, : LENGTH - 1].T).double() / 4
    landmarks = torch.cat([logits[:, :4], logits[:, LENGTH - 28 :]], 1).logsumexp(1, keepdim=True)
    expected = ((logits - landmarks).logsumexp(0) - LEAST_LOG_MASS) * STEPS_PER_NAT
    assert (masses[0, 1, 2, : LENGTH - 1] + 0.5 - expected.clamp(0, 255)).abs().max() < 0.501


@pytest.mark.parametrize("selector", ["lookahead", "paper"])
def test_layers_that_select_together_get_what_each_would_alone(selector, monkeypatch):
    """The last pass repeats a layer, and the rows are not in their slots' order."""
    monkeypatch.setattr(drafts, "_SELECTOR_PASSES", 2)
    config = Config(sink=2, recent=5, selected=9, selector=selector)
    keys = [random(2, 2, 170, 16) for _ in range(3)]
    queries = [random(2, 4, 3, 16) for _ in keys]
    slots, starts, accepted, three, no = torch.tensor(
        [[1, 0], [160, 41], [2, 0], [3, 3], [0, 0]], dtype=torch.int32, device=DEVICE
    )

    def draft(flavour, layers):
        def attend(width):
            inputs = (Attention(queries[each][:, :, :width], KVView(keys[each], keys[each]), 0.25) for each in layers)
            return [state.attend(place, each) for place, each in enumerate(inputs)]

        shape = Shape(len(layers), 2, 2, 2, 16, 16, 256, 384, torch.float32, DEVICE)
        state = drafts.DraftState(config, shape, load_kernels("twin"))
        state.open(Batch(slots, starts + 3, None, no, three))
        attend(3)
        state.kernels = load_kernels(flavour)
        state.select(slots, starts + accepted + 1, accepted)
        state.open(Batch(slots, starts + accepted + 2, None, no))
        return attend(1)

    alone = [draft("twin", [layer])[0] for layer in range(3)]
    assert (alone[0] - dense_float64(queries[0][:, :, :1], keys[0][:, :, :164], keys[0][:, :, :164], None))[
        0
    ].abs().max() > 0.05
    for flavour in ("twin", "kernel"):
        torch.testing.assert_close(draft(flavour, range(3)), alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize("flavour", ["twin", "kernel"])
def test_a_window_a_cap_and_sink_logits(flavour):
    query, keys, values, queries, ends = inputs_for(4, 2, 16, 16, torch.float32)
    newest = (ends - queries)[:, None] + torch.arange(4, device=DEVICE)
    oldest, sinks = (newest - 70).clamp(min=0).int(), random(4, 2 * HEADS)
    slots, policy = torch.arange(4, dtype=torch.int32, device=DEVICE), Policy.of(Config())
    heads = Heads.allocate(Shape(1, 4, HEADS, 1, 1, 1, CAPACITY, 0, keys.dtype, DEVICE), policy).layer(0)
    step = Step(Batch(slots, ends, None, slots, queries, oldest=oldest), policy, heads, heads.age, slots)
    output = load_kernels(flavour).verify(
        Attention(query, KVView(keys, values), 0.25, cap=2.0, sink_logits=sinks), step, None
    )

    keys, values = (each.nan_to_num().repeat_interleave(2, 1) for each in (keys, values))
    ranks = torch.arange(LENGTH, device=DEVICE)
    is_hidden = (ranks > newest[:, None, :, None]) | (ranks < oldest[:, None, :, None])
    logits = (2 * torch.tanh(query @ keys.mT / 8)).masked_fill(is_hidden, -torch.inf)
    expected = torch.cat([logits, sinks[..., None, None].expand(-1, -1, 4, 1)], 3).softmax(3)[..., :-1] @ values
    is_query = newest < ends[:, None]
    torch.testing.assert_close(*(each.transpose(1, 2)[is_query] for each in (output, expected)), rtol=0, atol=2e-5)
