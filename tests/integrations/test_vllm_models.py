"""Models that vLLM runs in ways of their own: with new weights, edited metadata, or layers out of order."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from decoding import save_checkpoint
from kernel_rig import DEVICE
from safetensors.torch import load_file, save_file
from serving import PAPER, SAMPLED, assert_same, engine, generated, prepare_environment, prompt_of

import sfi_compile

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def with_cache_scales(folder, scale):
    torch.manual_seed(0)
    save_checkpoint(folder, 512, "qwen3")
    scales = {f"model.layers.{n}.self_attn.{name}_scale": torch.tensor(scale) for n in range(2) for name in "kv"}
    save_file(load_file(folder / "model.safetensors") | scales, folder / "model.safetensors")
    scheme = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}
    quantization = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "ignore": []}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization | {"kv_cache_scheme": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_new_weights_bring_new_fp8_scales(tmp_path):
    old, new = (with_cache_scales(tmp_path / str(scale), scale) for scale in (1.0, 0.25))
    settings, prompt = (
        {"kv_cache_dtype": "fp8", "dtype": "bfloat16" if DEVICE.type == "cuda" else "float16"},
        prompt_of(170),
    )
    with engine(new, SAMPLED, **settings) as served:
        expected = served.answer(prompt, 4)
    with engine(old, SAMPLED, **settings) as served, sfi_compile.report() as report:
        served.answer(prompt[:5], 2)
        served.core.collective_rpc("reload_weights", kwargs={"weights_path": new})
        assert served.core.apply_model(lambda model: float(model.model.layers[1].self_attn.attn._v_scale)) == [0.25]
        assert_same(served.answer(prompt, 4), expected)
    assert report.kv_read_share < 0.96


def test_dense_attention_sees_a_rows_image_and_what_the_model_clears_from_the_metadata(folder, monkeypatch):
    """Gemma 4 does that in vLLM 0.35. Here an image spans the whole of each prompt of 30 tokens."""
    prepare_environment()
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
    from vllm.v1.worker.gpu import attn_utils

    forward, is_cleared = Qwen3ForCausalLM.forward, [True]

    def with_images(make=attn_utils.CommonAttentionMetadata, **fields):
        images = {row: [(1, 29)] * (length == 30) for row, length in enumerate(fields["seq_lens"].tolist())}
        return make(**fields | {"mm_req_doc_ranges": images})

    def clearing(*args, **keywords):
        for metadata in (get_forward_context().attn_metadata or {}).values() if is_cleared else ():
            metadata.mm_prefix_range = metadata.mm_prefix_range_tensor = None
        return forward(*args, **keywords)

    monkeypatch.setattr(attn_utils, "CommonAttentionMetadata", with_images)
    monkeypatch.setattr(Qwen3ForCausalLM, "forward", clearing)
    causal, pairs = generated(folder, prompt_of(30), 1, SAMPLED)[0], []
    with engine(folder, SAMPLED, enforce_eager=True) as served:
        served.step_until(served.add(prompt_of(170), 9), 2)
        for _ in range(2):
            pairs.append(served.finish(served.add(prompt_of(30), 1), served.add(prompt_of(7), 1))[0])
            is_cleared.clear()
            alone = served.answer(prompt_of(30), 1)
            served.step_until(served.add(prompt_of(170), 9), 2)
    assert_same(pairs[0], causal)
    assert_same(pairs[1], alone)
    assert (alone.logprobs - causal.logprobs).abs().max() > 0.05


def test_a_mixed_step_needs_none_of_the_metadata_that_hybrid_models_leave_out(folder, monkeypatch):
    prepare_environment()
    from vllm.v1.worker.gpu import attn_utils

    def without(make=attn_utils.CommonAttentionMetadata, **fields):
        return make(**fields | dict.fromkeys(("positions", "is_prefilling", "req_idx")))

    monkeypatch.setattr(attn_utils, "CommonAttentionMetadata", without)
    with engine(folder, SAMPLED) as served:
        served.step_until(name := served.add(prompt_of(170), 6), 2)
        long, short = served.finish(name, served.add(prompt_of(20), 2))
    assert_same(long, generated(folder, prompt_of(170), 6, SAMPLED)[0])
    assert_same(short, generated(folder, prompt_of(20), 2, SAMPLED)[0])


def test_layers_may_run_in_another_order_than_they_were_built(tmp_path, monkeypatch):
    """Zamba2's order, whose Mamba layers a CPU lacks."""
    prepare_environment()
    from sfi_compile.integrations.vllm.private import Engine

    folder, built = save_checkpoint(tmp_path, 512, "qwen3", num_hidden_layers=4), Engine.layers.fget
    monkeypatch.setattr(Engine, "layers", property(lambda own: [built(own)[at] for at in (0, 3, 1, 2)]))
    with engine(folder, SAMPLED) as served, sfi_compile.report() as report:
        answer = served.answer(prompt := prompt_of(170), 5)
    assert_same(answer, generated(folder, prompt, 5, SAMPLED)[0])
    assert (report.rewritten, report.steps) == (4, 4) and report.kv_read_share < 0.95


@pytest.mark.gpu
def test_zamba2_gives_what_it_would_if_built_in_the_order_of_running(tmp_path, monkeypatch):
    """Its two shared blocks take turns, so the layer that is built last is not the last to run."""
    sizes = {"num_hidden_layers": 4, "layers_block_type": ["mamba", *["hybrid"] * 3], "num_mem_blocks": 2}
    sizes |= {"hidden_size": 128, "n_mamba_heads": 4, "mamba_d_state": 16, "num_attention_heads": 4, "chunk_size": 64}
    config = transformers.Zamba2Config(vocab_size=96, max_position_embeddings=2048, initializer_range=0.2, **sizes)
    transformers.Zamba2ForCausalLM(config).save_pretrained(tmp_path)
    settings = {"skip_tokenizer_init": True, "kv_cache_memory_bytes": 2**27}
    prepare_environment()
    from sfi_compile.integrations.vllm.private import Engine

    answers, built = [], Engine.layers.fget
    for order in ((0, 1, 2), (0, 2, 1)):
        monkeypatch.setattr(Engine, "layers", property(lambda own, order=order: [built(own)[at] for at in order]))
        with engine(str(tmp_path), {"selected": 256}, **settings) as served, sfi_compile.report() as report:
            answers.append(served.answer(prompt_of(1500), 12))
        assert (report.rewritten, report.steps) == (3, 11) and report.kv_read_share < 0.5
    assert_same(*answers)


@pytest.fixture
def loop_coder(tmp_path):
    """In its second loop, each layer attends to the first loop's cache again."""
    folder = Path(save_checkpoint(tmp_path, 512, head_dim=32, hidden_size=128))
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": ["IQuestLoopCoderForCausalLM"], "loop_num": 2, "loop_window_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    gates = {"weight": 0.2 * torch.randn(4, 32), "bias": torch.ones(4)}
    gates = {f"model.gate_projections.{n}.{name}": each.clone() for n in range(2) for name, each in gates.items()}
    save_file(load_file(folder / "model.safetensors") | gates, folder / "model.safetensors")
    return str(folder)


def test_a_looped_model_takes_one_step_a_token(loop_coder):
    with engine(loop_coder) as served:
        dense = [served.answer(prompt_of(length), 5) for length in (40, 170)]
    with engine(loop_coder, SAMPLED) as served:
        assert_same(served.answer(prompt_of(40), 5), dense[0])
        with sfi_compile.report() as report:
            sparse = served.answer(prompt_of(170), 5)
    torch.testing.assert_close(sparse.logprobs[:1], dense[1].logprobs[:1], rtol=0, atol=5e-4)
    assert (report.rewritten, report.steps) == (2, 4) and report.kv_read_share == pytest.approx(140 / 172.5, 0.01)
    paper = engine(loop_coder, PAPER)
    with pytest.raises(ValueError, match="runs more than once a step"), paper as served:
        served.answer(prompt_of(5), 1)


def test_options_without_the_backend_are_named_in_the_log(folder, logged):
    with engine(folder, additional_config={"sfi": {"selected": 8}}):
        assert logged == ["SFI is off, so its options do nothing. To turn it on, add --attention-backend SFI."]


def test_so_is_a_model_that_names_its_own_backend(folder, logged, monkeypatch):
    prepare_environment()
    from vllm.model_executor.models import qwen3
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    layer = qwen3.Attention
    monkeypatch.setattr(
        qwen3, "Attention", lambda *args, **named: layer(*args, **named, attn_backend=TritonAttentionBackend)
    )
    with engine(folder, SAMPLED):
        assert "SFI is off, although it was chosen" in logged[0]
    with pytest.raises(RuntimeError, match="SFI is off"), engine(folder, {"strict": True}):
        pass
