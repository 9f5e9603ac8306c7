"""What only a GPU can show about `sfi_compile.generate`."""

import copy
import gc

import pytest
import torch
from decoding import FAMILIES, PAPER, PROMPT, SMALL, WHOLE, left_padding, random_tokens, tiny_model
from generating import FULL, SAMPLED, Recorder, generate, read_back, run_uncaptured
from kernel_rig import DEVICE
from naive.following import check_generation

import sfi_compile
from sfi_compile import kernels
from sfi_compile.decode.prefill import feed
from sfi_compile.models.loading import with_8_bit_weights
from sfi_compile.runtime import ops

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "method"), [*((each, SMALL) for each in FAMILIES), ("llama", PAPER)])
def test_on_inductor_the_loop_replays_one_graph_and_follows_the_method(family, method, replays):
    model, prompt, options = tiny_model(family), random_tokens(2, PROMPT), method | {"compiler": "auto"}
    mask = left_padding(prompt, 0, 7)
    check_generation(model, lambda: generate(model, prompt, mask, 30, options, **SAMPLED), mask, options, replayed=True)
    assert len(replays) == 28


@pytest.mark.compiles_long
@pytest.mark.parametrize("batches", [[1], [3, 5, 16], [20]], ids=str)
def test_in_16_bits_the_error_is_no_larger_than_transformers_own(batches, monkeypatch):
    """This runs the projection kernel (up to 16 rows, their number fixed or not), and prefill on flash and cuDNN."""
    monkeypatch.setattr(feed, "CHUNK", 256)
    model = tiny_model(
        "qwen3", torch.bfloat16, hidden_size=256, intermediate_size=512, head_dim=128, initializer_range=0.05
    )
    wide = copy.deepcopy(model).float()
    for rows in batches:
        output = generate(model, random_tokens(rows, 900), new=20, options={"compiler": "auto"})
        fed = output.sequences[:, :-1]
        theirs, exact = model(fed).logits[:, 899:].float(), wide(fed).logits[:, 899:]
        errors = [(each - exact).square().mean((0, 2)).sqrt() for each in (torch.stack(output.logits, 1), theirs)]
        assert errors[0].max() < 1.3 * errors[1].max()


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_replays_equal_the_uncaptured_loop_in_16_bits(preset, monkeypatch):
    model = tiny_model("qwen3", torch.bfloat16, num_hidden_layers=5, max_position_embeddings=32768)
    prompt, options = random_tokens(3, 20000), {"preset": preset, "compiler": "auto", "selected": 300}
    with sfi_compile.report() as report:
        replayed = generate(model, prompt, None, 60, options, **SAMPLED)
    run_uncaptured(monkeypatch)
    assert torch.equal(
        torch.stack(replayed.logits), torch.stack(generate(model, prompt, None, 60, options, **SAMPLED).logits)
    )
    assert report.kv_read_share < 0.9


def test_the_host_waits_once_a_burst_and_only_while_later_steps_are_queued(replays, monkeypatch):
    model, prompt, waits, wait = tiny_model(), random_tokens(2, 30), [], torch.cuda.Event.synchronize
    generate(model, prompt, **SAMPLED)
    replays.clear()

    class Strict(Recorder):
        def put(self, ids):
            super().put(ids)
            torch.cuda.set_sync_debug_mode("error" if 1 < len(self.calls) < 66 else "default")

    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(len(replays)), wait(event))[1])
    try:
        generate(model, prompt, new=65, streamer=Strict(), eos_token_id=1000, **SAMPLED)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert waits == [*range(16, 65, 8), 64, 64]


@pytest.mark.parametrize(("options", "length"), [(SMALL, WHOLE - 11), (PAPER, 9)], ids=["default", "paper"])
def test_a_sample_is_the_same_when_the_graph_is_captured_again_at_the_budget(options, length, replays, monkeypatch):
    model, prompt = tiny_model(), random_tokens(2, length)
    captured = generate(model, prompt, None, 40, options, **SAMPLED).sequences
    assert len(replays) == 37
    run_uncaptured(monkeypatch)
    assert torch.equal(generate(model, prompt, None, 40, options, **SAMPLED).sequences, captured)


def test_memory_levels_off_over_many_lengths():
    model = tiny_model()

    def memory_after(length):
        generate(model, random_tokens(2, length), new=12, **SAMPLED)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    gc.collect()
    for _ in range(2):
        settled = memory_after(1500)
    for length in range(100, 1500, 70):
        allocated, reserved = memory_after(length)
        assert allocated <= settled[0] and reserved <= settled[1] + 2**22


def test_a_step_that_cannot_be_captured_runs_uncaptured_with_a_warning():
    model, prompt = tiny_model(), random_tokens(1, 30)
    expected = generate(model, prompt, **SAMPLED)
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, hidden: read_back(hidden, True))
    torch.compiler.reset()
    with pytest.warns(sfi_compile.SFIWarning, match="without CUDA graphs"):
        assert torch.equal(generate(model, prompt, **SAMPLED).sequences, expected.sequences)
    assert torch.equal(generate(tiny_model(), prompt, new=5).sequences[:, :30], prompt)


@pytest.mark.compiles_long
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_8_bit_weights_are_read_as_they_are_under_cuda_graphs_by_both_loops(kind, replays, monkeypatch):
    pytest.importorskip("torchao")
    if not kernels.is_hopper(DEVICE):
        pytest.skip("needs Hopper")
    wide = tiny_model("qwen3", torch.bfloat16, num_hidden_layers=3, initializer_range=0.05)
    model, prompt, read, drafted = with_8_bit_weights(wide, kind), random_tokens(2, 40), set(), ops.as_drafted
    monkeypatch.setattr(
        ops, "as_drafted", lambda weights, scales: (read.add(weights[0].itemsize), drafted(weights, scales))[1]
    )

    def check(output):
        assert read == {1, 2} and len(replays) > 4
        theirs = model(output.sequences[:, :-1]).logits[:, 39:].float()
        torch.testing.assert_close(torch.stack(output.logits, 1), theirs, rtol=0, atol=0.04)
        read.clear(), replays.clear()

    check(torch.compile(model, backend="sfi").generate(prompt, max_new_tokens=10, **FULL))
    check(generate(model, prompt, None, 10, {"compiler": "auto"}))
    weight = model.model.layers[1].mlp.down_proj.weight
    old, weight.scale = weight.scale, -weight.scale
    check(generate(model, prompt, None, 10, {"compiler": "auto"}))
    assert old.data_ptr() != weight.scale.data_ptr()
