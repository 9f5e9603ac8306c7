"""The kernel that verifies a draft, and its twin, against float64."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, dense_float64, random

from sfi_compile import Config
from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.verification import LEAST_LOG_MASS, STEPS_PER_NAT, Verification
from sfi_compile.runtime import exact_state

HEADS, LENGTH, CAPACITY = 2, 300, 512
# Query tokens, query heads a KV head, and the sizes of K's and V's heads. The last two need several tiles of queries.
SHAPES = [(8, 4, 32, 32), (2, 1, 24, 24), (5, 3, 32, 16), (16, 7, 16, 16), (4, 20, 16, 16)]
GPU_SHAPES = [(2, 4, 128, 128), (8, 4, 128, 128), (16, 4, 128, 128), (16, 8, 64, 64), (8, 2, 256, 256), (4, 71, 64, 64)]


def inputs_for(width, group, head_size, value_size, dtype):
    """A whole draft, one that a tile's edge cuts, a short row with one query, and a row that has ended."""
    starts, ends = torch.tensor([[LENGTH - width, 127, 0, 40], [LENGTH, 127 + width, 1, 0]], dtype=torch.int32)
    query = 2 * random(4, width, HEADS * group, head_size, dtype=dtype).transpose(1, 2)
    keys, values = (random(4, HEADS, LENGTH, size, dtype=dtype) for size in (head_size, value_size))
    for row, end in enumerate(ends):
        keys[row, :, end:] = values[row, :, end:] = torch.nan
    masses = torch.zeros(4, HEADS, 16, CAPACITY, dtype=torch.uint8, device=DEVICE)
    norms = torch.zeros(4, HEADS, CAPACITY, device=DEVICE)
    return query, keys, values, head_size**-0.5, starts.to(DEVICE), ends.to(DEVICE), masses, norms


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", SHAPES + [pytest.param(shape, marks=pytest.mark.gpu) for shape in GPU_SHAPES], ids=str
)
def test_each_query_gets_causal_attention_and_leaves_its_evidence(shape, dtype):
    query, keys, values, scale, starts, ends, masses, norms = inputs_for(*shape, dtype)
    newest = starts[:, None] + torch.arange(shape[0], device=DEVICE)
    is_query = newest < ends[:, None]
    visible = torch.arange(LENGTH, device=DEVICE) <= newest[:, None, :, None]
    expected = dense_float64(query, keys, values, visible).transpose(1, 2)
    evidence = {}
    for flavour in ("torch", "triton"):
        evidence[flavour] = masses.clone(), norms.clone()
        inputs = Verification(query, keys, values, scale, starts, ends, *evidence[flavour])
        output = load_kernels(flavour).verify(inputs).transpose(1, 2).flatten(2, 3)
        assert output.isfinite().all()
        tolerance = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(output[is_query].double(), expected[is_query], rtol=0, atol=tolerance)

    (twin_masses, twin_norms), (our_masses, our_norms) = evidence.values()
    assert (our_masses.int() - twin_masses.int()).abs().max() <= 1 and (our_masses != twin_masses).sum() < 20
    torch.testing.assert_close(our_norms, twin_norms)


@pytest.mark.parametrize("flavour", ["torch", "triton"])
def test_evidence_is_the_groups_attention_relative_to_the_landmarks_and_saturates(flavour):
    query, keys, values, scale, starts, ends, masses, _ = inputs_for(4, 2, 16, 16, torch.float32)
    keys[0, 0, 100], keys[0, 0, 101] = 100 * query[0, 0, 2], -100 * query[0, :2, 2].sum(0)
    load_kernels(flavour).verify(Verification(query, keys, values, scale, starts, ends, masses, None))
    assert masses[0, 0, 2, 100:102].tolist() == [255, 0]
    logits = (query[0, 2:, 2] @ keys[0, 1, : LENGTH - 1].T).double() * scale
    landmarks = torch.cat([logits[:, :4], logits[:, LENGTH - 28 :]], 1).logsumexp(1, keepdim=True)
    expected = ((logits - landmarks).logsumexp(0) - LEAST_LOG_MASS) * STEPS_PER_NAT
    assert (masses[0, 1, 2, : LENGTH - 1] + 0.5 - expected.clamp(0, 255)).abs().max() < 0.501


@pytest.mark.parametrize("selector", ["lookahead", "paper"])
def test_layers_that_select_together_get_what_each_would_alone(selector, monkeypatch):
    """Two shapes of layer, and a last pass with fewer layers than the others."""
    monkeypatch.setattr(exact_state, "_SELECTOR_PASSES", 2)
    config = Config(sink=2, recent=5, selected=9, selector=selector)
    keys = [random(2, 1, 70, size) for size in (16, 32, 16, 16)]
    queries = [random(2, 2, 3, each.shape[3]) for each in keys]
    starts, accepted = torch.tensor([[60, 41], [2, 0]], device=DEVICE)

    def draft(flavour, layers):
        state = exact_state.ExactState(config, [keys[each] for each in layers], [keys[each] for each in layers], True)
        state.open_verification(starts, torch.full_like(starts, 3))
        state.kernels = load_kernels("torch")
        for layer in layers:
            state.verify(queries[layer], keys[layer], keys[layer], None, None)
        state.kernels = load_kernels(flavour)
        state.select_all(starts + accepted + 1, accepted)
        state.open_step(starts + accepted + 2, is_draft=True)
        return [state.attend(0, queries[each][:, :, :1], keys[each], keys[each], *[None] * 5) for each in layers]

    alone = [draft("torch", [layer])[0] for layer in range(4)]
    for flavour in ("torch", "triton"):
        torch.testing.assert_close(draft(flavour, range(4)), alone, rtol=0, atol=1e-5)
