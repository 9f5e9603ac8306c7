"""What `sfi bench` reports. How fast anything is, no test asserts."""

import json
from pathlib import Path

import pytest
import torch
from decoding import QUICK, random_tokens, tiny_model
from prefilling import shrink_prefill

from sfi_compile.bench import shapes, timing
from sfi_compile.cli import main
from sfi_compile.evaluation import scoring
from sfi_compile.models.loading import random_model
from sfi_compile.models.static_cache import random_dynamic_cache


def bench(tmp_path, *arguments):
    assert main(["bench", *arguments, *QUICK, "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())


@pytest.fixture(autouse=True)
def tiny_shapes(monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", ("llama", (3, 48, 64, 6, 3), 32, 4096))


def test_exact_mode_on_shapes_is_timed_beside_tuned_dense(tmp_path, capsys):
    arguments = ["--only", "exact", "--layers", "1", "--sizes", "1x300,1x20", "--new-tokens", "16"]
    long, short = bench(tmp_path, "tiny", *arguments)["exact"]["rows"]
    assert (long["context"], short["context"]) == (300, 20)
    assert min(long["milliseconds"], long["tuned_dense_milliseconds"]) > 0 and long["tokens_per_round"] >= 1
    assert long["milliseconds"] in long["milliseconds_by_call"][1:]
    assert "say nothing of a real model's" in capsys.readouterr().out


def test_a_low_bit_cache_is_timed_and_scored_beside_dense_in_the_models_dtype(checkpoint, tmp_path, capsys):
    arguments = ["--sizes", "1x600", "--steps", "4", "--tasks", "prose", "--policies", "default,paper"]
    for model in ("tiny", checkpoint):
        plain, coded = (
            bench(tmp_path, model, *arguments, "--cache-dtype", each)["presets"]["rows"][0]["policies"]
            for each in ("model", "k8v6")
        )
        assert [each["cache_dtype"] for each in coded.values()] == [
            "k8v6",
            "model",
        ] and "k8v6, 48%" in capsys.readouterr().out
        assert coded["default"]["stored_share"] == 122 / 256 and coded["default"]["milliseconds"] > 0
    assert coded["paper"]["tasks"] == plain["paper"]["tasks"] and coded["default"]["tasks"] != plain["default"]["tasks"]
    policies = bench(tmp_path, "tiny", "--only", "prefill", "--sizes", "1x50", "--cache-dtype", "k6v6")["prefill"][
        "rows"
    ][0]["policies"]
    assert [each["cache_dtype"] for each in policies.values()] == ["model", "k6v6", "k6v6"]


def test_the_presets_speed_and_fidelity_come_from_one_run(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(scoring, "WINDOW", 4)
    arguments = ["--sizes", "2x600", "--steps", "6", "--tasks", "prose,quote,table"]
    (row,) = bench(tmp_path, checkpoint, *arguments)["presets"]["rows"]
    policies = row["policies"]
    assert list(policies) == ["default", "fast", "paper", "FP8 cache"]
    assert min(row["tuned_dense_milliseconds"], row["transformers_milliseconds"]) > 0
    for name, policy in policies.items():
        assert [(each["task"], len(each["kl_by_window"])) for each in policy["trials"]] == [
            ("prose", 2),
            ("quote", 2),
            ("table", 2),
        ]
        assert all(each["kl"] > 1e-6 for each in policy["tasks"].values())
        assert name == "FP8 cache" or (policy["milliseconds"] > 0 and policy["kv_read_share"] < 0.9)
    assert policies["default"]["bytes_read_share"] > policies["default"]["kv_read_share"]
    assert policies["FP8 cache"]["tasks"]["table"]["kl"] < policies["paper"]["tasks"]["table"]["kl"] / 10
    assert (tmp_path / "sfi-bench.png").read_bytes().startswith(b"\x89PNG")
    assert f"{policies['paper']['tasks']['quote']['kl']:.4f}" in capsys.readouterr().out

    # One row at a time gives the same figures.
    flags = ["--tasks", "table", "--context", "600", "--steps", "6", "--samples", "1", "--presets", "none", *QUICK]
    assert main(["eval", checkpoint, *flags, "--no-timing", "--json", str(tmp_path / "eval.json")]) == 0
    *_, default = json.loads((tmp_path / "eval.json").read_text())["trials"]
    assert default["kl"] == pytest.approx(policies["default"]["tasks"]["table"]["kl"], rel=0.01)


def test_on_shapes_the_presets_get_only_their_speed_and_transformers_may_lack_memory(tmp_path, capsys, monkeypatch):
    time_loop = timing.time_transformers_loop

    def fail_if_long(model, prompt, *others):
        if prompt.shape[1] == 400:
            raise torch.OutOfMemoryError
        return time_loop(model, prompt, *others)

    monkeypatch.setattr(timing, "time_transformers_loop", fail_if_long)
    arguments = ["--sizes", "2x400,2x40", "--steps", "2", "--policies", "default", "--tolerance", "0.5"]
    results = bench(tmp_path, "tiny", "--layers", "1", *arguments)
    long, short = results["presets"]["rows"]
    assert (results["version"], results["random_weights"], results["layers"]) == (2, True, 1)
    assert list(long["policies"]) == ["default", "custom"] and "tasks" not in long["policies"]["default"]
    assert long["policies"]["custom"]["options"]["tolerance"] == 0.5
    assert long["policies"]["default"]["kv_read_share"] < long["policies"]["default"]["bytes_read_share"] < 0.6
    assert short["policies"]["default"]["bytes_read_share"] == 1
    assert long["transformers_milliseconds"] is None and short["transformers_milliseconds"] > 0
    assert "no memory" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_transformers_is_timed_on_a_cache_of_the_whole_context(family):
    model = tiny_model(family, sliding_window=16) if family == "gemma3_text" else tiny_model()
    keywords = random_dynamic_cache(model, 2, 39)
    fed = []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: fed.append(inputs[0].shape))
    assert timing.time_transformers_loop(model, random_tokens(2, 40), keywords, 2)["milliseconds"] > 0
    (cache,) = keywords.values()
    assert set(fed) == {(2, 1)} and cache.get_seq_length() == 39 + len(fed)


@pytest.mark.gpu
def test_the_first_graphs_of_a_process_are_not_the_timed_ones(tmp_path, monkeypatch, replays):
    time_own_loop = timing.time_own_loop
    earlier = []
    monkeypatch.setattr(timing, "time_own_loop", lambda *args: (earlier.append(len(replays)), time_own_loop(*args))[1])
    bench(tmp_path, "tiny", "--layers", "1", "--sizes", "1x40", "--steps", "2")
    assert earlier[0] > 0


def test_a_fast_first_timing_does_not_decide_a_close_comparison(tmp_path, monkeypatch):
    time_own_loop = timing.time_own_loop
    first = [3.0]

    def with_made_up_time(loop, text, config, count, attend=None):
        usual = 6.0 if attend else 4.0 if config is loop.dense else 5.0
        return time_own_loop(loop, text, config, count, attend) | {"milliseconds": first.pop() if first else usual}

    monkeypatch.setattr(timing, "time_own_loop", with_made_up_time)
    arguments = ["--sizes", "1x40", "--steps", "2", "--policies", "default"]
    (row,) = bench(tmp_path, "tiny", "--layers", "1", *arguments)["presets"]["rows"]
    assert (row["tuned_dense_milliseconds"], row["policies"]["default"]["milliseconds"]) == (4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--policies fats", "Did you mean 'fast'"),
        ("--policies fp8", "must name a preset"),
        ("--tasks free", "Unknown task"),
        ("--sizes 1x990", "at most 1000"),
        ("--sizes 1x64+8", "Only for serving"),
    ],
)
def test_bad_input_for_the_presets_is_named(arguments, message, checkpoint, capsys):
    assert main(["bench", checkpoint, "--only", "presets", "--tasks", "prose", *QUICK, *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("sizes", ["4", "0x1K", "4x1M", "4x1K,", "4x1K+"])
def test_a_bad_size_is_named(sizes, capsys):
    assert main(["bench", "--sizes", sizes]) == 2
    assert "--sizes must be like 4x64K" in capsys.readouterr().err


@pytest.mark.usefixtures("rows_apart")
def test_questions_share_their_document(tmp_path, capsys):
    arguments = ["--layers", "1", "--only", "questions", "--sizes", "3x3000", "--steps", "2"]
    one, three = bench(tmp_path, "tiny", *arguments)["questions"]["rows"]
    assert three["questions"] == 3 and min(one["reused_tokens"], three["reused_tokens"]) >= 3000
    assert three["cache_bytes"] < 1.2 * one["cache_bytes"] and three["bytes_read_share"] < 0.5
    assert three["tuned_dense_milliseconds"] > 0 and three["method"] == "sampled"
    assert "with a processor" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "billions"),
    [("gemma3-4b", 3.88), ("qwen3-30b-a3b", 30.5), ("deepseek-v2-lite", 15.7), ("deepseek-v3", 671)],
)
def test_shapes_have_their_models_size(name, billions):
    model = random_model(shapes.shapes_config(name), torch.device("meta"), torch.bfloat16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.003)


def test_8_bit_variants_are_scored_against_the_16_bit_dense_model(checkpoint, tmp_path, capsys):
    pytest.importorskip("torchao")
    arguments = ["--only", "presets", "--sizes", "1x600", "--steps", "4", "--tasks", "prose", "--policies", "default"]
    rows = bench(tmp_path, checkpoint, *arguments, "--eight-bit", "int8-weights")["presets"]["rows"]
    assert [row["eight_bit"] for row in rows] == [None, "int8-weights"]
    assert "dense" not in rows[0]["policies"] and "1 × 600, int8-weights" in capsys.readouterr().out
    assert all(row["policies"]["dense"]["tasks"]["prose"]["kl"] > 1e-6 for row in rows[1:])
    floors = [row["dense_floor_milliseconds"] for row in rows]
    assert max(floors[1:]) < floors[0]


def test_the_one_liner_is_timed_beside_generate(tmp_path):
    result = bench(tmp_path, "tiny", "--only", "one-liner", "--layers", "1", "--context", "600", "--steps", "4")
    assert [row["name"] for row in result["one_liner"]["rows"]] == ["sfi_compile.generate", "one-liner"]
    assert all(row["milliseconds"] > 0 and row["bytes_read_share"] < 0.9 for row in result["one_liner"]["rows"])


@pytest.mark.slow
@pytest.mark.by_hand
def test_start_up_is_timed_in_new_processes(checkpoint, tmp_path):
    rows = bench(tmp_path, checkpoint, "--only", "start-up")["start_up"]["rows"]
    assert [row["exact"] for row in rows] == [False, True]
    assert all(min(row["cold_seconds"], row["second_process_seconds"]) > 0 for row in rows)


def test_exact_mode_takes_a_batch_of_a_checkpoints_prompts(checkpoint, tmp_path, rounds):
    arguments = ["--only", "exact", "--new-tokens", "16", "--context", "300", "--batch", "2", "--tasks", "quote"]
    (trial,) = bench(tmp_path, checkpoint, *arguments)["exact"]["rows"]
    assert (trial["task"], trial["batch"]) == ("quote", 2) and trial["acceptance_rate"] > 0


def test_whole_replies_are_timed_and_scored_in_each_mode(checkpoint, tmp_path, capsys, rounds):
    Path(checkpoint, "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    (path := tmp_path / "own.jsonl").write_text(json.dumps({"document": "ab cd " * 70, "questions": ["a?", "b or c?"]}))
    arguments = ["--only", "replies", "--new-tokens", "16", "--selected", "16"]
    (row,) = bench(tmp_path, checkpoint, *arguments, "--prompts", str(path))["replies"]["rows"]
    plain, drafts, exact = row["modes"].values()
    assert row["task"] == "own" and all(each["tokens_by_prompt"] == [15, 15] for each in (plain, drafts, exact))
    assert exact["kl"] < 1e-8 < min(plain["kl"], drafts["kl"]) and drafts["kl_slow_share"] < 1
    assert plain["tokens_per_round"] is None and exact["tokens_per_round"] > 1 and row["tuned_dense_milliseconds"] > 0
    assert "Sampled replies" in capsys.readouterr().out

    (row,) = bench(tmp_path, checkpoint, *arguments, "--context", "130", "--tasks", "code", "--greedy")["replies"][
        "rows"
    ]
    assert list(row["modes"]) == ["exact"] and row["prompts"] == 8 and abs(row["context"] - 130) < 3


def test_a_preset_that_skips_nothing_says_so_and_shows_no_fidelity(checkpoint, tmp_path, capsys):
    arguments = ["--only", "presets", "--sizes", "1x120", "--steps", "4", "--tasks", "code"]
    bench(tmp_path, checkpoint, *arguments, "--policies", "default,paper")
    printed = capsys.readouterr().out
    assert "Nothing was skipped by: default." in printed and "0.0000" not in printed


def test_prefill_is_timed_beside_dense_and_random_weights_can_be_held_to_a_share(tmp_path, capsys, monkeypatch):
    shrink_prefill(monkeypatch, chunk=64)
    arguments = ["--only", "prefill", "--sizes", "1x100,1x2000", "--prefill", "sampled", "--policies", "default"]
    short, long = bench(tmp_path, "tiny", *arguments, "--layers", "2", "--prefill-share", "0.7")["prefill"]["rows"]
    assert [each["prefill_read_share"] for each in (*short["policies"].values(), long["policies"]["dense"])] == [1] * 3
    sampled = long["policies"]["default"]
    assert 0.7 <= sampled["prefill_read_share"] < 0.73 and min(sampled["seconds"], sampled["attention_seconds"]) > 0
    assert f"{sampled['prefill_read_share']:.1%}" in capsys.readouterr().out


def test_a_presets_fidelity_includes_its_own_prefill_in_bench_and_in_eval(checkpoint, tmp_path, monkeypatch):
    shrink_prefill(monkeypatch)
    flags = ["--tasks", "table", "--steps", "6", "--samples", "1", "--prefill", "sampled", "--prefill-limit", "1"]
    arguments = [*flags, "--sizes", "1x600", "--policies", "default"]
    policies = bench(tmp_path, checkpoint, *arguments)["presets"]["rows"][0]["policies"]
    flags += ["--context", "600", "--presets", "default", "--baselines", "paper", "--no-timing", *QUICK]
    assert main(["eval", checkpoint, *flags, "--json", str(tmp_path / "eval.json")]) == 0
    trials = {each["policy"]: each for each in json.loads((tmp_path / "eval.json").read_text())["trials"]}
    assert trials["custom"]["prefill_read_share"] < trials["default"]["prefill_read_share"]
    assert trials["paper, equal read"]["prefill_read_share"] == 1 and trials["custom"]["prefill_read_share"] < 0.95
    assert trials["custom"]["kl"] == pytest.approx(policies["custom"]["tasks"]["table"]["kl"], rel=0.01)
    assert trials["custom"]["kl"] != pytest.approx(trials["default"]["kl"], rel=0.01)
