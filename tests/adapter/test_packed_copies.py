"""`layout="packed"` reads copies of old positions. It must give what "indexed" gives when those are written again."""

import contextlib

import pytest
import torch
from decoding import PAPER, PROMPT, assert_close, assert_differs, naive_paper, random_tokens, sfi_options
from own_decoder import ROWS, STEPS, Decoder, buffers_by_index, run, run_naive, sdpa, written

import sfi_compile
from sfi_compile.adapter.cache_state import states_of

OPTIONS = PAPER | {"trigger": "interval", "compiler": "auto"}


def rewrites_a_sink(layer, q, k, v, step):
    layer.values[:, :, 1:2] = 5 * v
    return sdpa(q, *written(layer, k, v, step), step.valid)


def rewrites_a_sink_afterwards(layer, q, k, v, step):
    output = buffers_by_index(layer, q, k, v, step)
    layer.values[:, :, 1:2] = 5 * v
    return output


def edit_in_place(layer):
    layer.values[:, :, :PROMPT] *= -1


def replace(layer):
    layer.values = -layer.values


def logits_and_packing(attend, tokens, edit=None, **options):
    model = Decoder(attend)
    compiled = torch.compile(model, backend="sfi", options=sfi_options(**OPTIONS | options))

    def step(ids, position, *others):
        if edit and position == PROMPT + 4:
            edit(model.layers[0])
        return compiled(ids, position, *others)

    with sfi_compile.report() as report:
        logits = run(model, tokens, step)
    assert report.rewritten == 2 and report.slow_share < 0.6
    (state,) = states_of(model.layers[-1].keys).values()
    return logits, bool(state.buffers.state._packed)


def test_a_cache_that_only_grows_is_packed():
    tokens = random_tokens(ROWS, PROMPT + STEPS)
    logits, is_packed = logits_and_packing(buffers_by_index, tokens, layout="packed")
    assert is_packed
    assert_close(logits, run_naive(naive_paper(**OPTIONS), tokens))


@pytest.mark.parametrize(
    ("attend", "edit", "mode"),
    [
        (rewrites_a_sink, None, contextlib.nullcontext),
        (rewrites_a_sink_afterwards, None, contextlib.nullcontext),
        (buffers_by_index, edit_in_place, contextlib.nullcontext),
        (buffers_by_index, edit_in_place, torch.inference_mode),
        (buffers_by_index, replace, contextlib.nullcontext),
    ],
)
def test_an_old_position_that_is_written_again_is_never_served_stale(attend, edit, mode):
    tokens = random_tokens(ROWS, PROMPT + STEPS)
    untouched = run_naive(naive_paper(**OPTIONS), tokens)
    with mode():
        packed, indexed = (logits_and_packing(attend, tokens, edit, layout=each)[0] for each in ("packed", "indexed"))
    assert_close(packed, indexed)
    assert_differs(packed, untouched)
