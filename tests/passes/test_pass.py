"""What the pass takes, and the near misses that it must leave alone."""

import copy

import pytest
import torch
from graphs import GROUP, operands, repeat, run_pass, sdpa, spelled_out, static_attention, write
from torch.nn.attention.flex_attention import flex_attention

import sfi_compile
from sfi_compile.passes.graph.memory import write_count


def by_index(q, k, v, keys, values, position, mask):
    keys[:, :, position], values[:, :, position] = k, v
    return sdpa(q, keys, values, attn_mask=mask, enable_gqa=True)


def by_repeat_interleave(q, k, v, keys, values, position, mask):
    keys, values = keys.index_copy_(2, position, k), values.index_copy_(2, position, v)
    return sdpa(
        query=q, key=keys.repeat_interleave(GROUP, dim=1), value=values.repeat_interleave(GROUP, 1), attn_mask=mask
    )


def by_unsqueeze_with_a_flat_mask(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    keys, values = (
        cache.unsqueeze(2).expand(-1, -1, GROUP, -1, -1).flatten(1, 2).contiguous() for cache in (keys, values)
    )
    return sdpa(q, keys, values, mask[0, 0], scale=0.1)


def with_the_repeat_used_again(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    repeated = repeat(keys)
    return sdpa(q, repeated, repeat(values), mask) + repeated.sum()


def with_a_mask_changed_between_layers(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    mask = mask.clone()
    q = sdpa(q, keys, values, mask, enable_gqa=True)
    mask[..., :3] = False
    return sdpa(q, keys, values, mask, enable_gqa=True)


@pytest.mark.parametrize(
    "step",
    [
        static_attention,
        by_index,
        by_repeat_interleave,
        by_unsqueeze_with_a_flat_mask,
        with_the_repeat_used_again,
        with_a_mask_changed_between_layers,
    ],
)
def test_spellings_are_rewritten_and_keep_their_cache_write(step):
    inputs = operands()
    originals = copy.deepcopy(inputs)
    _, result, output = run_pass(step, *inputs)
    assert result.rewritten >= 1 and not result.skipped
    assert "scaled_dot_product_attention" not in result.graph_module.code
    torch.testing.assert_close(output, step(*originals))
    torch.testing.assert_close(inputs, originals)


def cross_attention(q, k, v, keys, values, position, mask):
    return sdpa(q, repeat(keys), repeat(values), mask)


def dropout(*inputs):
    return static_attention(*inputs, dropout_p=0.5)


def causal_flag(q, k, v, keys, values, position, mask):
    return static_attention(q, k, v, keys, values, position, None, is_causal=True)


def no_mask(q, k, v, keys, values, position, mask):
    return static_attention(q, k, v, keys, values, position, None)


def tiled_heads(q, k, v, keys, values, position, mask):
    """The same shapes as a repeat for grouped queries, in another order."""
    write(keys, values, position, k, v)
    keys, values = (cache[:, None].expand(-1, GROUP, -1, -1, -1).flatten(1, 2) for cache in (keys, values))
    return sdpa(q, keys, values, mask)


def repeat_before_the_write(q, k, v, keys, values, position, mask):
    repeated = repeat(keys), repeat(values)
    write(keys, values, position, k, v)
    return sdpa(q, *repeated, mask)


def repeat_changed_in_place(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    repeated = repeat(keys)
    repeated[:, 1] = 0
    return sdpa(q, repeated, repeat(values), mask)


def rolling_window(q, k, v, keys, values, position, mask):
    keys.copy_(keys.roll(-1, 2))
    values.copy_(values.roll(-1, 2))
    return sdpa(q, repeat(keys), repeat(values), mask)


def trimmed_window(q, k, v, keys, values, position, mask):
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
    return sdpa(q, keys, values, enable_gqa=True), keys[:, :, 1:], values[:, :, 1:]


def assembled_in_a_new_buffer(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    assembled = keys.new_empty(keys.shape)
    assembled[..., :4] = keys[..., 4:]
    assembled[..., 4:] = keys[..., :4]
    return sdpa(q, assembled, values, mask, enable_gqa=True)


def sliced_window(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, keys[:, :, 3:7], values[:, :, 3:7], enable_gqa=True)


def paged(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    table = torch.arange(len(q)).flip(0)
    return sdpa(q, keys[table], values[table], mask, enable_gqa=True)


def quantised(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, keys.to(torch.float8_e4m3fn).float(), values, mask, enable_gqa=True)


def values_scaled(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, keys, values * 2, mask, enable_gqa=True)


def weights_returned(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    weights = (q @ repeat(keys).mT + mask.float().log()).softmax(-1)
    return weights @ repeat(values), weights.sum(1)


def mask_changed_before_the_values(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    bias = mask.float().log()
    weights = (q @ repeat(keys).mT + bias).softmax(-1)
    bias.zero_()
    return weights @ repeat(values)


def keys_written_after_the_product(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    weights = (q @ repeat(keys).mT).masked_fill(~mask, -torch.inf).softmax(-1)
    keys.index_copy_(2, position, v)
    return weights @ repeat(values)


def one_score_changed(scores, mask):
    scores[..., 0] = 5
    return scores.masked_fill(~mask, -torch.inf)


def flex_with(score_mod=None):
    def step(q, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        return flex_attention(q, keys, values, score_mod, enable_gqa=True)

    return step


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (cross_attention, "cross-attention"),
        (dropout, "dropout"),
        (causal_flag, "is_causal"),
        (no_mask, "no mask"),
        (tiled_heads, "rearranged"),
        (repeat_before_the_write, "not written before attention"),
        (repeat_changed_in_place, "changed after it is repeated"),
        (rolling_window, "sliding window"),
        (trimmed_window, "sliding window"),
        (assembled_in_a_new_buffer, "assembled in this step"),
        (sliced_window, "sliding window"),
        (paged, "paged"),
        (quantised, "quantised"),
        (values_scaled, "V is scaled"),
        (spelled_out(lambda scores, mask: scores.masked_fill(~mask, 0)), "large negative number"),
        (spelled_out(lambda scores, mask: scores.masked_fill(~mask, -1e9).tanh()), "cap comes after a mask"),
        (spelled_out(lambda scores, mask: scores.masked_fill(~mask, -1e9) * -1), "go through mul"),
        (spelled_out(lambda scores, mask: scores * mask), "go through mul"),
        (spelled_out(lambda scores, mask: scores + mask), "go through add"),
        (spelled_out(lambda scores, mask: scores.clamp(-3, 3)), "go through clamp"),
        (spelled_out(lambda scores, mask: scores.relu()), "go through relu"),
        (spelled_out(one_score_changed), "go through setitem"),
        (spelled_out(after=lambda weights: weights * weights[..., :1]), "changed after the softmax"),
        (spelled_out(after=lambda weights: torch.nn.functional.dropout(weights, 0.5)), "dropout"),
        (spelled_out(dim=1), "not over the last axis"),
        (weights_returned, "weights are needed"),
        (mask_changed_before_the_values, "in the middle of attention"),
        (keys_written_after_the_product, "not written before attention"),
        (flex_with(lambda score, b, h, q, kv: score * score), "score function"),
        (flex_with(lambda score, b, h, q, kv: score + score.sin()), "score function"),
    ],
)
def test_near_misses_stay_untouched_with_a_reason(step, reason):
    with pytest.warns(sfi_compile.SFIWarning, match=reason):
        before, result, _ = run_pass(step, *operands())
    assert result.graph_module is before and result.rewritten == 0
    assert reason in result.skipped["attention"]


def test_a_one_token_step_whose_attention_is_not_recognised_is_not_passed_over_in_silence():
    def step(ids, table, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        heads_as_queries = torch.nn.functional.embedding(ids, table).view(2, 2, GROUP, -1)
        weights = (heads_as_queries @ keys.mT).exp() * mask
        return (weights / weights.sum(-1, keepdim=True) @ values).flatten(1) @ table.T

    with pytest.warns(sfi_compile.SFIWarning, match="no attention with one query"):
        before, result, _ = run_pass(step, torch.tensor([[3], [4]]), torch.randn(20, 48), *operands()[1:])
    assert result.graph_module is before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_keeps_its_dtype_and_loses_no_more_than_it_would(dtype):
    q, *caching, position, mask = operands()
    inputs = (q, *(each.to(dtype) for each in caching), position, mask)
    exact = static_attention(q, *(each.to(dtype).float() for each in caching), position, mask)
    with torch.autocast("cpu", torch.bfloat16):
        (_, result, output), eager = run_pass(static_attention, *inputs), static_attention(*inputs)
    assert result.rewritten == 1 and output.dtype == torch.bfloat16
    assert (output - exact).norm() <= 1.2 * (eager - exact).norm()


def test_training_stays_untouched_and_gets_its_gradients():
    q, *others = operands()
    with torch.enable_grad(), pytest.warns(sfi_compile.SFIWarning, match="gradients are enabled"):
        before, result, output = run_pass(static_attention, q.requires_grad_(), *others)
        gradients = [torch.autograd.grad(each.sum(), q) for each in (output, static_attention(q, *others))]
    assert result.graph_module is before
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("tokens", [2, 3, 32])  # as many as K and V, as a group, and as one position has elements
def test_prefill_stays_untouched_and_needs_no_reason(tokens):
    *inputs, position, mask = operands(query_length=tokens)
    before, result, _ = run_pass(static_attention, *inputs, position % 10, mask)
    assert result.graph_module is before and (result.rewritten, result.skipped) == (0, {})


@pytest.mark.parametrize("is_view", [False, True])
def test_inputs_that_start_inside_their_storage_do_not_count_as_written(is_view):
    def moved(tensor):
        view = torch.cat([tensor, tensor])[len(tensor) :]
        return view if is_view else view.new_empty(0).set_(view.untyped_storage(), view.storage_offset(), view.shape)

    inputs = operands()
    before, result, output = run_pass(static_attention, *map(moved, inputs))
    assert sorted(map(write_count, before.graph.find_nodes(op="placeholder"))) == [0] * 5 + [1] * 2
    assert result.rewritten == 1
    torch.testing.assert_close(output, static_attention(*inputs))


def test_a_graph_that_is_not_from_dynamo_is_refused():
    with pytest.raises(ValueError, match="needs a graph from Dynamo"):
        sfi_compile.passes.rewrite_attention(torch.fx.symbolic_trace(torch.nn.ReLU()))
