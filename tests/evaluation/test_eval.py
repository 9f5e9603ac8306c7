"""`sfi eval` from the command line."""

import json

import pytest
from decoding import SMOL, save_checkpoint

from sfi_compile.cli import main
from sfi_compile.evaluation.inputs.tasks import FORCED_TASKS, FREE_TASKS
from sfi_compile.evaluation.inputs.texts import python_reference

QUICK = ["--dtype", "float32", "--compiler", "eager", "--selected", "40", "--recent", "16", "--samples", "1"]
QUICK += ["--no-timing", "--presets", "none"]
PROSE = ["--tasks", "prose", "--context", "300", "--steps", "12"]
TEXT = f"Café.\n{python_reference('with')[:310]}"
ALL = ["--baselines", "fp8,paper,window"]
POLICIES = ["dense", "FP8 cache", "default", "paper", "paper, equal read", "window", "window, equal read"]


def evaluate(tmp_path, *arguments):
    assert main(["eval", *map(str, arguments), "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())


def test_low_bit_caches_are_yardsticks_or_a_policys_own_and_its_memory_is_timed(checkpoint, tmp_path, capsys):
    flags = [each for each in QUICK if each != "--no-timing"]
    results = evaluate(tmp_path, checkpoint, *flags, *PROSE, "--cache-dtype", "k6v6", "--baselines", "k6v6,k8v6,window")
    trials = {each["policy"]: each for each in results["trials"]}
    dtypes = [trials[name]["cache_dtype"] for name in ("dense", "k6v6 cache", "k8v6 cache", "default", "window")]
    assert dtypes == ["model", "k6v6", "k8v6", "k6v6", "model"]
    assert 1e-6 < trials["k8v6 cache"]["kl"] < trials["k6v6 cache"]["kl"] < trials["default"]["kl"]
    assert trials["k6v6 cache"]["bytes_read_share"] == 106 / 256 > trials["default"]["bytes_read_share"]
    dense, ours = (each["cache_bytes"] for each in results["timing"]["policies"])
    assert ours < 0.6 * dense and "default, on a k6v6 cache:" in capsys.readouterr().out


@pytest.mark.slow
def test_every_task_and_policy_is_reported(tmp_path, capsys):
    model = save_checkpoint(tmp_path / "model", positions=4096)
    size = ["--context", "2600", "--steps", "40", "--reasoning-tokens", "250", "--selected", "60"]
    results = evaluate(
        tmp_path,
        model,
        *QUICK,
        *size,
        *ALL,
        "--tasks",
        "forced,free,reasoning",
        "--seed",
        "5",
        "--plots",
        tmp_path / "plots",
    )
    assert (results["version"], results["seeds"], results["context"]) == (2, [5], 2600)
    rows = {(row["task"], row["policy"]): row for row in results["summary"]}
    assert all(rows.pop((task, "rounding floor"))["kl"]["mean"] < 1e-8 for task in (*FORCED_TASKS, "reasoning"))
    tasks = (*FORCED_TASKS, "reasoning", *FREE_TASKS, "all free-running")
    assert list(rows) == [(task, policy) for task in tasks for policy in POLICIES]
    assert rows["all free-running", "default"]["samples"] == 17

    for task in (*FORCED_TASKS, "reasoning"):
        dense, fp8, default, _, equal_paper, _, equal_window = (rows[task, policy] for policy in POLICIES)
        assert (dense["kl"]["mean"], dense["top1"]["mean"], dense["kv_read_share"]) == (0, 1, 1)
        assert default["kl"]["mean"] > 1e-5 and fp8["kl"]["mean"] > 1e-5
        if task != "reasoning":
            assert default["kv_read_share"] < default["bytes_read_share"] < 0.3
            for equal in (equal_paper, equal_window):
                assert equal["bytes_read_share"] == pytest.approx(default["bytes_read_share"], abs=0.01)

    retention = results["retention"]
    assert len(retention["mean"]) == len(retention["boundaries"]) == 39
    for name in ("quality.png", "retention.png"):
        assert (tmp_path / "plots" / name).read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr()
    assert "Teacher-forced" in printed.out and "Scored 23 of 23 trials." in printed.err
    assert f"{rows['quote', 'paper']['kl']['mean']:.4f}" in printed.out


def test_another_budget_and_other_options(checkpoint, tmp_path):
    options = ["--also", "8,4", "--samples", "2", "--baselines", "none", "--preset", "paper"]
    options += ["--selector", "examples.own_selector:attention_and_key_norm"]
    results = evaluate(tmp_path, checkpoint, *QUICK, *PROSE, *options)
    ours = [row for row in results["summary"] if row["policy"] == "custom"]
    assert [(row["budget"]["selected"], row["samples"]) for row in ours] == [(40, 2), (8, 2)]
    assert ours[0]["kl"]["interval"][1] > ours[0]["kl"]["mean"] > 0
    assert results["options"]["selector"] == "attention_and_key_norm"


def test_a_text_gives_the_same_result_however_it_was_saved(checkpoint, tmp_path):
    def trials(data):
        (tmp_path / "text").write_bytes(data)
        flags = ["--text", tmp_path / "text", "--baselines", "none"]
        return evaluate(tmp_path, checkpoint, *QUICK, *PROSE, *flags)["trials"]

    clean = trials(TEXT.encode())
    assert clean[2]["policy"] == "default" and clean[2]["kv_read_share"] < clean[2]["bytes_read_share"] < 0.9
    assert trials(TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == trials(TEXT.encode("utf-16")) == clean
    assert trials(TEXT.upper().encode()) != clean


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ("--text FILE", b"", "text is empty"),
        ("--text FILE", b"\x89PNG\r\n\x1a\n\0\0", "text is binary"),
        ("--text FILE", b"Short.", "text is too short: it has 6 tokens, and the context and steps need 313"),
        ("--code FILE --tasks code", b"x = 1", "text is too short"),
        ("--tasks qoute", b"", "Did you mean 'quote'"),
        ("--baselines papr", b"", "Did you mean 'paper'"),
        ("--tasks needles", b"", "too short for the needles"),
        ("--context 990", b"", "the model allows at most 1000"),
        ("--presets fats", b"", "Did you mean 'fast'"),
        ("--max-kl nan", b"", "--max-kl must be a number"),
        ("--max-kl 0.1 --tasks one-needle", b"", "needs a teacher-forced task"),
        ("--prompts FILE", b"{}", "cannot go with --tasks"),
        ("--tasks reasoning --selected 700", b"", "must outgrow the budget"),
        ("--json nowhere/out.json", b"", "Cannot write nowhere/out.json"),
    ],
)
def test_bad_input_is_named(arguments, data, message, checkpoint, tmp_path, capsys):
    (tmp_path / "text").write_bytes(data)
    words = [str(tmp_path / "text") if word == "FILE" else word for word in arguments.split()]
    assert main(["eval", checkpoint, *QUICK, *PROSE, *words]) == 2
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("sfi: error: ") and message in line


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.by_hand
def test_on_real_weights_the_default_quotes_far_better_than_the_paper_preset(tmp_path):
    size = ["--context", "1024", "--steps", "64", "--selected", "96", "--recent", "32", "--samples", "1"]
    results = evaluate(
        tmp_path, SMOL, "--tasks", "quote,one-needle", "--dtype", "float32", "--compiler", "eager", *size, *ALL
    )
    rows = {(row["task"], row["policy"]): row for row in results["summary"]}
    kl = {policy: rows["quote", policy]["kl"]["mean"] for policy in POLICIES}
    assert 0 < kl["default"] < min(kl["paper"], kl["window"]) / 10
    assert rows["quote", "default"]["bytes_read_share"] < 0.35
    assert [rows["one needle", policy]["exact_match"]["mean"] for policy in ("dense", "default", "window")] == [1, 1, 0]
