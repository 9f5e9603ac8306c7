"""The parts of `sfi eval`, each against a plain computation of the same thing."""

import math
import re
from argparse import Namespace

import pytest
import torch
from decoding import (
    LAYERS,
    VOCABULARY,
    assert_close,
    assert_differs,
    character_tokenizer,
    decode,
    decode_dense,
    new_cache,
    random_tokens,
    tiny_model,
)
from kernel_rig import DEVICE
from scipy import stats

from sfi_compile import Config, generate, report
from sfi_compile.evaluation import retention, summary
from sfi_compile.evaluation.comparison import Comparison
from sfi_compile.evaluation.plan import Plan
from sfi_compile.evaluation.policies import RoundedAttention, Window
from sfi_compile.evaluation.readers import BackendReader, reader_for
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.summary import summarise
from sfi_compile.evaluation.tasks import FORCED_TASKS, FREE_TASKS, Blank, Corpus, TaskWriter, Trial
from sfi_compile.evaluation.texts import python_reference

TOKENIZER = character_tokenizer()
OPTIONS = {"sink": 2, "recent": 6, "selected": 12, "compiler": "eager", "tokenizer": TOKENIZER}
PROMPT = 300  # tokens, which the default method does not read whole
STEPS = 12


def prefilled(reader, tokens):
    """After another document and another question, which must leave no trace."""
    prompt = tokens[0, :PROMPT].tolist()
    reader.prefill([[7] * 90], 5)
    reader.prefill([prompt[:-10] + [9] * 20], STEPS + 1)
    reader.prefill([prompt], STEPS + 1, kept=PROMPT - 10)
    return reader


def read(reader, policy, tokens):
    with reader.steps(policy) as step:
        return torch.stack([step([token]) for token in tokens[0, PROMPT:].tolist()], 1)


def generated(model, tokens, config):
    def force(fed, scores):
        return scores.scatter(1, tokens[:, min(fed.shape[1], tokens.shape[1] - 1), None], 1e9)

    keywords = {"logits_processor": [force], "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(generate(model, tokens[:, :PROMPT], None, STEPS + 1, config, **keywords).logits[1:], 1)


def windowed(model, tokens, sink, width):
    def step(ids, past_key_values):
        length = past_key_values.get_seq_length() + 1
        mask = torch.zeros(1, length, dtype=torch.long, device=DEVICE)
        mask[:, :sink] = mask[:, sink - width :] = 1
        positions = torch.tensor([[length - 1]], device=DEVICE)
        return model(ids, past_key_values=past_key_values, attention_mask=mask, position_ids=positions)

    return decode(model, step, new_cache(model, "dynamic"), tokens, PROMPT)


@pytest.mark.parametrize("on_loop", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_policies_that_share_a_prefill_equal_their_own_fresh_runs(on_loop):
    model = tiny_model()
    tokens = random_tokens(1, PROMPT + STEPS)
    reader = prefilled(reader_for(model, "eager") if on_loop else BackendReader(model), tokens)
    assert isinstance(reader, BackendReader) != on_loop
    dense = decode_dense(model, tokens, PROMPT)
    assert 1e-3 < (read(reader, RoundedAttention(), tokens) - dense).abs().mean() < 0.1 * dense.std()
    assert_close(read(reader, Window(3, 12), tokens), windowed(model, tokens, 3, 12))
    for preset in ("default", "paper", "default"):
        config = Config(preset=preset, **OPTIONS)
        with report() as counts:
            logits = read(reader, config, tokens)
        assert counts.steps == STEPS and counts.bytes_read_share < 0.9
        assert (counts.bytes_read_share > counts.kv_read_share) == (preset == "default")  # which scans a sketch
        assert_differs(logits, dense)
        if on_loop or preset == "paper":
            assert_close(logits, generated(model, tokens, config))
    assert_close(read(reader, None, tokens), dense)


def compared(model, options, baselines=()):
    flags = Namespace(
        seed=0, reasoning_tokens=None, text=None, code=None, tasks="prose", context=PROMPT, steps=10, samples=1
    )
    plan = Plan(flags, model.config, TOKENIZER, [Config(**options)])
    results = {"trials": []}
    list(Comparison(model, plan, [options], baselines).run(results, traces_retention=False))
    return {each["policy"]: each for each in results["trials"]}


@pytest.mark.filterwarnings("ignore:SFI runs this model without CUDA graphs")  # Bloom makes its slopes on the host
def test_a_model_that_the_loop_refuses_runs_on_the_backend():
    model = tiny_model("bloom")
    assert isinstance(reader_for(model, "eager"), BackendReader)
    ours = compared(model, OPTIONS, ["fp8"])["default"]
    assert ours["kl"] > 0 and ours["kv_read_share"] < ours["bytes_read_share"] < 0.9


def test_a_dense_layer_counts_as_slow_and_a_window_never_does():
    options = OPTIONS | {"preset": "paper", "dense_layers": [0], "trigger": "interval", "max_interval": 10}
    records = compared(tiny_model(), options, ["window"])
    assert records["custom"]["slow_share"] == pytest.approx((1 + 0.1) / LAYERS)
    assert (records["window"]["slow_share"], records["window"]["kv_read_share"]) == (0, 20 / 305.5)


def test_retention_is_the_attention_on_the_top_k_of_the_last_boundary_token():
    model = tiny_model()
    reply = TOKENIZER.encode("abc.de!fghij")
    tokens = torch.cat([random_tokens(1, PROMPT), torch.tensor([reply], device=DEVICE)], 1)
    series = retention.trace(prefilled(reader_for(model, "eager"), tokens), OPTIONS, reply)
    assert [place + 1 for place, flag in enumerate(series["boundaries"]) if flag] == [3, 6]

    model.set_attn_implementation("eager")
    weights = torch.cat(model(tokens, output_attentions=True).attentions).flatten(0, 1).unflatten(0, (-1, 2))
    for step in range(1, STEPS):
        chosen_at = PROMPT + max(place for place in (0, 3, 6) if place < step)
        candidates = weights[:, :, :, 2 : chosen_at + 1 - 6]
        best = candidates[:, :, chosen_at].mean(1, keepdim=True).topk(12).indices.expand(-1, 2, -1)
        held = 1 - candidates[:, :, PROMPT + step].scatter(2, best, 0).sum(2)
        assert series["mean"][step - 1] == pytest.approx(held.mean().item(), abs=1e-4)
        assert series["worst_tenth"][step - 1] == pytest.approx(held.min().item(), abs=1e-4)


def test_teacher_forced_scores_of_a_batch_with_a_shorter_reply():
    trials = [Trial("prose", [], [2, 1, 0, 1], unscored_steps=1), Trial("code", [], [2, 1, 0], unscored_steps=1)]
    scorer = Scorer(trials, TOKENIZER)

    def score(chances):
        return scorer.score(lambda tokens: torch.tensor([chances[token] for token in tokens]).log())

    dense, _ = score({2: [0.9, 0.1, 0], 1: [0.6, 0.4, 0], 0: [0.8, 0.2, 0]})
    long, short = score({2: [0.1, 0.8, 0.1], 1: [0.25, 0.5, 0.25], 0: [0.8, 0.2, 0]})
    kl = 0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.5)
    figures = [[each[name] for name in ("steps", "kl", "top1", "nll")] for each in (dense, long, short)]
    assert figures[0] == pytest.approx([3, 0, 1, -math.log(0.6 * 0.2) / 2])
    assert figures[1] == pytest.approx([3, kl / 2, 0.5, -math.log(0.25 * 0.2) / 2])
    assert figures[2] == pytest.approx([2, kl, 0, -math.log(0.25)])
    with pytest.raises(ValueError, match="not finite"):
        scorer.score(lambda tokens: torch.full([2, 3], torch.nan))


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

    def step(tokens):
        seen.extend(tokens)
        return torch.eye(VOCABULARY)[TOKENIZER.encode(would_write)[len(seen)]]

    (record,) = Scorer([trial], TOKENIZER).score(step)
    assert (record["correct"], record["expected"], record["written"]) == (correct, ["12", "34"], written)
    assert record["steps"] == len(fed)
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
