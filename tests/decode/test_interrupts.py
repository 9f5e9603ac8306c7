"""Ctrl-C at each line that changes a cache leaves one that gives the right answer."""

import contextlib
import copy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from decoding import assert_close, random_tokens, tiny_model
from generating import generate
from shrinking import tiny

import sfi_compile

NAMES = "kv_cache/cache", "kv_cache/sketches", "prefill/prefix_sharing", "prefill/feed", "call"
FILES = {str(Path(sfi_compile.__file__).parent / "decode" / f"{name}.py") for name in NAMES}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:input_ids does not start")]


def traced(work, on_line, files):
    def in_frame(frame, event, argument):
        if event == "line":
            on_line((frame.f_code.co_name, frame.f_lineno))
        return in_frame

    sys.settrace(lambda frame, *_: in_frame if frame.f_code.co_filename in files else None)
    try:
        work()
    finally:
        sys.settrace(None)


def interrupted_everywhere(cache, call, inside=lambda function: True, files=FILES):
    """A copy after an interrupt at the first, the second and the last time that each line runs."""
    lines, own = [], copy.copy(cache)
    traced(lambda: call(own), lines.append, files)
    counts = Counter(line for line in lines if inside(line[0]) and not line[0].startswith("<"))
    for line, turn in sorted({(line, min(turn, count)) for line, count in counts.items() for turn in (1, 2, count)}):
        own, seen = copy.copy(cache), Counter()

        def interrupt(at, line=line, turn=turn, seen=seen):
            seen[at] += 1
            if at == line and seen[at] == turn:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps it
            traced(lambda own=own: call(own), interrupt, files)
        yield own
        del kept


@pytest.mark.parametrize(
    ("name", "order"), [("llama", [1, 0, 0]), ("gemma3_text", [0, 1]), ("lfm2", [1, 0])], ids=lambda each: str(each)
)
def test_the_next_call_is_right(name, order):
    """Rows move to pages, go back to a checkpoint in place, or swap."""
    model, prompt = tiny(name), random_tokens(2, 200).clamp(min=3)
    cache, edited = generate(model, prompt, new=0).cache, torch.cat([prompt[:, :190], prompt[:, :70]], 1)
    asked = torch.cat([prompt, prompt[:, :1]], 1)
    expected, reused = model(asked).logits[:, -1], []
    for own in interrupted_everywhere(cache, lambda own: generate(model, edited[order], new=1, cache=own)):
        output = generate(model, asked, new=1, cache=own)
        assert_close(output.logits[0], expected)
        reused += output.reused_tokens
    assert len(reused) > 400 and min(reused) >= 184, "and what the interrupted call would have kept is still there"


def test_so_it_is_if_the_interrupt_comes_while_a_failed_move_is_undone(monkeypatch):
    model, prompt = tiny_model(), random_tokens(2, 200)
    cache, expected = generate(model, prompt, new=0).cache, model(prompt).logits[:, -1]
    allocate, count = type(cache)._allocate, 0

    def run_out_of_memory(own):
        allocations = iter(range(99))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(type(cache), "_allocate", lambda *args: (1 / (next(allocations) - 3), allocate(*args))[1])
            generate(model, prompt[[1, 0, 0]], new=1, cache=own)

    for own in interrupted_everywhere(cache, run_out_of_memory, lambda name: name in ("use", "_recover", "_move_pool")):
        output, count = generate(model, prompt, new=1, cache=copy.copy(own)), count + 1
        assert_close(output.logits[0], expected)
        assert output.reused_tokens == (199, 199)
    assert count > 20


def test_no_later_attention_is_taken_out_of_the_model():
    """The loop intercepts attention by a mode, which torch takes off and puts back at every function."""
    model, prompt = tiny_model(), random_tokens(1, 20)
    cache, expected = generate(model, prompt[:, :9], new=0).cache, model(prompt).logits
    files = {torch.overrides.__file__, contextlib.__file__, sfi_compile.torch_private.modes.__file__}

    def is_in_a_pass(function):
        return function == "run_under" or "mode" in function or function in ("__enter__", "__exit__")

    for own in interrupted_everywhere(
        cache, lambda own: generate(model, prompt, new=0, cache=own), is_in_a_pass, files
    ):
        assert torch.equal(model(prompt).logits, expected) and not torch._C._len_torch_function_stack()
        assert_close(generate(model, prompt, new=1, cache=own).logits[0], expected[:, -1])
