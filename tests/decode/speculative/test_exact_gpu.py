"""What only a GPU can show about exact mode."""

import copy
import gc
import math

import pytest
import torch
from decoding import FAMILIES, left_padding, random_tokens, tiny_model
from drafting import ROOMY, drafts_of, set_costs
from generating import SAMPLED, Recorder, assert_as_transformers, generate, read_back, run_uncaptured

import sfi_compile
from sfi_compile.decode.engine import state
from sfi_compile.kernels import is_hopper

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", FAMILIES)
def test_on_inductor_drafts_and_verifications_replay(family, rounds, replays):
    model, prompt = tiny_model(family), random_tokens(2, 50)
    with sfi_compile.report() as report:
        assert_as_transformers(model, prompt, left_padding(prompt, 0, 7), 60, {**ROOMY, "compiler": "auto"}, exact=True)
    widths = {plan.width for plan, _ in rounds}
    assert max(widths) == 4 if family == "qwen3_moe" else max(widths) >= 16
    first_runs = len(widths) + 2
    assert report.steps - first_runs - 1 <= len(replays) and report.slow_share < 0.5


@pytest.mark.compiles_long
@pytest.mark.parametrize("rows", [1, 7, 20])
def test_in_16_bits_the_error_is_no_larger_than_transformers_own(rows, rounds):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "initializer_range": 0.05}
    model = tiny_model("qwen3", torch.bfloat16, **sizes)
    wide = copy.deepcopy(model).float()
    output = generate(model, random_tokens(rows, 900), None, 40, {**ROOMY, "compiler": "auto"}, exact=True)
    fed = output.sequences[:, :-1]
    theirs, exact = model(fed).logits[:, 899:].float(), wide(fed).logits[:, 899:]
    errors = [(each - exact).square().mean((0, 2)).sqrt() for each in (torch.stack(output.logits, 1), theirs)]
    assert errors[0].max() < 1.3 * errors[1].max()
    assert drafts_of(rounds)


def test_drafts_on_8_bit_copies_change_the_drafts_and_not_the_output(rounds):
    model, prompt = tiny_model("qwen3", torch.bfloat16, num_hidden_layers=3), random_tokens(2, 1200)
    if not is_hopper(model.device):
        pytest.skip("needs Hopper")
    output = generate(model, prompt, None, 40, {"selected": 150, "compiler": "auto"}, exact=True, draft_weights="int8")
    ours, theirs = torch.stack(output.logits, 1), model(output.sequences[:, :-1]).logits[:, 1199:].float()
    assert (ours - theirs).norm() < 0.1 * theirs.norm() and any(accepted for _, accepted, _ in drafts_of(rounds))
    linear = sum(each.weight.nbytes for each in model.model.modules() if isinstance(each, torch.nn.Linear))
    assert 0.5 < state._idle[model.get_input_embeddings().weight].phases.weights.nbytes / linear < 0.55


def test_a_sample_from_replays_equals_the_uncaptured_one(rounds, monkeypatch):
    model = tiny_model("qwen3", torch.bfloat16, num_hidden_layers=7, max_position_embeddings=32768)
    prompt, options = random_tokens(3, 20000), {"selected": 300}
    replayed = generate(model, prompt, None, 60, options, exact=True, **SAMPLED)
    run_uncaptured(monkeypatch)
    plain = generate(model, prompt, None, 60, options, exact=True, **SAMPLED)
    assert torch.equal(torch.stack(replayed.logits), torch.stack(plain.logits)) and drafts_of(rounds)


@pytest.mark.parametrize("verification", [1, 99], ids=["rounds", "dense steps"])
def test_the_host_waits_once_a_round(verification, rounds, monkeypatch):
    set_costs(monkeypatch, verification=verification)
    model, prompt, waits, wait = tiny_model(), random_tokens(2, 50), [], torch.cuda.Event.synchronize
    generate(model, prompt, None, 20, ROOMY, exact=True, **SAMPLED)
    rounds.clear()

    class Strict(Recorder):
        def put(self, ids):
            super().put(ids)
            torch.cuda.set_sync_debug_mode("error" if 1 < len(self.calls) < 90 else "default")

    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(1), wait(event))[1])
    try:
        with sfi_compile.report() as report:
            generate(model, prompt, None, 89, ROOMY, exact=True, eos_token_id=1000, streamer=Strict(), **SAMPLED)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    dense_steps = report.steps - sum(plan.draft_steps + 1 for plan, _ in rounds)
    assert bool(rounds) == (verification == 1)
    assert len(waits) <= len(rounds) + math.ceil(dense_steps / 4) + 1, "and one as the call ends"


def test_memory_levels_off(rounds):
    model = tiny_model()

    def memory_after(length):
        generate(model, random_tokens(2, length), None, 40, ROOMY, exact=True, **SAMPLED)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    gc.collect()
    # By the end of the first sweep, every width of draft has its graph.
    settled = [max(each) for each in zip(*map(memory_after, range(100, 1500, 140)), strict=True)]
    for length in range(100, 1500, 140):
        allocated, reserved = memory_after(length)
        assert allocated <= settled[0] + 2**26 and reserved <= settled[1] + 2**26


def test_a_round_that_cannot_be_captured_runs_uncaptured_with_a_warning(rounds):
    model, prompt = tiny_model(), random_tokens(1, 50)
    expected = generate(model, prompt, None, 30, ROOMY, exact=True, **SAMPLED)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, hidden: read_back(hidden, True))
    torch.compiler.reset()
    with pytest.warns(sfi_compile.SFIWarning, match="without CUDA graphs"):
        assert torch.equal(
            generate(model, prompt, None, 30, ROOMY, exact=True, **SAMPLED).sequences, expected.sequences
        )
