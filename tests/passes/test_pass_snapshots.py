"""Graphs before and after the pass. EXPECTTEST_ACCEPT=1 rewrites the expectations."""

import pytest
import torch
from graphs import SIZE, operands, outline, repeat, run_pass, sdpa, write

assert_expected_inline = pytest.importorskip("expecttest").assert_expected_inline


def test_a_static_cache_with_repeated_heads_and_token_ids():
    def step(ids, table, k, v, keys, values, position, mask):
        q = torch.nn.functional.embedding(ids, table).view(2, 6, 1, SIZE)
        write(keys, values, position, k, v)
        return sdpa(q, repeat(keys), repeat(values), mask, scale=0.5)

    before, result, _ = run_pass(step, torch.tensor([[3], [4]]), torch.randn(20, 6 * SIZE), *operands()[1:])
    assert_expected_inline(
        outline(before),
        """\
t0 = embedding(ids, table)
t1 = view(t0, 2, 6, 1, 8)
index_copy_(keys, 2, position, k)
index_copy_(values, 2, position, v)
t2 = getitem(keys, [:, :, None])
t3 = expand(t2, 2, 2, 3, 10, 8)
t4 = reshape(t3, 2, 6, 10, 8)
t5 = getitem(values, [:, :, None])
t6 = expand(t5, 2, 2, 3, 10, 8)
t7 = reshape(t6, 2, 6, 10, 8)
t8 = scaled_dot_product_attention(t1, t4, t7, mask, scale=0.5)
return [t8]""",
    )
    assert_expected_inline(
        outline(result.graph_module),
        """\
t0 = embedding(ids, table)
t1 = view(t0, 2, 6, 1, 8)
index_copy_(keys, 2, position, k)
index_copy_(values, 2, position, v)
sfi.trigger(t1, mask, ids, keys, 8, sfi_state)
t2 = sfi.attend(0, t1, keys, values, 0.5, None, None, None, None, sfi_state)
sfi.join([keys], [values], sfi_state)
return [t2]""",
    )


def test_two_layers_of_a_growing_cache():
    def step(q, k, v, keys0, values0, keys1, values1):
        grown = []
        for keys, values in ((keys0, values0), (keys1, values1)):
            grown += [torch.cat([keys, k], -2), torch.cat([values, v], -2)]
            q = sdpa(q, *grown[-2:], enable_gqa=True)
        return q, grown

    before, result, _ = run_pass(step, *operands()[:5], *operands()[3:5])
    assert_expected_inline(
        outline(before),
        """\
t0 = cat([keys0, k], -2)
t1 = cat([values0, v], -2)
t2 = scaled_dot_product_attention(q, t0, t1, enable_gqa=True)
t3 = cat([keys1, k], -2)
t4 = cat([values1, v], -2)
t5 = scaled_dot_product_attention(t2, t3, t4, enable_gqa=True)
return [t5, t0, t1, t3, t4]""",
    )
    assert_expected_inline(
        outline(result.graph_module),
        """\
sfi.trigger(q, None, None, None, 8, sfi_state)
t0 = sfi.attend(0, q, k, v, None, None, None, None, None, sfi_state)
t1 = sfi.attend(1, t0, k, v, None, None, None, None, None, sfi_state)
sfi.join([], [], sfi_state)
return [t1, None, None, None, None]""",
    )


def test_cross_attention_beside_self_attention_stays():
    def step(q, k, v, keys, values, position, bias, encoded):
        write(keys, values, position, k, v)
        return sdpa(sdpa(q, keys, values, bias, enable_gqa=True), encoded, encoded, enable_gqa=True)

    *inputs, mask = operands()
    _, result, _ = run_pass(step, *inputs, torch.where(mask, 0.0, -torch.inf), operands()[3])
    assert_expected_inline(
        outline(result.graph_module),
        """\
index_copy_(keys, 2, position, k)
index_copy_(values, 2, position, v)
sfi.trigger(q, bias, None, keys, 8, sfi_state)
t0 = sfi.attend(0, q, keys, values, None, bias, None, None, None, sfi_state)
t1 = scaled_dot_product_attention(t0, encoded, encoded, enable_gqa=True)
sfi.join([keys], [values], sfi_state)
return [t1]""",
    )
    assert_expected_inline(
        str(result.skipped),
        """{'attention[1]': 'K or V is not a cache that this step writes, as in cross-attention'}""",
    )
