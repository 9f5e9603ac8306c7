"""What programs that follow the released docs rely on. Loosen a test only with its upgrade step in the changelog."""

import dataclasses
import inspect
import re

import pytest
import torch
import transformers
from programs import (
    CHANGES,
    DEVICE,
    FIXTURES,
    SMALL,
    forced_logits,
    greedy_logits,
    load_model,
    prompts,
)
from safetensors.torch import load_file

import sfi_compile
from sfi_compile.cli import main

EAGER = {"compiler": "eager"}
FULL = {"return_dict_in_generate": True, "output_logits": True}
SHARED_FLAGS = (
    "--device --dtype --preset --sink --recent --selected --max-interval --min-interval --trigger "
    "--tolerance --selector --layout --dense-layers --compiler"
)
OWN_FLAGS = {
    "demo": "--max-new-tokens --exact",
    "generate": "--max-new-tokens --exact --raw",
    "bench": "--only --batch --context --sizes --new-tokens --plot --layers --steps --text --json --samples --code",
    "eval": "--text --code --tasks --context --steps --reasoning-tokens --samples --seed --also --json --plots",
}


def stored_logits():
    return load_file(FIXTURES / "logits.safetensors") | load_file(FIXTURES / "options.safetensors")


def assert_as_released(name, results):
    stored = stored_logits()
    torch.testing.assert_close(results["logits"], stored[f"{name}/logits"], rtol=0, atol=5e-4, msg=lambda m: name + m)
    torch.testing.assert_close(results["report"], stored[f"{name}/report"], msg=lambda m: name + m)


def test_the_paper_presets_logits():
    model, options = load_model(), {"preset": "paper"} | EAGER
    assert_as_released("one-liner/paper", forced_logits(model, options))
    assert_as_released("generate/paper", greedy_logits(model, options, 2600))


@pytest.mark.parametrize("options", [{}, {"preset": "fast"}], ids=["default", "fast"])
def test_the_sampling_presets_skip_positions_and_stay_near_dense(options):
    """Their draws are no part of the interface, so their logits are not pinned."""
    model, budget = load_model(), {"selected": 256, "recent": 128, "tolerance": 0.0001} | EAGER
    dense, ours, none = (
        forced_logits(model, options | budget | each) for each in ({"max_interval": 1}, {}, {"selected": 0})
    )
    kl, kl_with_no_sample = (
        torch.kl_div(each["logits"].log_softmax(-1), dense["logits"].log_softmax(-1), log_target=True).sum(-1).mean()
        for each in (ours, none)
    )
    assert 0 < kl < kl_with_no_sample / 5 and ours["report"][3] < 0.25 and dense["report"][3] == 1


def test_each_options_logits():
    model = load_model()
    for name, change in CHANGES.items():
        assert_as_released(f"option/{name}", greedy_logits(model, SMALL | change, 80))
    for tokenizer in (str(FIXTURES / "model"), transformers.AutoTokenizer.from_pretrained(FIXTURES / "model")):
        config = sfi_compile.Config(**SMALL, tokenizer=tokenizer, strict=True)
        assert_as_released("option/none", greedy_logits(model, config, 80))


def test_the_stored_logits_tell_the_settings_apart():
    stored = stored_logits()
    pairs = [("option/none", f"option/{name}") for name in CHANGES if name not in ("none", "layout")]
    for first, second in pairs:
        assert (stored[f"{first}/logits"] - stored[f"{second}/logits"]).abs().max() > 5e-3, second
        assert stored[f"{first}/report"][3] < 1


def test_names_and_signatures():
    names = "Config PaperSelector Report SFIWarning SlowStep generate load_cache passes report save_cache"
    assert set(names.split()) <= set(sfi_compile.__all__) <= set(dir(sfi_compile))
    assert issubclass(sfi_compile.SFIWarning, UserWarning)
    required = inspect.Parameter.empty
    generate = {"model": required, "input_ids": required, "attention_mask": None, "max_new_tokens": None}
    for function, released in (
        (sfi_compile.generate, {**generate, "options": None}),
        (sfi_compile.passes.rewrite_attention, {"gm": required, "config": None}),
    ):
        first = list(inspect.signature(function).parameters.values())[: len(released)]
        assert [each.name for each in first] == list(released)
        assert all(released[each.name] in (required, each.default) for each in first)
        assert {each.kind for each in first} == {inspect.Parameter.POSITIONAL_OR_KEYWORD}


def test_defaults():
    shared = {"sink": 4, "recent": 256, "tolerance": 0.0001, "tokenizer": None, "boundary_ids": None}
    shared |= {"dense_layers": (), "compiler": "auto", "strict": False}
    paper = {"trigger": "boundary", "selector": "paper", "layout": "packed", "max_interval": 32, "min_interval": 4}
    for made, released in (
        (sfi_compile.Config(), {**shared, "preset": "default", "selected": 3072}),
        (sfi_compile.Config(preset="fast"), {**shared, "selected": 1536}),
        (sfi_compile.Config(preset="paper"), {**shared, **paper, "selected": 2048}),
        (sfi_compile.PaperSelector(), {"alpha": 0.5, "lambda_clip": 0.02, "alpha_soft": 0.5, "alpha_cross": 0.35}),
    ):
        assert {name: getattr(made, name) for name in released} == released
        assert dataclasses.replace(made, **released) == made
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(made, next(iter(released)), 1)
    assert {"logits", "key_norms", "candidates", "slow"} <= {
        each.name for each in dataclasses.fields(sfi_compile.SlowStep)
    }


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes_are_taken_and_bad_options_refused_at_once(mode):
    model = torch.nn.Linear(2, 2)
    assert isinstance(torch.compile(model, backend="sfi", mode=mode), torch.nn.Module)
    assert sfi_compile.Config(compiler="inductor").compiler == "inductor"
    with pytest.raises(ValueError, match="selected"):
        torch.compile(model, backend="sfi", options={"selcted": 1})


def test_every_keyword_of_generate():
    model, (ids, mask) = load_model(), prompts(30)

    def run(**keywords):
        return sfi_compile.generate(model, input_ids=ids, attention_mask=mask, options=EAGER, **keywords)

    free = run(max_new_tokens=8)
    ends = {"eos_token_id": free[:, 32].tolist(), "pad_token_id": 95, "bos_token_id": 1, "max_new_tokens": 8}
    for keywords in (
        {"max_length": 35, "num_beams": 1, "use_cache": True},
        ends,
        {**ends, "min_new_tokens": 5},
        {**ends, "min_length": 35},
        {"max_new_tokens": 8, "repetition_penalty": 1.7},
        {"generation_config": transformers.GenerationConfig(max_new_tokens=3)},
    ):
        assert torch.equal(run(**keywords), model.generate(ids, attention_mask=mask, **keywords)), keywords

    sampled = {"max_new_tokens": 8, "do_sample": True, "seed": 1}
    assert torch.equal(run(**sampled), run(**sampled)) and not torch.equal(run(**sampled), free)
    for narrowing in ({"temperature": 1e-6}, {"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}):
        assert torch.equal(run(**sampled, **narrowing), free), narrowing
    with pytest.raises(ValueError, match="no_such_setting"):
        run(no_such_setting=1)


@pytest.mark.parametrize("exact", [False, True])
def test_the_result_its_cache_a_streamer_and_the_report(exact):
    model, (ids, _) = load_model(), prompts(30)
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "model")
    streamer, options = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True), SMALL if exact else {}
    keywords = {"max_new_tokens": 6, "options": options | EAGER, "exact": exact, **FULL}
    with sfi_compile.report() as report:
        first = sfi_compile.generate(model, ids[:1], streamer=streamer, **keywords)
    assert "".join(streamer) == tokenizer.decode(first.sequences[0, 30:])
    assert [(each.shape, each.dtype) for each in first.logits] == [((1, 96), torch.float32)] * 6
    assert first.cache is first.past_key_values
    assert isinstance(report, sfi_compile.Report) and "slow share" in str(report)
    assert (report.rewritten, report.skipped) == (2, {}) and report.steps > 0
    assert 0 < report.slow_share <= 1 and report.kv_read_share > 0
    assert report.tokens_per_round >= 1 if exact else report.tokens_per_round is report.acceptance_rate is None

    for name in ("cache", "past_key_values"):
        second = sfi_compile.generate(model, first.sequences, **{name: first.cache}, **keywords)
        dense = model.generate(first.sequences, max_new_tokens=6, **FULL)
        torch.testing.assert_close(second.logits, dense.logits, rtol=0, atol=5e-4)


def test_the_pass():
    model, (ids, _), results = load_model(), prompts(30), []

    def backend(gm, example_inputs):
        code = gm.code
        results.append(sfi_compile.passes.rewrite_attention(gm, sfi_compile.Config(boundary_ids=[1], dense_layers=[0])))
        assert gm.code == code and results[-1].graph_module is not gm
        return results[-1].bind()

    cache = transformers.StaticCache(config=model.config, max_cache_len=40)
    model(ids[:, :-1], past_key_values=cache)
    with sfi_compile.report() as report:
        logits = torch.compile(model, backend=backend)(ids[:, -1:].clone(), past_key_values=cache).logits
    torch.testing.assert_close(logits[:, -1], model(ids).logits[:, -1], rtol=0, atol=5e-4)
    (result,) = results
    assert isinstance(result, sfi_compile.passes.RewriteResult)
    assert isinstance(result.graph_module, torch.fx.GraphModule)
    assert result.rewritten == report.rewritten == 1 and list(result.skipped) == ["model.layers.0.self_attn"]
    assert result.skipped == report.skipped


@pytest.mark.parametrize("command", OWN_FLAGS)
def test_a_command_has_its_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(f"{SHARED_FLAGS} {OWN_FLAGS[command]}".split()) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_the_generate_command_with_every_flag(tmp_path, capsys):
    (tmp_path / "prompt.txt").write_text("One. Two! " * 6, encoding="utf-16")
    command = ["generate", str(FIXTURES / "model"), str(tmp_path / "prompt.txt"), "--raw", "--max-new-tokens", "9"]
    flags = (
        f"--device {DEVICE} --dtype float32 --preset paper --sink 2 --recent 6 --selected 12 --max-interval 4 "
        "--min-interval 2 --trigger interval --selector programs:newest_first "
        "--layout indexed --dense-layers 0 --compiler eager"
    )
    assert main(command + flags.split()) == 0
    printed = capsys.readouterr().out
    assert printed.count("•") == 2 and re.search(r"layers rewritten +1\b.*slow share +25.0%", printed, re.DOTALL)
    assert main([*command, *flags.split(), "--exact"]) == 0 and "tokens a round" in capsys.readouterr().out
    assert main([*command, "--preset", "papr"]) == 2
