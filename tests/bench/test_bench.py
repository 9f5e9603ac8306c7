"""What `sfi bench` reports. How fast anything is, no test asserts."""

import dataclasses
import json

import pytest
import torch
from decoding import QUICK

from sfi_compile.bench import loops, models, sweep
from sfi_compile.bench.exact import projection
from sfi_compile.bench.pacing import Pacer
from sfi_compile.bench.presets import fidelity
from sfi_compile.cli import main


def bench(tmp_path, *arguments):
    assert main(["bench", *arguments, *QUICK, "--json", str(tmp_path / "out.json")]) == 0
    return json.loads((tmp_path / "out.json").read_text())


@pytest.fixture(autouse=True)
def tiny_shapes(monkeypatch):
    monkeypatch.setitem(models.SHAPES, "tiny", ("llama", (3, 48, 64, 6, 3), 32, 4096))


@pytest.mark.parametrize("random_weights", [True, False])
@pytest.mark.slow
def test_every_baseline_is_reported(random_weights, checkpoint, tmp_path, capsys):
    model = ["tiny", "--layers", "2", "--slow-share", "0.4", "--preset", "classic"] if random_weights else [checkpoint]
    results = bench(tmp_path, *model, "--batch", "2", "--context", "512", "--steps", "16", "--new-tokens", "40")
    assert (results["version"], results["random_weights"]) == (1, random_weights)
    kernels, steps, (row,) = results["kernels"], results["steps"], results["sweep"]["rows"]
    assert {kernels["baseline"], "fast, packed, 6.3% kept"} < {row["name"] for row in kernels["rows"]}
    names = ["SFI", "dense, SFI's kernel", "dense, unmasked SDPA", "transformers, static cache"]
    assert [row["name"] for row in steps["rows"]] == names and steps["baseline"] in names[1:3]
    assert steps["kv_read_share"] < 1 and row["kv_read_share"] < 1

    times = row["milliseconds"]
    assert all(times[name] > 0 for name in sweep.COLUMNS)
    assert times["tuned dense"] == min(times[name] for name in names[1:3])
    assert row["one_liner"]["milliseconds"] > 0 and results["sweep"]["generation"]["new_tokens"] == 40
    assert (tmp_path / "sfi-bench.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert ("seeded guard trips" in printed) == ("(random weights)" in printed) == random_weights
    if random_weights:
        for share in (steps["slow_share"], *row["slow_share"].values(), row["one_liner"]["slow_share"]):
            assert share == pytest.approx(0.4, abs=0.03)
        assert row["by_slow_share"][-1]["slow_share"] == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
def test_a_sweep_survives_a_baseline_without_memory_and_a_plot_without_a_place(tmp_path, capsys, monkeypatch):
    time_plain = loops.time_plain_generate

    def fail_at_first(workload, contexts, steps):
        if contexts == [100]:
            raise torch.OutOfMemoryError
        return time_plain(workload, contexts, steps)

    monkeypatch.setattr(loops, "time_plain_generate", fail_at_first)
    (tmp_path / "sfi-bench.png").mkdir()
    arguments = ["--only", "sweep", "--sizes", "2x100,2x8,2x4+80", "--steps", "4", "--new-tokens", "0"]
    rows = bench(tmp_path, "tiny", "--layers", "2", "--preset", "classic", *arguments)["sweep"]["rows"]
    assert [(row["context"], row["new_tokens"]) for row in rows] == [(100, 0), (8, 0), (4, 80)]
    assert [row["milliseconds"]["plain generate()"] is None for row in rows] == [True, False, False]
    assert [row["kv_read_share"] < 1 for row in rows] == [True, False, True]
    printed = capsys.readouterr()
    assert "no memory" in printed.out and "The plot is left out" in printed.err


@pytest.mark.slow
def test_exact_mode_is_projected_from_the_acceptance_at_the_same_kept_share(checkpoint, tmp_path, capsys):
    shared = ["--only", "exact", "--new-tokens", "16"]
    measured = bench(tmp_path, checkpoint, *shared, "--context", "200", "--also", "30,10")
    trials = measured["exact"]["trials"]
    assert [trial["task"] for trial in trials] == ["prose", "quote", "code"]
    assert [drafts["kept_share"] for drafts in trials[0]["drafts"]] == [0.11, 0.22]
    assert all(
        sum(trial["drafts"][0]["rounds_by_accepted"]) > 0 and trial["loop"]["tokens_per_round"] >= 1 for trial in trials
    )

    for trial, counts in ((trials[0], [1, 0, 0, 0, 0, 0, 0, 3]), (trials[2], [9, *[0] * 7])):
        trial["drafts"][0]["rounds_by_accepted"] = counts
    (tmp_path / "acceptance.json").write_text(json.dumps(measured))
    arguments = ["--layers", "2", "--sizes", "1x200,1x20", "--acceptance", str(tmp_path / "acceptance.json")]
    matching, other = bench(tmp_path, "tiny", *shared, *arguments)["exact"]["costs"]
    assert all(time > 0 for name, time in matching["milliseconds"].items() if name not in ("host", "select"))
    assert len(matching["projections"]) == 3 and not other["projections"]
    assert "A projection, not a measurement" in capsys.readouterr().out

    matching["milliseconds"] |= {"tuned dense": 12, "draft": 2, "verify 8": 10, "host": 1}
    prose, code, _ = projection.project(matching, projection.read_acceptance(str(tmp_path / "acceptance.json")))
    assert (prose["draft_steps"], prose["tokens_per_round"], prose["milliseconds"]) == (7, 6.25, 4)
    assert (code["draft_steps"], code["milliseconds"]) == (0, 12)


def test_the_presets_speed_and_fidelity_come_from_one_run(checkpoint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fidelity, "WINDOW", 4)
    arguments = ["--only", "presets", "--sizes", "2x600", "--steps", "6", "--tasks", "prose,quote,table"]
    (row,) = bench(tmp_path, checkpoint, *arguments)["presets"]["rows"]
    policies = row["policies"]
    assert (
        list(policies) == ["default", "fast", "classic", "paper", "FP8 cache"] and row["tuned_dense_milliseconds"] > 0
    )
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
    assert f"{policies['classic']['tasks']['quote']['kl']:.4f}" in capsys.readouterr().out

    # Another way in, another dense model and another loop give the same figures.
    flags = ["--tasks", "table", "--context", "600", "--steps", "6", "--samples", "1", "--baselines", "fp8", *QUICK]
    assert main(["eval", checkpoint, *flags, "--json", str(tmp_path / "eval.json")]) == 0
    _, fp8, default = json.loads((tmp_path / "eval.json").read_text())["trials"]
    assert default["kl"] == pytest.approx(policies["default"]["tasks"]["table"]["kl"], rel=0.01)
    assert fp8["kl"] == pytest.approx(policies["FP8 cache"]["tasks"]["table"]["kl"], rel=0.7)


def test_on_shapes_the_presets_get_only_their_speed(tmp_path):
    arguments = [
        "--only",
        "presets",
        "--sizes",
        "2x400,2x40",
        "--steps",
        "2",
        "--policies",
        "default",
        "--sketch-bits",
        "4",
    ]
    long, short = bench(tmp_path, "tiny", "--layers", "1", *arguments)["presets"]["rows"]
    assert list(long["policies"]) == ["default", "custom"] and "tasks" not in long["policies"]["default"]
    assert long["policies"]["default"]["bytes_read_share"] < long["policies"]["custom"]["bytes_read_share"] < 1
    assert short["policies"]["default"]["bytes_read_share"] == 1


@pytest.mark.gpu
def test_the_first_graphs_of_a_process_are_not_the_timed_ones(tmp_path, monkeypatch, replays):
    time_own_loop, earlier = loops.time_own_loop, []
    monkeypatch.setattr(loops, "time_own_loop", lambda *args: (earlier.append(len(replays)), time_own_loop(*args))[1])
    bench(tmp_path, "tiny", "--layers", "1", "--only", "presets", "--sizes", "1x40", "--steps", "2")
    assert earlier[0] > 0


def test_a_fast_first_timing_does_not_decide_a_close_comparison(tmp_path, monkeypatch):
    time_own_loop, first = loops.time_own_loop, [3.0]

    def with_made_up_time(loop, text, config, pacer, sdpa=False):
        timing = time_own_loop(loop, text, config, pacer, sdpa)
        if pacer.calls == Pacer(1, text.device).calls:  # a warm-up
            return timing
        usual = 6.0 if sdpa else 4.0 if config.max_interval == 1 else 5.0
        return dataclasses.replace(timing, milliseconds=first.pop() if first else usual)

    monkeypatch.setattr(loops, "time_own_loop", with_made_up_time)
    arguments = ["--only", "presets", "--sizes", "1x40", "--steps", "2", "--policies", "default"]
    (row,) = bench(tmp_path, "tiny", "--layers", "1", *arguments)["presets"]["rows"]
    assert (row["tuned_dense_milliseconds"], row["policies"]["default"]["milliseconds"]) == (4, 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--policies fats", "Did you mean 'fast'"),
        ("--policies fp8", "must name a preset"),
        ("--tasks free", "Unknown task"),
        ("--sizes 1x990", "at most 1000"),
    ],
)
def test_bad_input_for_the_presets_is_named(arguments, message, checkpoint, capsys):
    assert main(["bench", checkpoint, "--only", "presets", "--tasks", "prose", *QUICK, *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("sizes", ["4", "0x1K", "4x1M", "4x1K,", "4x1K+"])
def test_a_bad_size_is_named(sizes, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--sizes", sizes])
    assert "--sizes: must be like 4x64K" in capsys.readouterr().err


def test_questions_share_their_document(tmp_path, capsys):
    arguments = ["--layers", "1", "--only", "questions", "--sizes", "3x3000", "--steps", "2"]
    one, three = bench(tmp_path, "tiny", *arguments)["questions"]["rows"]
    assert three["questions"] == 3 and min(one["reused_tokens"], three["reused_tokens"]) >= 3000
    assert three["cache_bytes"] < 1.2 * one["cache_bytes"] and three["bytes_read_share"] < 0.5
    assert "with a processor" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "billions"),
    [("gemma3-4b", 3.88), ("qwen3-30b-a3b", 30.5), ("deepseek-v2-lite", 15.7), ("deepseek-v3", 671)],
)
def test_shapes_have_their_models_size(name, billions):
    model = models.ModelSource.of(name, None).load(torch.device("meta"), torch.bfloat16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.003)


def test_8_bit_variants_are_scored_against_the_16_bit_dense_model(checkpoint, tmp_path, capsys):
    pytest.importorskip("torchao")
    arguments = ["--only", "presets", "--sizes", "1x600", "--steps", "4", "--tasks", "prose", "--policies", "default"]
    rows = bench(tmp_path, checkpoint, *arguments, "--eight-bit", "int8-weights,fp8-cache")["presets"]["rows"]
    assert [row["eight_bit"] for row in rows] == [None, "int8-weights", "fp8-cache"]
    assert "dense" not in rows[0]["policies"] and "1 × 600, fp8-cache" in capsys.readouterr().out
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


def test_exact_mode_takes_a_batch_of_a_checkpoints_prompts(checkpoint, tmp_path):
    arguments = ["--only", "exact", "--new-tokens", "16", "--context", "300", "--batch", "2", "--tasks", "quote"]
    (trial,) = bench(tmp_path, checkpoint, *arguments)["exact"]["trials"]
    assert (trial["task"], trial["batch"]) == ("quote", 2) and sum(trial["drafts"][0]["rounds_by_accepted"]) > 1


def test_a_preset_that_skips_nothing_says_so_and_shows_no_fidelity(checkpoint, tmp_path, capsys):
    arguments = ["--only", "presets", "--sizes", "1x120", "--steps", "4", "--tasks", "code"]
    bench(tmp_path, checkpoint, *arguments, "--policies", "default,classic")
    printed = capsys.readouterr().out
    assert "Nothing was skipped by: default." in printed and "0.0000" not in printed
