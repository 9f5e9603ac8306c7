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
from sfi_compile.decode.monitor import Monitor
from sfi_compile.evaluation import readers, retention, summary
from sfi_compile.evaluation.batches import groups_of
from sfi_compile.evaluation.comparison import Comparison
from sfi_compile.evaluation.inputs.plan import Plan
from sfi_compile.evaluation.inputs.tasks import FORCED_TASKS, FREE_TASKS, Corpus, TaskWriter
from sfi_compile.evaluation.inputs.texts import python_reference
from sfi_compile.evaluation.inputs.trials import Blank, Document, Trial
from sfi_compile.evaluation.policies import Prefill, Window, policies_for
from sfi_compile.evaluation.readers import BackendReader, Readers
from sfi_compile.evaluation.scoring import Scorer
from sfi_compile.evaluation.summary import summarise

TOKENIZER = character_tokenizer()
OPTIONS = {"sink": 2, "recent": 6, "selected": 12, "compiler": "eager", "tokenizer": TOKENIZER}
PROMPT = 300  # tokens, which the default method does not read whole
STEPS = 12


def prefilled(reader, tokens):
    """After another document and another question, which must leave no trace."""
    prompt = tokens[0, :PROMPT].tolist()
    for each in ([7] * 90, prompt[:-10], prompt[:-10] + [9] * 20, prompt):
        reader.resume([each], STEPS + 1)
    return reader


def read(reader, policy, tokens):
    with reader.steps(policy) as step:
        return torch.stack([step([token]) for token in tokens[0, PROMPT:].tolist()], 1)


def generated(model, tokens, config, **keywords):
    def force(fed, scores):
        return scores.scatter(1, tokens[:, min(fed.shape[1], tokens.shape[1] - 1), None], 1e9)

    keywords |= {"logits_processor": [force], "return_dict_in_generate": True, "output_logits": True}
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
    reader = prefilled(Readers(model, "eager").plain() if on_loop else BackendReader(model), tokens)
    assert isinstance(reader, BackendReader) != on_loop
    dense = decode_dense(model, tokens, PROMPT)
    assert_close(reader.logits, model(tokens[:, :PROMPT]).logits[:, -1])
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


@pytest.mark.parametrize("kind", ["loop", pytest.param("backend", marks=pytest.mark.slow)])
def test_the_fp8_yardstick(kind):
    model, tokens = tiny_model(), random_tokens(1, PROMPT + STEPS)
    opener = Readers(model, "eager")
    opener.refusal = "made up" if kind == "backend" else None
    reader = opener.open(Prefill(cache_dtype="fp8"), PROMPT)
    reader.resume([tokens[0, :PROMPT].tolist()], STEPS + 1)
    logits, dense = read(reader, None, tokens), decode_dense(model, tokens, PROMPT)
    assert 1e-3 < (logits - dense).abs().mean() < 0.15 * dense.std()


def test_a_low_bit_yardstick_is_generate_on_that_cache_and_needs_the_loop():
    model, tokens = tiny_model(), random_tokens(1, PROMPT + STEPS)
    reader = (opener := Readers(model, "eager")).open(Prefill(cache_dtype="k8v6"), PROMPT)
    reader.resume([tokens[0, :PROMPT].tolist()], STEPS + 1)
    expected = generated(model, tokens, Config(preset="dense", compiler="eager"), cache_dtype="k8v6")
    assert_close(read(reader, None, tokens), expected)
    assert (expected - decode_dense(model, tokens, PROMPT)).abs().mean() > 1e-3
    opener.refusal, opener._loop = "made up", None
    with pytest.raises(ValueError, match="needs sfi_compile.generate, which cannot run this model: made up"):
        opener.cache_dtype_for(Config(), "k8v6")


def compared(model, options, baselines=(), documents=None, tasks="prose", samples=1):
    flags = Namespace(
        seed=0, reasoning_tokens=200, text=None, code=None, tasks=tasks, context=PROMPT, steps=10, samples=samples
    )
    plan = Plan(flags, model.config, TOKENIZER, [Config(**options)])
    policies = policies_for([options], [])
    comparison = Comparison(Readers(model, "eager"), TOKENIZER, policies, policies, baselines)
    groups = comparison.groups(documents or plan.documents + plan.reasoning)
    return [record for group in groups for record in comparison.run(group)]


def by_policy(records):
    return {each["policy"]: each for each in records}


def test_each_kind_of_prefill_is_run_once_and_a_document_is_fed_once_for_all_its_trials(fed_in_prefill):
    compared(tiny_model(), OPTIONS, ["fp8", "paper", "window"], tasks="prose,quote")
    long = [width for _, width in fed_in_prefill if width > 100]
    assert long == [PROMPT, 187, PROMPT - 187, PROMPT]  # dense and SFI, the floor, and the FP8 cache


def test_batches_with_shared_pages_and_idle_rows_give_the_scores_of_lone_rows(monkeypatch):
    fed = []
    monkeypatch.setattr(Monitor, "advance", lambda self, tokens, result: fed.append(tokens))
    model, texts = tiny_model(), random_tokens(3, 700).tolist()

    def trials(document, count):
        own = [text[: 4 + number] for number, text in enumerate(random_tokens(count, 12).tolist())]
        return [Trial("prose", reply[:2], reply, source={"line": document, "question": len(reply)}) for reply in own]

    documents = [
        Document(0, text[: 700 - 150 * n], trials(n, count))
        for n, (text, count) in enumerate(zip(texts, (5, 1, 2), strict=True))
    ]
    scores = []
    for rows in (1, 3):
        monkeypatch.setattr(readers, "_MOST_ROWS", rows)
        fed.clear()
        records = compared(model, OPTIONS | {"preset": "paper"}, ["fp8", "window"], documents)
        assert sum(fed) < 3 * 1.05 * (700 + 550 + 400)
        scores.append({(each["line"], each["question"], each["policy"]): each for each in records})
    assert scores[0].keys() == scores[1].keys() and len(scores[0]) == 8 * 6
    for key, lone in scores[0].items():
        if key[2] in ("dense", "paper", "window"):
            assert (scores[1][key]["kl"], scores[1][key]["nll"]) == pytest.approx((lone["kl"], lone["nll"]), rel=0.01)
            assert lone["kl"] > 1e-3 or key[2] == "dense"
    lone, batched = (sum(each["kl"] for key, each in own.items() if key[2] == "FP8 cache") for own in scores)
    assert batched == pytest.approx(lone, rel=0.5)


def test_documents_are_grouped_by_their_tasks_and_by_memory():
    documents = [Document(0, [n] * 10, [Trial(task, [], [1])]) for n, task in enumerate("abaaa")]
    groups = groups_of(documents, lambda document: 10, most_bytes=35, most_rows=8)
    assert [[each.tokens[0] for each in group.documents] for group in groups] == [[0, 2, 3], [4], [1]]
    assert [[len(prompt) for prompt in group.batches[0].prompts] for group in groups] == [[10] * 3, *[[10, 1, 1]] * 2]


def test_reasoning_is_the_dense_models_own_sample_and_counts_once_something_is_skipped():
    model = tiny_model(eos_token_id=list(range(40)))
    records = compared(model, OPTIONS | {"selected": 60}, tasks="reasoning", samples=2)
    dense, _, ours = records[:3]
    assert dense["steps"] == 199 and dense["nll"] != records[3]["nll"] and dense["kl"] == 0
    assert ours["prompt_tokens"] + ours["unscored_steps"] == 2 + 128 + 3 * 60
    assert ours["skips"] and ours["kl_above_floor"] > 1e-6 and ours["largest_log_prob_gap"] > ours["log_prob_gap"] > 0
    assert compared(model, OPTIONS | {"selected": 60}, tasks="reasoning")[0]["nll"] == pytest.approx(dense["nll"], 1e-4)


def test_a_dense_layer_counts_as_slow_and_a_window_never_does():
    options = OPTIONS | {"preset": "paper", "dense_layers": [0], "trigger": "interval", "max_interval": 10}
    records = by_policy(compared(tiny_model(), options, ["window"]))
    assert records["custom"]["slow_share"] == pytest.approx((1 + 0.1) / LAYERS)
    assert (records["window"]["slow_share"], records["window"]["kv_read_share"]) == (0, 20 / 305.5)


def test_retention_is_the_attention_on_the_top_k_of_the_last_boundary_token():
    model = tiny_model()
    reply = TOKENIZER.encode("abc.de!fghij")
    tokens = torch.cat([random_tokens(1, PROMPT), torch.tensor([reply], device=DEVICE)], 1)
    series = retention.trace(prefilled(Readers(model, "eager").plain(), tokens), OPTIONS, reply)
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
        return scorer.score(lambda tokens: torch.tensor([chances[token or 0] for token in tokens]).log())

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
        return torch.eye(VOCABULARY)[None, TOKENIZER.encode(would_write)[len(seen)]]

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
