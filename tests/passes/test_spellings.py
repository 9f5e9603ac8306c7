"""Attention as people write it. Each spelling must follow the method step by step, under a small budget."""

import math

import pytest
import torch
import torch.nn.functional as F
from decoding import PAPER, SMALL
from kernel_rig import DEVICE
from naive.following import slow
from own_decoder import CAPACITY, GROUP, HEADS, ROWS, SCALE, SIZE, check_follows_the_method, repeated, written
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LOWEST = torch.finfo(torch.float32).min
QUERY_HEADS = HEADS * GROUP
SLOPES = torch.linspace(0.002, 0.03, QUERY_HEADS, device=DEVICE)
ALIBI = SLOPES[:, None, None] * torch.arange(CAPACITY, device=DEVICE)
SEEN = ALIBI.floor() != 2  # a stretch of its own is hidden from most heads


def additive(valid, masked=LOWEST):
    return torch.where(valid, 0.0, masked)


def added_mask(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    scores = torch.matmul(q, keys.transpose(2, 3)) * SCALE + additive(step.valid)[..., : keys.shape[2]]
    return F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), 0.1, training=False) @ values


def changed_in_place(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    scores = q @ keys.mT
    scores /= math.sqrt(SIZE)
    scores.masked_fill_(step.valid == 0, float("-inf"))
    return scores.float().softmax(3).type_as(q) @ values


def scaled_operands_and_where(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    scores = (q * SCALE**0.5) @ (keys.permute(0, 1, 3, 2) * SCALE**0.5)
    return torch.softmax(torch.where(step.valid, scores, torch.full((), -1e4, device=DEVICE)), -1) @ values


def mask_first_and_scale_last(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    scores = (additive(step.valid, -1e9) + q @ keys.mT) * SCALE
    return scores.clamp(min=LOWEST).softmax(-1) @ values


def scale_in_a_tensor(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    scores = q @ keys.mT / torch.full_like(layer.sinks, SIZE).sqrt()[:, None, None]
    return (scores - (~step.valid).float() * 1e30).softmax(-1) @ values


def groups_on_their_own_axis(layer, q, k, v, step):
    keys, values = (cache.unsqueeze(2) for cache in written(layer, k, v, step))
    scores = q.unflatten(1, (HEADS, GROUP)) @ keys.mT * SCALE
    return scores.masked_fill(~step.valid, -torch.inf).softmax(-1) @ values


def groups_as_query_tokens(layer, q, k, v, step):
    return F.scaled_dot_product_attention(q.reshape(ROWS, HEADS, GROUP, SIZE), *written(layer, k, v, step), step.valid)


def einsum(layer, q, k, v, step):
    keys, values = (cache.transpose(1, 2) for cache in written(layer, k, v, step))
    q = q.reshape(ROWS, HEADS, GROUP, SIZE).transpose(1, 2)
    scores = torch.einsum("bghd,bthd->bhgt", q, keys) * SCALE + additive(step.valid)
    return torch.einsum("bthd, bhgt -> bdhg", values, scores.softmax(-1)).permute(0, 2, 3, 1)


def batched_with_alibi(layer, q, k, v, step):
    keys, values = (repeated(cache).flatten(0, 1) for cache in written(layer, k, v, step))
    scores = torch.baddbmm(ALIBI.repeat(ROWS, 1, 1), q.flatten(0, 1), keys.mT, alpha=SCALE)
    scores = scores.view(ROWS, QUERY_HEADS, 1, -1) + additive(step.valid)
    return torch.bmm(scores.softmax(-1).flatten(0, 1), values)


def sdpa_with_alibi(layer, q, k, v, step):
    return F.scaled_dot_product_attention(q, *written(layer, k, v, step), ALIBI + additive(step.valid), enable_gqa=True)


def sdpa_with_a_bool_mask_per_head(layer, q, k, v, step):
    return F.scaled_dot_product_attention(q, *written(layer, k, v, step), step.valid & SEEN, enable_gqa=True)


def soft_cap(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    return (4 * torch.tanh(q @ keys.mT * SCALE / 4) + additive(step.valid)).softmax(-1) @ values


def sink_logits(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    sinks = layer.sinks.view(1, -1, 1, 1).expand(ROWS, -1, -1, -1)
    scores = torch.cat([q @ keys.mT * SCALE + additive(step.valid), sinks], dim=-1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ values


def sink_logits_first(layer, q, k, v, step):
    keys, values = map(repeated, written(layer, k, v, step))
    sinks = layer.sinks.view(1, -1, 1, 1).expand(ROWS, -1, -1, -1)
    return torch.cat([sinks, q @ keys.mT * SCALE + additive(step.valid)], 3).softmax(-1)[:, :, :, 1:] @ values


def broadcast_head(layer, q, k, v, step):
    return F.scaled_dot_product_attention(q, *written(layer, k, v, step), step.valid)


CAUSAL_BLOCKS = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, CAPACITY, CAPACITY, DEVICE, BLOCK_SIZE=16)


def flex(layer, q, k, v, step, score_mod=None):
    blocks = CAUSAL_BLOCKS[:, :, step.position // 16]
    blocks.mask_mod = lambda b, h, q, kv: q + step.position[0] >= kv
    blocks.seq_lengths = (1, CAPACITY)
    return flex_attention(q, *written(layer, k, v, step), score_mod, blocks, enable_gqa=True)


def flex_with_cap_and_alibi(*inputs):
    return flex(*inputs, lambda score, b, h, q, kv: 4 * torch.tanh(score / 4) + SLOPES[h] * kv)


def alibi(layer, step):
    return {"bias": ALIBI.expand(ROWS, -1, -1, -1)}


def sinks(layer, step):
    return {"s_aux": layer.sinks}


CASES = {
    **{
        each: {}
        for each in (
            *(added_mask, changed_in_place, scaled_operands_and_where, mask_first_and_scale_last, scale_in_a_tensor),
            *(groups_on_their_own_axis, groups_as_query_tokens, einsum, flex),
        )
    },
    batched_with_alibi: {"terms": alibi},
    sdpa_with_alibi: {"terms": alibi, "sizes": {"value_size": 8}},
    sdpa_with_a_bool_mask_per_head: {"terms": lambda *_: {"bias": additive(SEEN, -torch.inf).expand(ROWS, -1, -1, -1)}},
    soft_cap: {"terms": lambda *_: {"softcap": 4}},
    sink_logits: {"terms": sinks},
    sink_logits_first: {"terms": sinks},
    broadcast_head: {"sizes": {"heads": 1}},
    flex_with_cap_and_alibi: {"terms": lambda *inputs: {"softcap": 4, **alibi(*inputs)}},
}


@pytest.mark.parametrize("attend", CASES)
def test_a_spelling_follows_the_method(attend):
    check_follows_the_method(attend, **CASES[attend])


@pytest.mark.parametrize(
    "attend", [sdpa_with_alibi, *map(slow, (sdpa_with_a_bool_mask_per_head, soft_cap, sink_logits, broadcast_head))]
)
def test_the_papers_selector_and_packed_copies_get_the_same_terms(attend):
    check_follows_the_method(attend, **CASES[attend], options=PAPER)


@pytest.mark.parametrize("attend", [changed_in_place, einsum, batched_with_alibi, sink_logits, flex_with_cap_and_alibi])
@pytest.mark.slow
def test_a_spelling_with_symbolic_sizes(attend):
    check_follows_the_method(attend, **CASES[attend], compile=lambda *a, **k: torch.compile(*a, **k, dynamic=True))


@pytest.mark.parametrize(
    "attend",
    [
        each if each is flex_with_cap_and_alibi else pytest.param(each, marks=pytest.mark.gpu)  # slow on a CPU
        for each in CASES
    ],
)
@pytest.mark.slow
def test_a_spelling_under_inductor(attend):
    check_follows_the_method(attend, **CASES[attend], options=SMALL | {"compiler": "inductor"})
