"""What the pass takes, and the near misses that it must leave alone."""

import copy

import pytest
import torch
from graphs import GROUP, operands, repeat, run_pass, sdpa, static_attention, write

import sfi_compile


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


def mask_per_head(q, k, v, keys, values, position, mask):
    return static_attention(q, k, v, keys, values, position, torch.where(mask, q[..., :1], -torch.inf))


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


def keys_scaled_after_the_cache(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, repeat(keys * 2), repeat(values), mask)


def rolling_window(q, k, v, keys, values, position, mask):
    keys.copy_(keys.roll(-1, 2))
    values.copy_(values.roll(-1, 2))
    return sdpa(q, repeat(keys), repeat(values), mask)


def trimmed_window(q, k, v, keys, values, position, mask):
    keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
    return sdpa(q, keys, values, enable_gqa=True), keys[:, :, 1:], values[:, :, 1:]


def sliced_cache(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, keys[:, :, :7], values[:, :, :7], enable_gqa=True)


def assembled_in_a_new_buffer(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    assembled = keys.new_empty(keys.shape)
    assembled[..., :4] = keys[..., 4:]
    assembled[..., 4:] = keys[..., :4]
    return sdpa(q, assembled, values, mask, enable_gqa=True)


def under_autocast(*inputs):
    with torch.autocast("cpu", torch.bfloat16):
        return static_attention(*inputs)


def spelled_out(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return (q @ repeat(keys).mT).masked_fill(~mask, -torch.inf).softmax(-1) @ repeat(values)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (cross_attention, "cross-attention"),
        (dropout, "dropout"),
        (causal_flag, "is_causal"),
        (no_mask, "no mask"),
        (mask_per_head, "differs between heads"),
        (tiled_heads, "not a cache that this step writes"),
        (repeat_before_the_write, "exactly once before attention"),
        (repeat_changed_in_place, "changed after it is repeated"),
        (keys_scaled_after_the_cache, "not a cache that this step writes"),
        (rolling_window, "sliding window"),
        (trimmed_window, "sliding window"),
        (sliced_cache, "a slice"),
        (assembled_in_a_new_buffer, "assembled in this step"),
        (under_autocast, "not all float16"),
        (spelled_out, "matmul and softmax"),
    ],
)
def test_near_misses_stay_untouched_with_a_reason(step, reason):
    with pytest.warns(sfi_compile.SFIWarning, match=reason):
        before, result, _ = run_pass(step, *operands())
    assert result.graph_module is before and result.rewritten == 0
    assert reason in result.skipped["attention"]


def test_a_one_token_step_whose_attention_looks_like_prefill_is_not_passed_over_in_silence():
    def step(ids, table, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        heads_as_queries = torch.nn.functional.embedding(ids, table).view(2, 2, GROUP, -1)
        return sdpa(heads_as_queries, keys, values, mask).flatten(1) @ table.T

    with pytest.warns(sfi_compile.SFIWarning, match="no call to SDPA with one query"):
        before, result, _ = run_pass(step, torch.tensor([[3], [4]]), torch.randn(20, 48), *operands()[1:])
    assert result.graph_module is before


def test_training_stays_untouched_and_gets_its_gradients():
    q, *others = operands()
    with torch.enable_grad(), pytest.warns(sfi_compile.SFIWarning, match="gradients are enabled"):
        before, result, output = run_pass(static_attention, q.requires_grad_(), *others)
        gradients = [torch.autograd.grad(each.sum(), q) for each in (output, static_attention(q, *others))]
    assert result.graph_module is before
    torch.testing.assert_close(*gradients)


def test_prefill_stays_untouched_and_needs_no_reason():
    before, result, _ = run_pass(static_attention, *operands(query_length=3))
    assert result.graph_module is before and (result.rewritten, result.skipped) == (0, {})


def test_a_graph_that_is_not_from_dynamo_is_refused():
    with pytest.raises(ValueError, match="needs a graph from Dynamo"):
        sfi_compile.passes.rewrite_attention(torch.fx.symbolic_trace(torch.nn.ReLU()))
