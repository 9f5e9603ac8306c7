"""Run under torchrun by test_distributed.py. Each process saves its logits and its draws."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from decoding import PAPER, PROMPT, SMALL, compile_sfi, decode, new_cache
from naive.following import watched
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.distributed import DistributedConfig

import sfi_compile


def by_tp_plan(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_size=dist.get_world_size())
    )


def by_dtensor(folder):
    plan = {f"model.layers.*.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = RowwiseParallel()
    plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


WAYS = {
    "plan": (by_tp_plan, "static", SMALL),
    "DTensor": (by_dtensor, "dynamic", SMALL),
    # Heads compete only within a process.
    "paper": (by_tp_plan, "static", PAPER | {"selector": sfi_compile.PaperSelector(alpha_cross=0)}),
}

if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    dist.init_process_group("gloo")
    tokens = torch.load(folder / "tokens.pt")
    for way, (load, cache, options) in WAYS.items():
        model = load(folder)
        kv = new_cache(model, cache)
        with torch.no_grad(), watched(options) as run:
            logits = decode(model, compile_sfi(model, **options), kv, tokens, PROMPT)
        results[way] = logits, kv.layers[0].keys.shape[1], run.report.rewritten, run.draws
    torch.save(results, folder / f"{dist.get_rank()}.pt")
    dist.destroy_process_group()
