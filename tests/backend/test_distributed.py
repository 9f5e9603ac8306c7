"""Models that are too large for one device."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from decoding import (
    CACHES,
    LAYERS,
    SMALL,
    assert_close,
    compile_sfi,
    decode,
    decode_naive,
    decode_sfi,
    new_cache,
    random_tokens,
    tiny_model,
)

import sfi_compile
from sfi_compile.adapter import store

HELPERS = Path(__file__).parents[1] / "helpers"


@pytest.mark.slow
def test_tensor_parallelism_gives_the_logits_of_one_process(tmp_path):
    model, tokens = tiny_model(), random_tokens(2, 72)
    tokens[:, 63] = 1
    expected, naive = decode_naive(model, tokens, 60, **SMALL)
    model.save_pretrained(tmp_path)
    torch.save(tokens.cpu(), tmp_path / "tokens.pt")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(HELPERS.parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, "--nproc-per-node=2", HELPERS / "tensor_parallel.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]

    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for way in ("by_tp_plan", "by_dtensor"):
        logits, local_heads, rewritten, slow_shares = zip(*(results[way] for results in ranks), strict=True)
        assert_close(logits, (expected.cpu(),) * 2)
        assert (local_heads, rewritten) == ((1, 1), (LAYERS, LAYERS))
        assert sum(slow_shares) / 2 == pytest.approx(naive.slow_head_steps / naive.head_steps)
    sampled, report = decode_sfi(model.cpu(), "dynamic", tokens.cpu().repeat(1, 5), 355, selected=20)
    assert_close([results["sampled"] for results in ranks], [sampled] * 2)
    assert report.kv_read_share < 0.9


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHES)
def test_a_device_map_keeps_state_on_each_layers_device(cache):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = tiny_model(), random_tokens(2, 72)
    tokens[:, 63] = 1
    expected, naive = decode_naive(model, tokens, 60, **SMALL)
    other = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), 0)
    # With the CPU as the main device, its layers run there instead of being offloaded.
    model = accelerate.dispatch_model(
        model.cpu(), {**places, "model.layers.1": other}, main_device="cpu", skip_keys=model._skip_keys_device_placement
    )
    kv = new_cache(model, cache)
    with sfi_compile.report() as report:
        assert_close(decode(model, compile_sfi(model, **SMALL, compiler="auto"), kv, tokens, 60), expected)
    assert (report.rewritten, report.slow_share) == (LAYERS, naive.slow_head_steps / naive.head_steps)
    devices = [state.device for layer in kv.layers for state in store.states_of(layer.keys)]
    assert devices == [torch.device("cuda:0"), torch.device(other)]
