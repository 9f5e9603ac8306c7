"""The verdict of `sfi eval`, its exit status, and the models that it takes."""

import argparse
import json
import subprocess
import sys

import pytest
import torch
from decoding import character_tokenizer, save_checkpoint, tiny_model
from shrinking import tiny

from sfi_compile import Config
from sfi_compile.cli import main
from sfi_compile.evaluation import verdict
from sfi_compile.evaluation.inputs.plan import Plan
from sfi_compile.evaluation.policies import Policy, policies_for
from sfi_compile.runtime.methods.sampled import Sampled

SIZE = "--dtype float32 --compiler eager --tasks prose --context 400 --steps 12 --samples 2 --presets none"
SMALL = "--selected 60 --recent 16"


def evaluate(model, tmp_path, flags):
    status = main(["eval", str(model), *f"{SIZE} {flags}".split(), "--json", str(tmp_path / "out.json")])
    return status, json.loads((tmp_path / "out.json").read_text())


def test_a_planted_bad_policy_turns_the_verdict_and_the_exit_status(tmp_path, capsys, monkeypatch):
    model = save_checkpoint(tmp_path / "model", positions=1000, initializer_range=0.05)
    flags = f"{SMALL} --samples 8 --steps 32 --max-kl 0.005 --no-timing --baselines none"
    status, results = evaluate(model, tmp_path, flags)
    (good,) = results["verdict"]["policies"]
    assert (status, good["outcome"], results["verdict"]["suggested"]["policy"]) == (0, "within", "default")
    assert good["kl"] > 1e-6 and good["skipping_trials"] == 8
    printed = capsys.readouterr().out
    assert "default: within the bound." in printed and printed.endswith(
        "Suggested: default. Its speed was not measured.\n"
    )

    attend = Sampled.attend
    monkeypatch.setattr(Sampled, "attend", lambda *arguments: attend(*arguments).flip(1))
    status, results = evaluate(model, tmp_path, flags)
    (bad,) = results["verdict"]["policies"]
    assert (status, bad["outcome"], results["verdict"]["suggested"]) == (1, "over", None)
    printed = capsys.readouterr().out
    assert "default: OVER the bound." in printed and "or exact mode" in printed.splitlines()[-1]
    assert evaluate(model, tmp_path, flags.replace("--max-kl 0.005", ""))[0] == 0


def test_each_preset_gets_its_error_beside_the_yardsticks_and_its_costs(checkpoint, tmp_path, capsys):
    _, results = evaluate(checkpoint, tmp_path, f"{SMALL} --presets default,fast,paper --batch 2")
    timing, rows = results["timing"], results["verdict"]["policies"]
    assert [row["policy"] for row in timing["policies"]] == ["dense", "default", "fast", "paper"]
    assert (timing["batch"], timing["contexts"][0], timing["baseline"]) == (2, 400, "tuned dense")
    dense, default, *_ = timing["policies"]
    assert 2 * 2 * 2 * 32 * 4 * 400 <= dense["cache_bytes"] < default["cache_bytes"]
    means = {row["policy"]: row["kl"]["mean"] for row in results["summary"]}
    printed = capsys.readouterr().out
    for row, timed in zip(rows, timing["policies"][1:], strict=True):
        expected = [means[name] for name in (row["policy"], "rounding floor", "FP8 cache")]
        assert [row["kl"], row["floor_kl"], row["fp8_kl"]] == pytest.approx(expected)
        assert "KL from dense is {:.4f}. The floor is {:.4f}, and an FP8 cache has {:.4f}.".format(*expected) in printed
        assert f"first token takes {timed['first_token_seconds']:.2f} s" in printed
        assert f"takes {timed['milliseconds'][0]:.2f} ms (tuned dense: {dense['milliseconds'][0]:.2f} ms)" in printed


@pytest.mark.parametrize(
    ("flags", "advice"), [("", "Raise --context"), (f"{SMALL} --dense-layers 0,1", "listed in dense_layers")]
)
def test_a_run_that_skips_nothing_says_so_and_does_not_pass(flags, advice, checkpoint, tmp_path, capsys):
    status, results = evaluate(checkpoint, tmp_path, f"{flags} --max-kl 1 --no-timing --baselines none")
    assert (status, results["verdict"]["policies"][0]["outcome"]) == (1, "skips nothing")
    printed = capsys.readouterr().out
    assert "default: it skipped nothing" in printed and advice in printed and "No suggestion" in printed


def judged(kls, milliseconds=None, steps=200, skips=True):
    """From each preset's KL above a floor of 0.01, in each trial, and its times at 32K, 16K and 8K."""
    policies = policies_for([{}], list(kls))
    trials = []
    for number in range(len(kls["default"])):
        usual = {"task": "table", "steps": steps, "skips": skips is True or skips[number]}
        trials.append(Policy("rounding floor").label | usual | {"kl": 0.01})
        for each in policies:
            above = kls[each.name][number]
            trials.append(each.label | usual | {"kl": 0.01 + above, "kl_above_floor": above})
    results = {"trials": trials, "dense_layers": {}, "rewritten_layers": 2}
    if milliseconds:
        costs = {"first_token_seconds": 1, "cache_bytes": 1}
        timed = [
            each.label | costs | {"milliseconds": milliseconds[each.name]} for each in (Policy("dense"), *policies)
        ]
        results["timing"] = {"batch": 4, "contexts": [32000, 16000, 8000], "baseline": "dense", "policies": timed}
    results["verdict"] = verdict.judge(results, policies, verdict.BOUND)
    return results["verdict"], verdict.text(results)


@pytest.mark.parametrize(
    ("kls", "steps", "outcome"),
    [
        ([0.001, 0.0012, 0.0011], 200, "within"),  # though the KL itself is above the bound
        ([0.001, 0.0012, 0.0011], 20, "too small"),
        ([0.001], 1000, "too small"),
        ([0.0, 0.008], 200, "too small"),
        ([0.002, 0.009], 200, "over"),
    ],
)
def test_outcomes(kls, steps, outcome):
    result, text = judged({"default": kls}, steps=steps)
    assert result["policies"][0]["outcome"] == outcome
    assert ("too small to tell" in text) == (outcome == "too small") == text.endswith("this run cannot tell.")


def test_short_prompts_do_not_hide_the_error_on_long_ones():
    result, text = judged({"default": [0.1] + [0] * 99}, skips=[True] + [False] * 99)
    assert result["policies"][0]["outcome"] == "over" and "in 1 of 100 trials" in text


@pytest.mark.parametrize(
    ("default", "fast", "pays_from", "suggested"),
    [
        ([5, 5, 5], [4.9, 4.9, 4.9], 16000, "default"),
        ([5, 5, 5], [4, 4, 4], 16000, "fast"),
        ([5, 7, 4], [4.9, 7, 7], 32000, "default"),
        ([9.5, 9, 9], [9.5, 9, 9], None, "dense"),
    ],
)
def test_the_suggestion_is_within_the_bound_and_pays(default, fast, pays_from, suggested):
    kls = {"default": [0.001] * 2, "fast": [0.002] * 2, "paper": [1.0] * 2}
    result, text = judged(kls, {"dense": [10, 7, 5], "default": default, "fast": fast, "paper": [1, 1, 1]})
    assert result["policies"][0]["pays_from"] == pays_from
    assert text.splitlines()[-1].startswith(f"Suggested: {suggested}")


def test_the_chosen_preset_comes_first():
    assert [each.name for each in policies_for([{"preset": "fast"}], ["default", "fast"])] == ["fast", "default"]
    (dense,) = policies_for([{"preset": "dense"}], [])
    assert (dense.name, dense.decoding) == ("custom", Config(preset="dense"))


def saved(model, folder):
    model.save_pretrained(folder)
    character_tokenizer().save_pretrained(folder)
    return folder


def assert_scored(results, way_in="generate"):
    dense, floor, fp8, ours = results["trials"][:4]
    assert results["way_in"] == way_in and dense["kl"] == 0 and floor["kl"] < 1e-7 < fp8["kl"]
    assert ours["skips"] and ours["kl"] > 1e-7 and ours["kv_read_share"] < ours["bytes_read_share"] < 1


def test_a_model_with_sliding_windows(tmp_path):
    kinds = ["sliding_attention", "full_attention"]
    model = saved(tiny_model("gemma3_text", sliding_window=24, layer_types=kinds), tmp_path / "model")
    _, results = evaluate(model, tmp_path, f"{SMALL} --tasks prose,quote")
    assert_scored(results)
    assert results["rewritten_layers"] == len(results["dense_layers"]) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sfi_compile.SFIWarning")
@pytest.mark.parametrize("family", ["qwen3_next", "qwen2_vl", "deepseek_v3"])
def test_recurrent_layers_a_model_for_images_and_latent_attention(family, tmp_path):
    _, results = evaluate(saved(tiny(family), tmp_path / "model"), tmp_path, f"{SMALL} --tasks prose,quote")
    if family == "deepseek_v3":
        assert results["verdict"]["policies"][0]["outcome"] == "skips nothing"
    else:
        assert_scored(results)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:SFI runs this model without CUDA graphs")  # Bloom makes its slopes on the host
def test_a_model_that_generate_refuses_runs_on_the_backend(tmp_path, capsys):
    _, results = evaluate(saved(tiny_model("bloom"), tmp_path / "model"), tmp_path, f"{SMALL} --tasks prose,quote")
    assert_scored(results, "torch.compile")
    printed = capsys.readouterr()
    assert "so torch.compile does" in printed.err and "(the dense preset: " in printed.out


def test_a_batch_that_can_never_fit_is_refused_before_the_scoring(checkpoint, capsys):
    assert main(["eval", checkpoint, *SIZE.split(), "--batch", str(10**9)]) == 2
    printed = capsys.readouterr().err
    assert "with a --batch of 1,000,000,000 × 400" in printed and "Scored" not in printed


def test_a_model_with_no_attention_gets_one_line(tmp_path, capsys):
    assert main(["eval", str(saved(tiny("mamba"), tmp_path)), *SIZE.split()]) == 2
    assert "Cannot evaluate this model: it caches no K and V" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("kind", ["lora", pytest.param("prompt", marks=pytest.mark.slow)])
def test_a_peft_folder(kind, checkpoint, tmp_path):
    import peft
    import transformers

    configs = {
        "lora": peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=200),
    }
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), configs[kind]).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    if kind == "lora":  # as some trainers do
        adapted.config.save_pretrained(tmp_path / "adapter")
    (tmp_path / "text").write_text("".join(chr(97 + n * n % 23) for n in range(413)))
    _, results = evaluate(tmp_path / "adapter", tmp_path, f"{SMALL} --no-timing --text {tmp_path / 'text'}")
    assert_scored(results)
    flags = argparse.Namespace(
        seed=0, text=str(tmp_path / "text"), code=None, tasks="prose", context=400, steps=12, samples=1
    )
    ((document, trial),) = Plan(flags, adapted.config, character_tokenizer(), [Config()]).cases
    ids = torch.tensor([document.tokens + trial.reply])
    loss = torch.nn.functional.cross_entropy(adapted(input_ids=ids).logits[0, -14:-1], ids[0, -13:])
    assert results["trials"][0]["nll"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("content", "message"), [("{", "no base_model"), ('{"base_model_name_or_path": "./x"}', "./x")]
)
def test_a_bad_adapter_is_named(content, message, tmp_path, capsys):
    (tmp_path / "adapter_config.json").write_text(content)
    assert main(["eval", str(tmp_path)]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_a_redirected_log_has_no_progress_bars(checkpoint):
    command = [sys.executable, "-m", "sfi_compile.cli", "eval", checkpoint, *f"{SIZE} {SMALL} --no-timing".split()]
    log = subprocess.run(command, capture_output=True, check=True).stderr
    assert b"Scored 2 of 2 trials." in log and b"\r" not in log and b"%|" not in log
