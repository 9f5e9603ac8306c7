"""transformers' processors and criteria, values for each row, cancelling and progress."""

import io
import json
import threading

import pytest
import torch
import transformers
from decoding import (
    PROMPT,
    SMALL,
    SMOL,
    assert_close,
    assert_sampled,
    character_tokenizer,
    left_padding,
    random_tokens,
    tiny_model,
)
from drafting import ROOMY, drafts_of
from generating import FULL, Recorder, assert_as_transformers, generate
from kernel_rig import DEVICE
from naive.following import slow
from shrinking import tiny

import sfi_compile
from sfi_compile.decode import monitor

MODES = pytest.mark.parametrize("exact", [False, True], ids=["plain", "exact"])


class Witness:
    """Keeps state, as a grammar does, so it must see what transformers would show it and nothing else."""

    def __init__(self):
        self.seen = []

    def __call__(self, ids, scores):
        self.seen.append(ids.tolist())
        return scores + 0.3 * torch.sin(torch.arange(scores.shape[1], device=DEVICE) * len(self.seen))


class EndsAt(transformers.StoppingCriteria):
    def __init__(self, *lengths):
        self.lengths = torch.tensor(lengths, device=DEVICE)

    def __call__(self, ids, scores, **others):
        return ids.shape[1] >= self.lengths.to(ids) + 0 * ids[:, 0]


@MODES
def test_each_setting_gives_transformers_tokens_and_scores(exact, rounds):
    model, prompt, tokenizer = tiny_model(), random_tokens(2, 50), character_tokenizer()
    mask, options = left_padding(prompt, 0, 9), ROOMY if exact else None
    usual = {"eos_token_id": [999], "pad_token_id": 95}
    free = generate(model, prompt, mask, 30).sequences
    first, second = free[:, 50:].tolist()
    for settings in [
        {"stop_strings": [tokenizer.decode(first[5:7]), tokenizer.decode(second[17:20])], "tokenizer": tokenizer},
        {"stopping_criteria": transformers.StoppingCriteriaList([EndsAt(53, 67)])},
        {"stopping_criteria": [EndsAt(60, 54)], "suppress_tokens": first[:2], "begin_suppress_tokens": second[:1]},
        {"prefix_allowed_tokens_fn": lambda row, ids: list(range((len(ids) + row) % 7, 96, 1 + row))},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.2},
        {"sequence_bias": [[first[3:5], -20.0]], "bad_words_ids": [second[6:8]]},
        {"forced_eos_token_id": 4, "eos_token_id": [first[2]], "min_new_tokens": 5},
        {"max_time": 0.0},
    ]:
        ours = assert_as_transformers(model, prompt, mask, 30, options, exact=exact, **usual | settings)
        assert not torch.equal(ours.sequences, free), settings
    assert bool(drafts_of(rounds)) == exact

    rounds.clear()
    witnesses, scored = (
        [Witness(), Witness()],
        {"output_scores": True, "renormalize_logits": True, "eos_token_id": second[0] + 1},
    )
    ours = generate(model, prompt, mask, 30, options, exact=exact, logits_processor=witnesses[:1], **scored)
    theirs = model.generate(
        prompt, attention_mask=mask, max_new_tokens=30, logits_processor=witnesses[1:], **FULL, **scored
    )
    assert witnesses[0].seen == witnesses[1].seen and torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.scores[:3], theirs.scores[:3])
    assert not exact or any(0 < accepted < drafted for drafted, accepted, _ in drafts_of(rounds))


def test_inputs_and_settings_that_change_nothing_are_taken():
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    with sfi_compile.report() as report:
        plain = generate(model, prompt, None, 4, SMALL)
    assert_sampled(report)
    for settings in [
        {"disable_compile": True, "synced_gpus": False, "assistant_model": None, "custom_generate": None},
        {"cache_implementation": "static", "max_cache_len": 999, "compile_config": transformers.CompileConfig()},
        {"length_penalty": 2.0, "early_stopping": True, "num_assistant_tokens": 3, "negative_prompt_ids": prompt},
        {"typical_p": 0.5, "eta_cutoff": 0.1, "logits_to_keep": 1, "trust_remote_code": True},
        {"generation_config": transformers.GenerationConfig(do_sample=True, typical_p=0.5), "do_sample": False},
        {name: value for name, value in model.generation_config.to_dict().items() if value is not None},
    ]:
        output = generate(model, None, None, 4, SMALL, inputs=prompt, **settings)
        assert torch.equal(torch.stack(output.logits), torch.stack(plain.logits)), settings
    with pytest.raises(ValueError, match="Pass only one"):
        generate(model, prompt, inputs=prompt)


@pytest.mark.parametrize(
    "settings",
    [
        {"synced_gpus": True},
        {"assistant_model": torch.nn.Identity()},
        {"prompt_lookup_num_tokens": 3},
        {"cache_implementation": "quantized"},
        {"cache_implementation": "offloaded"},
        {"compile_config": transformers.CompileConfig(backend="sfi", mode=None, options={"preset": "fast"})},
        {"typical_p": 0.5, "do_sample": True},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"guidance_scale": 2.0, "negative_prompt_ids": torch.ones(1, 2)},
        {"output_hidden_states": True},
        {"position_ids": torch.ones(1, 20)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_settings_that_would_change_the_result_or_ask_for_more_are_refused(settings):
    with pytest.raises(ValueError, match=f"does not support the argument '{next(iter(settings))}'"):
        generate(tiny_model(), random_tokens(1, 20), **settings)


def test_sampled_scores_are_transformers_and_asking_for_them_changes_no_token():
    model, prompt = tiny_model(), random_tokens(2, 20)
    settings = {
        "do_sample": True,
        "temperature": 1.4,
        "top_k": 30,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.3,
    }
    scored = generate(model, prompt, seed=1, output_scores=True, **settings)
    assert torch.equal(scored.sequences, generate(model, prompt, seed=1, **settings).sequences)
    theirs = model.generate(scored.sequences[:, :25], max_new_tokens=1, output_scores=True, **FULL, **settings)
    assert_close(scored.scores[5], theirs.scores[0])


@pytest.mark.network
@pytest.mark.slow
def test_json_by_a_grammar_and_stop_strings_are_transformers_own_in_exact_mode(rounds):
    xgrammar = pytest.importorskip("xgrammar")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=6).to(DEVICE)
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}, "is_old": {"type": "boolean"}}}
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo.from_huggingface(tokenizer))
    grammar = compiler.compile_json_schema(schema | {"required": ["city", "is_old"]}, any_whitespace=False)
    ids = tokenizer('{"city": "Rome", "is_old": true}\n' * 4 + "One more:\n", return_tensors="pt").input_ids.to(DEVICE)

    def both(**settings):
        ours, theirs = ([xgrammar.contrib.hf.LogitsProcessor(grammar)] for _ in range(2))
        output = generate(model, ids, None, 30, ROOMY, exact=True, logits_processor=ours, **settings).sequences
        assert torch.equal(output, model.generate(ids, max_new_tokens=30, logits_processor=theirs, **settings))
        return tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    assert set(json.loads(both())) == {"city", "is_old"} and drafts_of(rounds)
    assert both(stop_strings="_old", tokenizer=tokenizer).endswith("is_old")


@pytest.mark.parametrize("exact", [False, slow(True)], ids=["plain", "exact"])
def test_a_row_has_its_own_seed_temperature_and_limit_and_its_sample_needs_no_batch(exact, rounds):
    model, prompt, options = tiny_model(), random_tokens(3, 50), ROOMY if exact else None
    by_row = {"seed": [7, 2**64 - 1, 7], "temperature": [0.5, 1.0, 2.0]}
    mask, limits, usual = left_padding(prompt, 0, 9, 4), [20, 0, 13], {"do_sample": True, "pad_token_id": 0}
    batch = generate(model, prompt, mask, limits, options, exact=exact, **usual, **by_row).sequences[:, 50:]
    assert not batch[1].any() and not batch[2, 13:].any()
    for row, padding in ((0, 0), (2, 4)):
        own = {name: values[row] for name, values in by_row.items()}
        # In exact mode they are the tokens of dense decoding too.
        alone = generate(
            model,
            prompt[None, row, padding:],
            mask[None, row, padding:],
            limits[row],
            **usual,
            **own,
        )
        assert torch.equal(alone.sequences[0, -limits[row] :], batch[row, : limits[row]])
    assert not exact or any(accepted for _, accepted, _ in drafts_of(rounds))


@pytest.mark.slow
@MODES
def test_a_call_is_cancelled_from_another_thread_and_its_cache_goes_on(exact, rounds):
    model, prompt, cancel = tiny("lfm2"), random_tokens(2, 100).clamp(min=3), threading.Event()
    options = ROOMY if exact else None

    class Impatient(Recorder):
        def put(self, ids):
            super().put(ids)
            if len(self.calls) == 6:
                (other := threading.Thread(target=cancel.set)).start()
                other.join()

    first = generate(model, prompt, None, 200, options, exact=exact, cancel=cancel, streamer=(streamer := Impatient()))
    made = first.sequences.shape[1] - 100
    assert first.cancelled and 5 <= made < 30 and len(streamer.calls) == made + 2
    assert torch.equal(first.sequences, model.generate(prompt, max_new_tokens=made))
    second = assert_as_transformers(model, first.sequences, torch.ones_like(first.sequences), cache=first.cache)
    assert not second.cancelled and min(second.reused_tokens) >= (84 if exact else 99 + made)


def test_a_cancelled_prefill_keeps_what_it_has_fed():
    model, prompt, cancel = tiny_model(), random_tokens(1, 100), threading.Event()
    with model.model.norm.register_forward_hook(
        lambda _, inputs, output: cancel.set() if output.shape[1] == 60 else None
    ):
        first = generate(model, prompt, cancel=cancel, prefill_chunk_size=60)
        assert first.cancelled and torch.equal(first.sequences, prompt) and first.logits == ()
        assert assert_as_transformers(model, prompt, cache=first.cache).reused_tokens == (60,)


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, None), (True, False), (False, None)])
def test_progress_shows_only_on_a_terminal(is_terminal, progress, monkeypatch):
    model, prompt, screen = tiny_model(), random_tokens(1, 40), io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(monitor, "_DELAY", 0)
    monkeypatch.setattr("sys.stderr", screen)
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, ours={"progress": progress, "prefill_chunk_size": 16})
    shown = ["Prefill" in screen.getvalue(), "Compiling the decode step" in screen.getvalue()]
    assert shown == [is_terminal and progress is None] * 2 and report.steps == 9
