"""The parts of `sfi eval`, each against a plain computation of the same thing."""

import math
import re

import pytest
import torch
from decoding import (
    LAYERS,
    SMALL,
    VOCABULARY,
    assert_close,
    assert_differs,
    character_tokenizer,
    decode,
    decode_dense,
    decode_naive,
    decode_sfi,
    new_cache,
    random_tokens,
    sfi_options,
    tiny_model,
)
from kernel_rig import DEVICE
from scipy import stats

from sfi_compile import Config
from sfi_compile.evaluation import retention, summary
from sfi_compile.evaluation.readers import Readers
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.summary import summarise
from sfi_compile.evaluation.tasks import FORCED_TASKS, FREE_TASKS, Blank, Corpus, TaskWriter, Trial
from sfi_compile.evaluation.texts import python_reference

TOKENIZER = character_tokenizer()


def readers_after(model, tokens, **options):
    """With 50 tokens of document and 10 of question, after another document and question that must leave no trace."""
    readers = Readers(model, 100, Config(**sfi_options(**options)))
    readers.load(random_tokens(1, 90)[0].tolist())
    readers.load(tokens[0, :50].tolist())
    readers.ask([9] * 30)
    readers.ask(tokens[0, 50:60].tolist())
    return readers


def read(reader, tokens):
    with reader as reading:
        return torch.stack([reading.step(token) for token in tokens[0, 60:].tolist()])[None], reading


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.slow
def test_policies_that_share_a_prefill_equal_their_own_fresh_runs(family):
    model, tokens = tiny_model(family), random_tokens(1, 80)
    readers = readers_after(model, tokens)
    for options in ({}, {"preset": "paper", "selected": 20}, {"trigger": "interval"}, {}):
        logits, reading = read(readers.sfi(Config(**sfi_options(**SMALL | options))), tokens)
        expected, report = decode_sfi(model, "static", tokens, 60, **SMALL | options)
        assert_close(logits, expected)
        assert (reading.slow_share, reading.kv_read_share) == pytest.approx((report.slow_share, report.kv_read_share))
        assert reading.slow_share < 0.9
    dense, _ = read(readers.uncompiled(tokens[0, 60:].tolist()), tokens)
    assert_close(dense, decode_dense(model, tokens, 60))
    assert_differs(logits, dense)


def test_a_dense_layer_counts_as_slow():
    model, tokens = tiny_model(), random_tokens(1, 80)
    options = {**SMALL, "dense_layers": [0], "trigger": "interval", "guard": None, "max_interval": 10}
    _, reading = read(readers_after(model, tokens, **options).sfi(Config(**sfi_options(**options))), tokens)
    assert reading.slow_share == pytest.approx((1 + 0.1) / LAYERS)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("on_course_for", [20, 7])
def test_the_window_reads_the_sink_and_the_newest_positions(family, on_course_for):
    model, tokens = tiny_model(family), random_tokens(1, 80)
    expected_path = tokens[0, 60:].tolist()[:on_course_for] + [0] * (20 - on_course_for)
    logits, reading = read(readers_after(model, tokens).uncompiled(expected_path, sink=3, width=12), tokens)

    def windowed(ids, past_key_values):
        length = past_key_values.get_seq_length() + 1
        mask = torch.zeros(1, length, dtype=torch.long, device=DEVICE)
        mask[:, :3] = mask[:, -9:] = 1
        positions = torch.tensor([[length - 1]], device=DEVICE)
        return model(ids, past_key_values=past_key_values, attention_mask=mask, position_ids=positions)

    assert_close(logits, decode(model, windowed, new_cache(model, "dynamic"), tokens, 60))
    assert (reading.slow_share, reading.kv_read_share) == (0, 12 / 70.5)


def test_retention_is_the_attention_on_the_last_selection():
    model, tokens = tiny_model(), random_tokens(1, 80)
    config = Config(**sfi_options(**SMALL))
    series = retention.trace(readers_after(model, tokens), config, tokens[0, 60:].tolist())
    _, naive = decode_naive(model, tokens, 60, **SMALL)
    held = torch.stack(naive.held).view(19, -1)
    assert series["mean"] == pytest.approx(held.mean(1).tolist(), abs=1e-4)
    assert series["worst_tenth"] == pytest.approx(held.amin(1).tolist(), abs=1e-4)
    assert 1 + sum(series["slow_share"]) == pytest.approx(20 * naive.slow_head_steps / naive.head_steps)


def test_teacher_forced_scores():
    scorer = Scorer(Trial("prose", [], [5, 6, 0, 1], unscored_steps=1), TOKENIZER)
    dense = {5: [0.9, 0.1, 0], 6: [0.6, 0.4, 0], 0: [0.8, 0.2, 0]}
    other = {5: [0.1, 0.8, 0.1], 6: [0.25, 0.5, 0.25], 0: [0.8, 0.2, 0]}
    scores = [scorer.score(lambda token, by_token=each: torch.tensor(by_token[token]).log()) for each in (dense, other)]
    assert scores[0] == pytest.approx({"kl": 0, "top1": 1, "nll": -math.log(0.6 * 0.2) / 2})
    kl = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.5)
    assert scores[1] == pytest.approx({"kl": kl / 2, "top1": 0.5, "nll": -math.log(0.25 * 0.2) / 2})
    with pytest.raises(ValueError, match="not finite"):
        scorer.score(lambda token: torch.full([3], torch.nan))


@pytest.mark.parametrize(
    ("would_write", "correct", "written", "fed"),
    [
        ("a: 12, b: 34", True, ["12", "34"], "a: 12, b: 3"),
        ("a:12???? 34", True, ["12", "34"], "a:12, b: 3"),  # only the values are the model's own
        ("a: 12, b: 35", False, ["12", "35"], "a: 12, b: 3"),
        ("a: 92, b: 34", False, ["9"], "a: "),
        ("a:          ", False, [""], "a:   "),
    ],
)
def test_free_running_feeds_the_models_own_tokens(would_write, correct, written, fed):
    trial = Trial("several queries", [], TOKENIZER.encode("a: 12, b: 34"), (Blank("12", 2, 5), Blank("34", 9, 12)))
    seen = []

    def step(token):
        seen.append(token)
        return torch.eye(VOCABULARY)[TOKENIZER.encode(would_write)[len(seen)]]

    assert Scorer(trial, TOKENIZER).score(step) == {"correct": correct, "expected": ["12", "34"], "written": written}
    assert TOKENIZER.decode(seen) == fed


def documents(seed, tasks=(*FORCED_TASKS, *FREE_TASKS)):
    writer = TaskWriter(TOKENIZER, 3000, 100)
    corpus = Corpus("text", writer.encode(python_reference("assignment", "with")))
    return list(writer.write(tasks, corpus, corpus, seed))


@pytest.mark.parametrize("seed", range(4))
def test_every_answer_stands_in_its_document_and_not_near_the_end(seed):
    written = documents(seed)
    assert [len(document.tokens) for document in written] == [3000] * 4
    assert {trial.task for document in written for trial in document.trials} == {*FORCED_TASKS, *FREE_TASKS}
    for document in written:
        text = TOKENIZER.decode(document.tokens[:-256])
        for trial in document.trials:
            reply = TOKENIZER.decode(trial.reply)
            if trial.task == "quotation":
                assert reply in text and reply.rstrip().endswith(trial.blanks[0].value)
                continue
            facts = (
                re.findall(r"The \w+ \w+ for \w+ \w+ is [\w-]+|VAR \w+ = (?:VAR )?\w+", reply) if trial.blanks else []
            )
            assert len(facts) == len(trial.blanks) and all(text.count(fact) == 1 for fact in facts)
            for blank in trial.blanks:
                assert TOKENIZER.decode(trial.reply[blank.start : blank.stop]) == f" {blank.value}"
                assert blank.value not in TOKENIZER.decode(trial.question) and blank.start > 8
            if trial.task == "quote":
                assert reply in text and "special number" not in reply
            if trial.task == "needles":
                assert sum(f"for {line.replace(':', ' is')}." in text for line in reply.splitlines()) == 12
            if trial.task == "table":
                entries = reply.splitlines(keepends=True)[:-1]
                assert len(set(entries)) == len(entries) > 1 and all(text.count(entry) == 1 for entry in entries)
            if trial.task == "one needle":
                assert text.count("special number") == 1


def test_tasks_depend_on_the_seed_alone():
    assert documents(1) == documents(1) != documents(2)
    (alone,) = documents(1, ["UUID values"])
    assert alone.trials == [trial for trial in documents(1)[2].trials if trial.task == "UUID values"]


def test_means_and_intervals():
    def record(task, steps, slow_share, **scores):
        shares = {"slow_share": slow_share, "kv_read_share": 0.5, "bytes_read_share": 0.6}
        return {"task": task, "policy": "default", "budget": None, "steps": steps, **shares, **scores}

    forced = [
        record("code", steps, slow, kl=kl, top1=1, nll=2) for steps, slow, kl in ((1, 1, 5), (3, 0, 6), (4, 0, 7))
    ]
    free = [record("one needle", 9, 0, correct=index < 8) for index in range(10)]
    prose, code, needle, pooled = summarise([*forced, *free, record("prose", 1, 0, kl=1, top1=1, nll=0)])
    assert (prose["kl"], prose["samples"]) == ({"mean": 1, "interval": None}, 1)
    assert (code["samples"], code["slow_share"], code["perplexity"]["mean"]) == (3, 1 / 8, math.exp(2))
    assert code["kl"]["interval"] == pytest.approx([6 - 2.484, 6 + 2.484], abs=1e-3)  # t = 4.303
    assert needle["exact_match"]["interval"] == pytest.approx([0.490, 0.943], abs=1e-3)  # Wilson's, for 8 of 10
    assert pooled == needle | {"task": "all free-running"}


@pytest.mark.parametrize("count", [2, 3, 5, 30, 1000])
def test_intervals_are_scipys(count):
    assert summary.student_factor(count - 1) == pytest.approx(stats.t.ppf(0.975, count - 1), rel=1e-6)
    for hits in (0, 1, count // 2, count):
        expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
        assert summary.wilson_interval(hits, count) == pytest.approx(list(expected))
