"""Holds a run to the naive reading of its method.

The last bit of an activation can move a draw, so two runs that round differently give different samples. The naive
reading of the default therefore attends over the draws that the run itself made.
"""

from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from decoding import (
    PAPER,
    PROMPT,
    SMALL,
    assert_close,
    assert_differs,
    assert_sampled,
    decode,
    decode_dense,
    decode_with,
    naive_paper,
    new_cache,
)
from kernel_rig import DEVICE

import sfi_compile
from naive.sample import NaiveSample, record_draws

METHODS = pytest.mark.parametrize("options", [SMALL, PAPER], ids=["default", "paper"])


def slow(*values, **keywords):
    """A case whose path a quicker one takes too."""
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


@dataclass
class Run:
    options: dict
    draws: list | None  # None with the paper's method
    report: object

    def reading(self):
        """A new one, for one pass over the run's steps."""
        if self.draws is None:
            return naive_paper(**self.options)
        return NaiveSample(self.draws, *(self.options[name] for name in ("sink", "recent", "selected")))

    def assert_counted(self, naive):
        """After that pass."""
        if self.draws is None:
            assert self.report.slow_share == naive.slow_head_steps / naive.head_steps < 0.9
            assert self.report.kv_read_share == naive.read / naive.dense_read
        else:
            assert not naive.draws
            assert_sampled(self.report)

    def assert_follows(self, logits, model, tokens, prompt_length=PROMPT, mask=None):
        assert_close(logits, decode_with(naive := self.reading(), model, tokens, prompt_length, mask))
        assert_differs(logits, decode_dense(model, tokens, prompt_length, mask))
        self.assert_counted(naive)


@contextmanager
def watched(options=SMALL):
    """For one sequence of steps. Those of the default run without CUDA graphs."""
    with pytest.MonkeyPatch.context() as patch, sfi_compile.report() as report:
        yield Run(options, None if options.get("preset") == "paper" else record_draws(patch), report)


def _needs_a_second_run(options, replayed):
    return replayed and DEVICE.type == "cuda" and options.get("preset") != "paper"


def check_steps(model, step_model, cache, tokens, prompt_length=PROMPT, mask=None, options=SMALL, replayed=False):
    """The logits and the report. `cache` may be a kind. With `replayed`, CUDA graphs must give the same logits."""

    def steps():
        own = new_cache(model, cache, tokens.shape[1] + 5) if isinstance(cache, str) else cache
        return decode(model, step_model, own, tokens, prompt_length, mask)

    unwatched = steps() if _needs_a_second_run(options, replayed) else None
    with watched(options) as run:
        logits = steps()
    run.assert_follows(logits, model, tokens, prompt_length, mask)
    if unwatched is not None:
        assert_close(unwatched, logits)
    return logits, run.report


def check_generation(model, generate, mask=None, options=SMALL, replayed=False):
    """The same for `generate()`, which returns an output with logits. `mask` is the prompt's."""
    unwatched = generate() if _needs_a_second_run(options, replayed) else None
    with watched(options) as run:
        output = generate()
    fed, logits = output.sequences[:, :-1], torch.stack(output.logits[1:], 1)
    if mask is not None:
        mask = torch.cat([mask, mask.new_ones(logits.shape[:2])], 1)
    run.assert_follows(logits, model, fed, fed.shape[1] - logits.shape[1], mask)
    if unwatched is not None:
        assert_close(unwatched.logits, output.logits)
    return output, run.report
