"""Several tokens a row: vLLM's drafts and short turns under sampled attention, and exact mode."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from decoding import character_tokenizer, save_checkpoint
from prefilling import shrink_prefill
from safetensors.torch import load_file, save_file
from serving import DENSE, PAPER, SAMPLED, assert_same, engine, forced, gap, prepare_environment, prompt_of

import sfi_compile
from sfi_compile.integrations.vllm import EXACT
from sfi_compile.integrations.vllm.drafts import Costs, Planner

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning")]
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 1}
SOFT = {"head_dim": 64, "initializer_range": 0.06}
K6 = {"kv_cache_dtype": "k6v6", "block_size": 128}
CHEAP = Costs(weights=1, sampled=1, sketch=0, dense=0)
ROOMY = {"max_num_batched_tokens": 384}


@pytest.fixture(scope="module")
def soft(tmp_path_factory):
    """Its attention is so even that a small sample often gives the dense model's token."""
    torch.manual_seed(0)
    return save_checkpoint(tmp_path_factory.mktemp("soft"), 512, "llama", **SOFT)


def eagle_for(folder, own):
    """One layer with random weights, which reads the model's hidden states."""
    config = json.loads((Path(folder) / "config.json").read_text()) | {"num_hidden_layers": 1}
    weights = {name.removeprefix("model."): each for name, each in load_file(f"{folder}/model.safetensors").items()}
    weights = {name: each for name, each in weights.items() if name.startswith("layers.0") and "input_" not in name}
    (own / "config.json").write_text(json.dumps(config))
    save_file(weights | {"fc.weight": torch.eye(config["hidden_size"]).repeat(1, 2)}, own / "model.safetensors")
    return str(own)


def with_mtp(folder):
    """MiMo, which is Qwen2 with one more layer that drafts."""
    save_checkpoint(folder, 512, "qwen2", hidden_size=128, initializer_range=0.04)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["MiMoForCausalLM"], "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    weights = load_file(folder / "model.safetensors")
    own = {name.partition("layers.0.")[2]: each.clone() for name, each in weights.items() if ".layers.0." in name}
    own |= {f"{name}_layernorm.weight": torch.ones(128) for name in ("token", "hidden", "final")}
    own["input_proj.weight"] = torch.eye(128).repeat(1, 2)
    weights |= {f"model.mtp_layers.0.{name}": each for name, each in own.items()}
    save_file(weights, folder / "model.safetensors")
    return str(folder)


@pytest.mark.vllm
@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle", "mtp"])
def test_drafts_are_verified_through_sfi(soft, tmp_path, logged, method):
    model = {"draft_model": soft, "eagle": eagle_for(soft, tmp_path)}.get(method)
    drafts = NGRAM if method == "ngram" else {"method": method, "model": model, "num_speculative_tokens": 3}
    soft = with_mtp(tmp_path / "mtp") if method == "mtp" else soft
    short, long = prompt_of(60), prompt_of(200)
    with engine(soft, SAMPLED, speculative_config=drafts, **ROOMY) as served, sfi_compile.report() as report:
        covered, sparse, asked = served.finish(served.add(short, 7), served.add(long, 7), served.add(long, 7, **DENSE))
    assert_same(covered, forced(soft, short, covered))
    assert_same(asked, forced(soft, long, asked))
    assert 0.005 < gap(sparse, forced(soft, long, sparse)) < 1 and report.kv_read_share < 0.95
    assert any("verifies drafts of up to 3 tokens with sampled attention" in line for line in logged)


@pytest.mark.vllm
@pytest.mark.parametrize("settings", [{}, K6], ids=["plain", "k6v6"])
def test_a_verified_row_is_the_same_beside_prefills_and_drafts_of_other_lengths(soft, settings):
    """vLLM cuts a draft at the model's limit, and sorts a prompt that is as long as a draft among the drafts."""
    prompt, limits = prompt_of(200), {"max_model_len": 256, "max_num_batched_tokens": 256}
    with engine(soft, SAMPLED, speculative_config=NGRAM, **limits, **settings) as served:
        alone = served.answer(prompt, 8)
        served.step_until(name := served.add(prompt, 8), 1)
        others = [prompt_of(250), prompt_of(4), prompt_of(1)]
        beside, *rest = served.finish(name, *(served.add(each, 6) for each in others))
    assert_same(beside, alone)
    assert gap(alone, forced(soft, prompt, alone)) > 0.02
    for other, answer, bound in zip(others, rest, (1, 5e-4, 5e-4), strict=True):
        assert gap(answer, forced(soft, other, answer)) < bound


@pytest.mark.vllm
def test_drafts_may_shorten_as_the_batch_grows(soft):
    drafts = NGRAM | {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 2, 1], [3, 4, 0]]}
    prompts = [prompt_of(length) for length in (200, 30, 40)]
    with engine(soft, SAMPLED, speculative_config=drafts, **ROOMY) as served:
        answers = served.finish(*(served.add(*each) for each in zip(prompts, (12, 8, 4), strict=True)))
    long, *short = (gap(answer, forced(soft, prompt, answer)) for prompt, answer in zip(prompts, answers, strict=True))
    assert max(short) < 5e-4 and 0.005 < long < 1


@pytest.mark.vllm
def test_a_model_that_writes_blocks_which_are_not_causal_stays_dense(soft, logged, monkeypatch):
    prepare_environment()
    from sfi_compile.integrations.vllm.private import Engine

    diffusion = mock.Mock(**{"config.model_config.is_diffusion": True})
    monkeypatch.setattr(Engine, "oddity", Engine.oddity.fget(diffusion))
    with pytest.warns(sfi_compile.SFIWarning, match="not causal"), engine(soft, SAMPLED, **ROOMY) as served:
        answer = served.answer(prompt := prompt_of(170), 2)
    assert_same(answer, forced(soft, prompt, answer))


@pytest.mark.vllm
def test_the_papers_method_verifies_densely_and_the_log_says_so(soft, logged):
    with engine(soft, PAPER, speculative_config=NGRAM) as served:
        answer = served.answer(prompt := prompt_of(60), 8)
    assert_same(answer, forced(soft, prompt, answer))
    assert any("verified densely" in line for line in logged)


@pytest.mark.vllm
@pytest.mark.parametrize("settings", [{}, K6], ids=["plain", "k6v6"])
@pytest.mark.parametrize("selected", [2, 6], ids=["small", "large"])
def test_a_short_turn_on_a_long_cached_prefix_is_sampled(soft, monkeypatch, settings, selected):
    shrink_prefill(monkeypatch)
    options = {"selected": selected, "recent": 128, "prefill": "sampled", "prefill_limit": 0}
    start, noise = prompt_of(256), 0.02 if settings else 5e-4
    with engine(soft, options, **ROOMY, **settings) as served:
        served.answer(start + [0], 1, salt="same")
        prompts = [start + prompt_of(count) for count in (2, 16, 17)]
        with sfi_compile.report() as report:
            answers = served.finish(*(served.add(prompt, 1, salt="same") for prompt in prompts))
        alone = served.answer(prompts[0], 3, salt="same")
    gaps = [gap(answer, forced(soft, prompt, answer)) for prompt, answer in zip(prompts, answers, strict=True)]
    assert [each.cached for each in answers] == [256] * 3 and report.steps == 1 and report.kv_read_share < 0.7
    assert gaps[2] < noise < min(gaps[:2]) and max(gaps) < 2.6 / selected**0.5, gaps
    torch.testing.assert_close(alone.logprobs[:1], answers[0].logprobs, rtol=0, atol=5e-4)
    assert gap(alone, forced(soft, prompts[0], alone)) < 4 / selected**0.5  # its later tokens are lone ones


@pytest.mark.vllm
def test_by_default_turns_are_sampled_from_the_prefix_that_the_manual_gives(tmp_path):
    prepare_environment()
    from sfi_compile.integrations.vllm.backend import layers_in

    with engine(save_checkpoint(tmp_path, 8192, "llama"), {}, kv_cache_memory_bytes=2**24) as served:
        assert round(layers_in(served.core.vllm_config).most_turn_read_whole, -2) == 58_500


@pytest.fixture
def plans(monkeypatch):
    """Has drafts pay on a tiny model, and collects each step's lengths."""
    prepare_environment()
    monkeypatch.setattr("sfi_compile.integrations.vllm.engine_core._costs", lambda worker: CHEAP)
    monkeypatch.setattr("sfi_compile.integrations.vllm.drafts._SAMPLED_SLOWNESS", 0.4)
    made, plan = [], Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda *given: (made.append(own := plan(*given)), own)[1])
    return made


@pytest.mark.vllm
@pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])
def test_exact_mode_gives_the_tokens_and_logprobs_of_plain_vllm_greedy_or_seeded(soft, plans, is_async):
    penalised = {"temperature": 0.2, "seed": 3, "repetition_penalty": 1.3, "presence_penalty": 0.5}
    requests = [(200, {}), (230, {"temperature": 0.8, "seed": 1}), (30, {"temperature": 1.0, "seed": 2}), (247, {})]
    requests += [(190, penalised), (180, {"temperature": 0.5, "top_k": 9, "top_p": 0.8, "seed": 4}), (170, DENSE)]
    settings, runs = {"max_model_len": 256, "async_scheduling": is_async}, []
    exact = {"speculative_config": EXACT | {"num_speculative_tokens": 4}}
    for options, own in ((None, {}), (SAMPLED | {"preset": "fast"}, exact))[0 if is_async else 1 :]:
        with engine(soft, options, **settings, **own) as served, sfi_compile.report() as report:
            names = [served.add(prompt_of(length), 9, **each) for length, each in requests[: 7 if is_async else 2]]
            runs.append(served.finish(*names))
    for (length, _), ours, *plain in zip(requests, *reversed(runs), strict=False):
        assert_same(ours, plain[0] if plain else forced(soft, prompt_of(length), ours))
    assert report.kv_read_share < 0.8 and report.slow_share == 0
    assert any(len(set(lengths.values())) > 1 for _, lengths in plans)


@pytest.mark.vllm
def test_exact_mode_takes_fewer_rounds_than_tokens_beside_a_window(tmp_path, plans, logged):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    folder, prompt = save_checkpoint(tmp_path, 512, "gemma2", **layers, **SOFT), prompt_of(205)
    with engine(folder, {"selected": 24, "recent": 128}, speculative_config=EXACT) as served:
        answer, rounds = served.answer(prompt, 24, salt="same"), len(plans)
        later = served.answer(longer := prompt + answer.tokens, 2, salt="same")
    assert_same(answer, forced(folder, prompt, answer), 2e-3)
    assert_same(later, forced(folder, longer, later), 2e-3)
    assert rounds < 14 and later.cached >= 192 and any("exact mode" in line for line in logged)


@pytest.mark.vllm
def test_exact_mode_outlasts_a_preemption_and_keeps_to_a_grammar(soft, plans):
    from vllm.sampling_params import StructuredOutputsParams

    prompts, letters = [prompt_of(185, seed) for seed in (1, 2)], StructuredOutputsParams(regex="[a-z]{40}")
    settings = {"num_gpu_blocks_override": 27, "max_model_len": 256, **ROOMY}
    with engine(soft, SAMPLED, speculative_config=EXACT | {"num_speculative_tokens": 4}, **settings) as served:
        names = [served.add(prompt, 28) for prompt in prompts]
        served.step()
        requests = list(served.core.engine_core.engine_core.scheduler.requests.values())
        answers = served.finish(*names)
        plans.clear()
        bound = served.answer(prompts[0], 8, structured_outputs=letters, detokenize=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_same(answer, forced(soft, prompt, answer))
        assert answer.tokens == answer.logprobs.argmax(1).tolist()
    assert sum(each.num_preemptions for each in requests) and any(places for places, _ in plans)
    assert character_tokenizer().decode(bound.tokens).isalpha() and len(bound.tokens) == 8


@pytest.mark.vllm
@pytest.mark.by_hand
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs a CPU or two GPUs")
def test_two_workers_draft_in_step(soft, monkeypatch):
    make = Planner.__init__
    monkeypatch.setattr(Planner, "__init__", lambda own, config, _, lengths: make(own, config, CHEAP, lengths))
    monkeypatch.setattr("sfi_compile.integrations.vllm.drafts._SAMPLED_SLOWNESS", 0.4)
    with engine(soft, SAMPLED, speculative_config=EXACT, tensor_parallel_size=2) as served:
        answer = served.answer(prompt := prompt_of(200), 10)
        growth = served.core.engine_core.engine_core.sfi_growth()
    assert_same(answer, forced(soft, prompt, answer))
    assert 0 < growth["reads decode"] < growth["dense_reads decode"]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [(None, {}, "needs --attention-backend SFI"), (PAPER, {}, "drafts by sampling"), (SAMPLED, K6, "own K and V")],
    ids=["another backend", "paper", "low-bit"],
)
def test_what_exact_mode_cannot_serve_is_refused_at_the_start(soft, options, settings, message):
    with pytest.raises(ValueError, match=message), engine(soft, options, speculative_config=EXACT, **settings):
        pass


def test_each_request_drafts_as_far_as_its_own_acceptance_pays():
    planner = Planner(sfi_compile.Config(), Costs(6 * 10**9, 73728, 5184, 0), [0, 2, 4, 8])
    rows = dict.fromkeys(("good", "fair", "poor", *"abcdefgh"), (64000, 100))
    rows |= {"ending": (64000, 3), "short": (900, 100), "dense": (64000, 0)}
    planner.plan(rows)
    for _ in range(30):
        for name in rows:
            planner.note(name, 8, {"fair": 1, "poor": 0}.get(name, 8))
    places, lengths = planner.plan(rows)
    assert places == lengths["good"] == 8 > lengths["fair"] > lengths["poor"] == 0 and lengths["ending"] == 3
    assert not lengths.keys() & {"short", "dense"}
    assert planner.plan({"good": (8000, 100)}) == planner.plan({"short": (900, 100)}) == (0, {})
    for _ in range(1000):  # it gets another try
        planner.note("poor", 0, 0)
    assert planner.plan(rows)[1]["poor"] > 0
