"""What a new torch, a new transformers or another GPU may take away."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from decoding import SMALL, compile_sfi, random_tokens, tiny_model
from generating import assert_as_transformers, generate, run_uncaptured
from kernel_rig import DEVICE, DTYPES, random
from transformers.integrations import moe

from sfi_compile.decode.prefill import feed, log_sums
from sfi_compile.models.features import experts

# Torch itself still needs the name, so it is hidden from our look-up alone.
PROGRAM = """
import pkgutil, sys, torch
find = pkgutil.resolve_name
pkgutil.resolve_name = lambda name: find(name.replace(sys.argv[1], "gone"))
import sfi_compile
assert torch.compile(torch.nn.ReLU(), backend="eager")(-torch.ones(1)) == 0
try:
    torch.compile(lambda x: x + 2, backend="sfi")(torch.ones(1))
except RuntimeError as error:
    print(error)
assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1)) == 2
"""


@pytest.mark.parametrize("name", ["innermost_backend", "skip_nnmodule_hook_guards", "compile_lock"])
@pytest.mark.slow
def test_a_private_name_that_has_gone_stops_only_this_backend(name):
    command = [sys.executable, "-c", PROGRAM, name]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.startswith("SFI needs a private name") and name in result.stdout


@pytest.mark.parametrize("has_kernel", [True, False])
def test_prefill_with_heads_of_100(has_kernel, monkeypatch):
    monkeypatch.setattr(feed, "CHUNK", 16)
    if not has_kernel:
        monkeypatch.setattr(log_sums, "fused_attention_with_log_sums", lambda *operands: None)
        monkeypatch.setattr(log_sums, "_MOST_SCORES", 200)
    assert_as_transformers(tiny_model(head_dim=100), random_tokens(2, 41))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [20, 100, 300])
def test_log_sums_at_any_head_size(size, dtype):
    query, keys, values = (random(2, 3, 33, size, dtype=dtype) for _ in "qkv")
    output, sums = log_sums.attention_with_log_sums(query, keys, values, True, None)
    scores = query.double() @ keys.double().mT / size**0.5 + torch.ones(33, 33, device=DEVICE).tril().log()
    tolerance = {"rtol": 0, "atol": max(1e-4, 4 * torch.finfo(dtype).eps)}
    torch.testing.assert_close(output.double(), scores.softmax(3) @ values.double(), **tolerance)
    torch.testing.assert_close(sums.double(), scores.logsumexp(3), **tolerance)


RAN = []


@torch.library.custom_op("sfi_tests::noted", mutates_args=())
def noted(hidden: torch.Tensor, name: str) -> torch.Tensor:
    RAN.append(name)
    return hidden.clone()


noted.register_fake(lambda hidden, name: torch.empty_like(hidden))


@pytest.mark.parametrize("own_loop", [True, False])
def test_experts_are_batched_for_the_steps_alone(own_loop, monkeypatch):
    model, prompt = tiny_model("qwen3_moe"), random_tokens(1, 20)
    model.set_experts_implementation("grouped_mm")
    monkeypatch.setattr(experts, "_waiting_implementations", lambda *_: ("grouped_mm",))
    for name in ("grouped_mm", "batched_mm"):

        def marked(*args, name=name, run=moe.ALL_EXPERTS_FUNCTIONS[name]):
            return noted(run(*args), name)

        monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, name, marked)
    run_uncaptured(monkeypatch)
    generate(model, prompt, new=3) if own_loop else compile_sfi(model, **SMALL).generate(prompt, max_new_tokens=3)
    assert RAN[-6:] == ["grouped_mm"] * 2 + ["batched_mm"] * 4 and model.config._experts_implementation == "grouped_mm"
