"""Caches outside transformers: by index, slice or cat, head-major or token-major, as buffers or arguments."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from decoding import PAPER, SMALL
from naive.following import slow
from own_decoder import (
    HEADS,
    PROMPT,
    ROWS,
    SCALE,
    SIZE,
    buffers_by_index,
    check_follows_the_method,
    repeated,
    sdpa,
    written,
)
from torch._inductor.utils import run_and_get_code


def each_layer(arrange, length=None):
    return lambda model: [[arrange(each[:, :, :length]) for each in (it.keys, it.values)] for it in model.layers]


def token_major(cache):
    return cache.transpose(1, 2).contiguous()


def stacked(arrange):
    return lambda model: torch.stack([torch.stack(pair) for pair in each_layer(arrange)(model)])


def some_rows_by_index_copy(layer, q, k, v, step):
    """As litgpt does."""
    pairs = zip(step.cache[layer.layer_idx], (k, v), strict=True)
    keys, values = (cache[: len(q), ...].index_copy_(-2, step.position, new) for cache, new in pairs)
    keys, values = (repeated(each[..., : step.index + 1, :]) for each in (keys, values))
    return F.scaled_dot_product_attention(q, keys, values, step.valid[..., : step.index + 1])


def row_by_row(layer, q, k, v, step):
    for row in range(ROWS):
        layer.keys[row].index_copy_(1, step.position, k[row])
        layer.values[row].scatter_(1, step.position.expand_as(v[row]), v[row])
    return sdpa(q, layer.keys, layer.values, step.valid)


def token_major_by_slice(layer, q, k, v, step):
    keys, values = step.cache[layer.layer_idx]
    keys[:, step.index : step.index + 1], values[:, step.index : step.index + 1] = k.transpose(1, 2), v.transpose(1, 2)
    keys, values = (
        each[:, : step.index + 1, :, None].expand(-1, -1, -1, 3, -1).flatten(2, 3).transpose(1, 2)
        for each in (keys, values)
    )
    return (q @ keys.transpose(2, 3) * SCALE).softmax(-1) @ values


def one_tensor_for_all_layers(layer, q, k, v, step):
    """As nanochat does."""
    keys, values = step.cache[layer.layer_idx, 0], step.cache[layer.layer_idx, 1]
    keys[:, step.index : step.index + 1], values[:, step.index : step.index + 1] = k.transpose(1, 2), v.transpose(1, 2)
    return sdpa(q, *(each[:, : step.index + 1].transpose(1, 2) for each in (keys, values)))


def one_tensor_with_a_mask(layer, q, k, v, step):
    step.cache[layer.layer_idx].index_copy_(3, step.position, torch.stack([k, v]))
    return sdpa(q, *step.cache[layer.layer_idx].unbind(), step.valid)


def position_read_from_a_tensor(layer, q, k, v, step):
    """Which breaks the graph, as in nanochat."""
    index = step.position[0].item()
    keys, values = step.cache[layer.layer_idx, 0], step.cache[layer.layer_idx, 1]
    keys[:, index : index + 1], values[:, index : index + 1] = k.transpose(1, 2), v.transpose(1, 2)
    return sdpa(q, keys[:, : index + 1].transpose(1, 2), values[:, : index + 1].transpose(1, 2))


def views_of_one_tensor_across_a_break(layer, q, k, v, step):
    """The layers share a graph, whose K and V inputs lie at other offsets for each."""
    keys, values = (each[layer.layer_idx] for each in step.cache)
    torch._dynamo.graph_break()
    keys[:ROWS][:, :, step.position], values[:ROWS][:, :, step.position] = k, v
    return sdpa(q, keys, values, step.valid)


def by_cat(layer, q, k, v, step):
    pair = step.cache[layer.layer_idx]
    pair[:] = torch.cat((pair[0], k), dim=2), torch.cat((pair[1], v), dim=2)
    keys, values = map(repeated, pair)
    scores = q @ keys.mT * SCALE + step.valid[..., : keys.size(2)].float().log()
    return scores.softmax(-1) @ values


def token_major_by_cat(layer, q, k, v, step):
    pair = step.cache[layer.layer_idx]
    pair[:] = (torch.cat([past, new.transpose(1, 2)], 1) for past, new in zip(pair, (k, v), strict=True))
    return sdpa(q, *(each.permute(0, 2, 1, 3) for each in pair))


def heads_side_by_side_by_cat(layer, q, k, v, step):
    pair = step.cache[layer.layer_idx]
    pair[:] = (torch.cat([past, new.reshape(ROWS, 1, -1)], 1) for past, new in zip(pair, (k, v), strict=True))
    return sdpa(q, *(each.view(ROWS, -1, HEADS, SIZE).transpose(1, 2) for each in pair))


def keys_stored_transposed(layer, q, k, v, step):
    keys, values = step.cache[layer.layer_idx]
    keys[..., step.position], values[..., step.position] = k.mT, v.mT
    return (q @ repeated(keys) * SCALE).masked_fill(~step.valid, -torch.inf).softmax(-1) @ repeated(values).mT


def broken_after_the_write(layer, q, k, v, step):
    keys, values = written(layer, k, v, step)
    torch._dynamo.graph_break()
    return sdpa(q, keys, values, step.valid)


CASES = {
    buffers_by_index: {},
    some_rows_by_index_copy: {"make_cache": each_layer(lambda each: torch.cat([each, each])), "uses_index": True},
    row_by_row: {},
    token_major_by_slice: {"make_cache": each_layer(token_major), "uses_index": True},
    one_tensor_for_all_layers: {"make_cache": stacked(token_major), "uses_index": True},
    one_tensor_with_a_mask: {"make_cache": stacked(torch.clone)},
    position_read_from_a_tensor: {"make_cache": stacked(token_major)},
    views_of_one_tensor_across_a_break: {
        "make_cache": lambda model: [each.clone() for each in stacked(torch.clone)(model).unbind(1)]
    },
    by_cat: {"make_cache": each_layer(torch.clone, PROMPT)},
    token_major_by_cat: {"make_cache": each_layer(token_major, PROMPT)},
    heads_side_by_side_by_cat: {"make_cache": each_layer(lambda each: token_major(each).flatten(2), PROMPT)},
    keys_stored_transposed: {"make_cache": each_layer(lambda each: each.mT.contiguous())},
    broken_after_the_write: {},
}


@pytest.mark.parametrize("attend", CASES)
def test_a_cache_follows_the_method(attend):
    check_follows_the_method(attend, **CASES[attend])


@pytest.mark.parametrize("attend", [each if each is token_major_by_slice else slow(each) for each in CASES])
def test_the_papers_method_packs_copies_from_it(attend):
    check_follows_the_method(attend, **CASES[attend], options=PAPER)


@pytest.mark.parametrize(
    "attend",
    [
        each
        if each in (one_tensor_with_a_mask, position_read_from_a_tensor)
        else pytest.param(each, marks=pytest.mark.gpu)
        for each in CASES
    ],
)
@pytest.mark.slow
@pytest.mark.parametrize("method", [SMALL, pytest.param(PAPER, marks=pytest.mark.gpu)], ids=["default", "paper"])
def test_a_cache_under_inductor_is_never_copied(attend, method):
    options = method | {"compiler": "inductor"}
    _, programs = run_and_get_code(check_follows_the_method, attend, **CASES[attend], options=options)
    shapes = re.findall(r"empty_strided_\w+\((\(.*?\)), \(", "".join(programs))
    sizes = [eval(re.sub(r"\b[su]\d+", str(PROMPT), shape)) for shape in shapes]
    assert max(map(math.prod, sizes)) < HEADS * PROMPT * SIZE, "no step may copy a cache"


def test_a_position_that_is_read_from_a_tensor_inside_the_graph():
    def compile_whole(model, **keywords):
        return torch.compile(model, **keywords, fullgraph=True)

    def attend(layer, q, k, v, step):
        length = step.position.item() + 1
        torch._check(length >= 2)
        torch._check(length <= layer.keys.shape[2])
        return sdpa(q, *(each[:, :, :length] for each in written(layer, k, v, step)))

    check_follows_the_method(attend, compile=compile_whole)
