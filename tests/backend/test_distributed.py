"""Models that are too large for one device."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from decoding import (
    CACHES,
    LAYERS,
    PROMPT,
    assert_close,
    assert_differs,
    compile_sfi,
    decode,
    decode_dense,
    decode_with,
    new_cache,
    random_tokens,
    tiny_model,
)
from naive.following import METHODS, Run, watched
from tensor_parallel import WAYS

from sfi_compile.adapter.cache_state import states_of

HELPERS = Path(__file__).parents[1] / "helpers"


def of_all_heads(first, second):
    """One call's draws, from those of each process."""
    return first[0], *(torch.cat(pair, 1) for pair in zip(first[1:], second[1:], strict=True))


@pytest.mark.slow
def test_tensor_parallelism_gives_the_logits_of_one_process(tmp_path):
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 12)
    model.save_pretrained(tmp_path)
    torch.save(tokens.cpu(), tmp_path / "tokens.pt")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "PYTHONPATH": str(HELPERS.parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [*torchrun, "--nproc-per-node=2", HELPERS / "tensor_parallel.py", tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]

    ranks = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)]
    for way, (_, _, options) in WAYS.items():
        logits, local_heads, rewritten, draws = zip(*(results[way] for results in ranks), strict=True)
        naive = Run(options, draws[0] and list(map(of_all_heads, *draws)), None).reading()
        assert_close(logits, (decode_with(naive, model, tokens, PROMPT).cpu(),) * 2)
        assert_differs(logits[0], decode_dense(model, tokens, PROMPT).cpu())
        assert (local_heads, rewritten) == ((1, 1), (LAYERS, LAYERS))


@pytest.mark.gpu
@METHODS
@pytest.mark.parametrize("cache", CACHES)
def test_a_device_map_keeps_state_on_each_layers_device(cache, options):
    accelerate = pytest.importorskip("accelerate")
    model, tokens = tiny_model(), random_tokens(2, PROMPT + 12)
    whole = copy.deepcopy(model)
    other = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"), 0)
    # With the CPU as the main device, its layers run there instead of being offloaded.
    model = accelerate.dispatch_model(
        model.cpu(), {**places, "model.layers.1": other}, main_device="cpu", skip_keys=model._skip_keys_device_placement
    )
    kv = new_cache(model, cache)
    with watched(options) as run:
        logits = decode(model, compile_sfi(model, **options, compiler="auto"), kv, tokens, PROMPT)
    run.assert_follows(logits, whole, tokens)
    assert run.report.rewritten == LAYERS
    devices = [state.device for layer in kv.layers for state in states_of(layer.keys).values()]
    assert devices == [torch.device("cuda:0"), torch.device(other)]
