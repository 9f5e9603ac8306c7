"""Trees of drafts in the loop: in exact mode, and on top of the default."""

import pytest
import torch
from decoding import PAPER, PROMPT, SMALL, assert_close, left_padding, random_tokens, tiny_model
from drafting import set_costs
from generating import assert_as_transformers, forced_logits, generate

import sfi_compile
from sfi_compile.decode.engine import forward, loop
from sfi_compile.decode.engine.loop import Loop
from sfi_compile.decode.speculative import drafter
from sfi_compile.decode.speculative.costs import Verification
from sfi_compile.decode.speculative.paths import Paths
from sfi_compile.decode.speculative.phases import Phases

FEW = 8  # tokens in the vocabulary, so that a tree's later branches often stand
UNSPOILT = forward.Forward.__call__


@pytest.fixture
def trees(rounds, monkeypatch):
    """Rounds with no draft steps."""
    set_costs(monkeypatch, draft=99)
    return rounds


@pytest.fixture
def moved(monkeypatch):
    """An entry for each accepted path that was not its tree's first nodes."""
    seen, kept, keep = [], Loop.kept, Phases.keep

    def note(paths):
        if paths is not None and not (paths.is_cuda and torch.cuda.is_current_stream_capturing()):
            seen.extend(path for path in paths.tolist() if len(set(path)) <= max(path))

    monkeypatch.setattr(Loop, "kept", lambda own, outcome: (note(outcome.paths), kept(own, outcome))[1])
    monkeypatch.setattr(Phases, "keep", lambda own, *given: (note(given[1]), keep(own, *given))[1])
    return seen


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 4}], ids=str)
def test_greedy_logits_are_the_dense_models_along_any_branch(family, more, trees, moved):
    model, prompt = tiny_model(family, vocab_size=FEW), random_tokens(2, 30) % FEW
    first = assert_as_transformers(model, prompt, left_padding(prompt, 0, 9), 50, exact=True, **more)
    assert len(moved) >= 2 and max(plan.width for plan, _ in trees) >= 16
    # The cache holds the accepted tokens, and no others.
    mask = left_padding(first.sequences, 0, 9)
    assert min(assert_as_transformers(model, first.sequences, mask, 3, cache=first.cache).reused_tokens) == 70


def test_the_test_would_see_a_path_that_is_left_in_its_tree(trees, monkeypatch):
    monkeypatch.setattr(Paths, "keep", lambda *_: None)
    with pytest.raises(AssertionError):
        assert_as_transformers(tiny_model(vocab_size=FEW), random_tokens(2, 30) % FEW, None, 50, exact=True)


@pytest.mark.parametrize("more", [{}, {"suppress_tokens": [0]}], ids=["overlapped", "synchronous"])
def test_samples_that_share_pages_and_end_apart_are_the_dense_loops(more, trees, moved):
    model, prompt = tiny_model(vocab_size=FEW), random_tokens(1, 254) % (FEW - 1) + 1
    settings = {"do_sample": True, "seed": 3, "num_return_sequences": 4, "pad_token_id": 0, **more}
    # The first row's room ends with its page, so a tree that outgrew it would spoil another's.
    ours, dense = (generate(model, prompt, None, [2, 40, 17, 40], exact=each, **settings) for each in (True, False))
    assert torch.equal(ours.sequences, dense.sequences) and ours.cache.page_table.is_paged and moved
    assert_close(*(torch.stack(each.logits, 1)[1::2] for each in (ours, dense)))


@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.3}, {"suppress_tokens": [0]}], ids=str)
def test_draft_steps_guess_ahead_so_each_row_drafts_at_its_own_pace(more, rounds, monkeypatch):
    """Draft steps that read everything are never wrong, unless their own trees or cache are."""
    set_costs(monkeypatch, draft=99, wide_draft=0.03)
    model, prompt = tiny_model(vocab_size=FEW), random_tokens(3, 30) % FEW
    options = {"preset": "dense", "max_interval": 32}
    monkeypatch.setattr(loop, "drafting_config", lambda config, *_: config)
    monkeypatch.setattr(forward.Forward, "__call__", UNSPOILT)
    assert_as_transformers(model, prompt, None, 60, options, exact=True, **more)
    rows = [each for _, results in rounds for each in results if each.steps]
    assert sum(each.by_model for each in rows) > 1.3 * sum(each.steps for each in rows) > 0
    assert any(len({(each.by_model, each.steps) for each in results if each.steps}) > 1 for _, results in rounds)
    assert "suppress_tokens" in more or all(each.accepted >= each.by_model for each in rows)


@pytest.mark.parametrize("more", [{}, {"suppress_tokens": [0]}], ids=["overlapped", "synchronous"])
def test_drafts_on_the_default_are_verified_on_a_sample_and_err_as_little(more, trees, moved, monkeypatch):
    set_costs(monkeypatch, verification=99)
    model, prompt = tiny_model(vocab_size=FEW, initializer_range=0.1), random_tokens(2, 2 * PROMPT) % FEW
    errors, options = [], SMALL | {"selected": 24}
    for drafts in (False, True):
        with sfi_compile.report() as report:
            output = generate(model, prompt, None, 40, options, drafts=drafts, do_sample=True, seed=0, **more)
        dense = forced_logits(model, output.sequences, torch.ones_like(prompt))
        errors.append((torch.stack(output.logits, 1) - dense).norm() / dense.norm())
    assert 0 < errors[1] < errors[0] < 0.5 and moved
    assert report.method == "sampled" and report.slow_share == 0 and report.kv_read_share < 0.6
    assert report.steps < 30 and report.tokens_per_round > 1.3 and 0 < report.acceptance_rate < 1
    assert {plan.verification for plan, _ in trees} <= {Verification(width, True) for width in (2, 4, 8)}


def test_drafts_change_nothing_where_all_is_read_and_may_take_turns_with_plain_steps(trees, moved, monkeypatch):
    model, prompt = tiny_model(vocab_size=FEW), random_tokens(2, 120) % FEW
    assert_as_transformers(model, prompt, None, 40, SMALL, ours={"drafts": True})
    assert_as_transformers(model, prompt, None, 90, {"preset": "dense"}, ours={"drafts": True})
    assert moved and not any(plan.verification.is_sampled or plan.draft_steps for plan, _ in trees)

    # Rounds carry the row past what is read whole, and plain steps must then begin to sample.
    plan = drafter.Drafter.plan
    monkeypatch.setattr(
        drafter.Drafter, "plan", lambda own, *given: plan(own, *given) if max(own._transcript.left) > 20 else None
    )
    with sfi_compile.report() as report:
        generate(model, prompt[:1], None, 90, SMALL, drafts=True, do_sample=True, temperature=3.0, seed=0)
    assert 0 < report.slow_share < 1 and report.tokens_per_round > 1


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"drafts": 4}, "drafts must be True or False"),
        (PAPER, {"drafts": True}, "drafts=True does not go with the paper's method"),
        ({}, {"drafts": True, "cache_dtype": "k6v6"}, "Cannot use cache_dtype='k6v6': drafts=True"),
    ],
)
def test_bad_arguments(options, settings, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model(), random_tokens(1, 5), None, 3, options, **settings)


@pytest.mark.parametrize("mode", [{}, {"exact": True}, {"exact": True, "suppress_tokens": [0]}], ids=str)
def test_log_probabilities_are_those_of_the_models_own_logits(mode, trees):
    model, prompt = tiny_model(vocab_size=FEW), random_tokens(2, 30) % FEW
    settings = {"do_sample": True, "temperature": 0.5, "repetition_penalty": 1.2, "seed": 0, "pad_token_id": 0, **mode}
    keywords = {"options": {"compiler": "eager"}, "return_dict_in_generate": True, "output_logprobs": True}
    output = sfi_compile.generate(model, prompt, torch.ones_like(prompt), [30, 12], **keywords, **settings)
    expected = model(output.sequences[:, :-1]).logits[:, 29:].log_softmax(2).gather(2, output.sequences[:, 30:, None])
    expected[1, 12:] = 0
    assert_close(output.logprobs, expected[..., 0])
    assert output.logits is None and bool(trees) == bool(mode) and generate(model, prompt).logprobs is None


@pytest.mark.parametrize("stops", [False, True], ids=["to the limit", "by a criterion"])
def test_a_round_may_be_queued_before_the_last_ones_tokens_are_known(stops, trees, monkeypatch):
    """As on a GPU. The next call finds in the cache only what was given out."""
    begin, queued = Loop.__init__, []
    monkeypatch.setattr(Loop, "__init__", lambda own, *given: (begin(own, *given), setattr(own, "on_gpu", True))[0])
    monkeypatch.setattr(Loop, "plan", lambda own, count, plan=Loop.plan: (queued.append(count), plan(own, count))[1])
    model, prompt = tiny_model(vocab_size=FEW), random_tokens(3, 30) % (FEW - 1) + 1
    criteria = {"stopping_criteria": [lambda ids, scores: torch.full_like(ids[:, 0], ids.shape[1] > 55).bool()]}
    settings = {"pad_token_id": FEW + 1, **(criteria if stops else {})}
    first = assert_as_transformers(model, prompt, None, 40, ours={"drafts": True}, **settings)
    assert max(queued) >= 8 and trees and not any(plan.waits for plan, _ in trees)
    assert min(assert_as_transformers(model, first.sequences, None, 3, cache=first.cache).reused_tokens) >= 55
