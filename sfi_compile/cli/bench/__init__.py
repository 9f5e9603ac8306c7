"""`sfi bench`: kernels and whole decode steps, each beside its baselines from the same run."""

import argparse
from pathlib import Path
from typing import Any

import torch

from sfi_compile.cli import flags, inputs, outputs
from sfi_compile.cli.bench import kernels, models, steps

FORMAT_VERSION = 1
_SEEDED_SLOW_SHARE = 0.12


def add_command(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time kernels and whole steps beside dense baselines")
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    built_in = ", ".join(models.SHAPES) + " (default: the first; the last on a CPU)"
    add("model", nargs="?", help=f"a checkpoint, or shapes with random weights: {built_in}")
    add("--only", choices=["kernels", "steps"], help="default: both")
    add("--batch", type=flags.positive, help="default: 16 for kernels and 4 for steps; 1 on a CPU")
    add("--context", type=flags.positive, help="default: 16384 for kernels and 65536 for steps; 4096 on a CPU")
    add("--layers", type=flags.positive, help="keep only the first layers, for a quick run")
    add("--steps", type=flags.positive, help="timed steps (default: 256; 32 on a CPU)")
    add("--slow-share", type=float, help="add seeded guard trips up to this share (default: 0.12 on random weights)")
    add("--text", metavar="FILE", help="the text to decode along (default: Python's language reference)")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    flags.add_shared_flags(parser)


def _bench(arguments: argparse.Namespace) -> None:
    config = flags.config_of(arguments)
    device, dtype = flags.placement_of(arguments)
    if arguments.slow_share is not None and not 0 <= arguments.slow_share <= 1:
        raise ValueError(f"--slow-share must be from 0 to 1, not {arguments.slow_share}.")
    outputs.check_writable(arguments.json)
    text = inputs.read_text(arguments.text) if arguments.text else inputs.python_reference()
    on_gpu = device.type == "cuda"
    source = models.ModelSource.of(arguments.model or ("qwen3-4b" if on_gpu else "smollm2-135m"), arguments.layers)

    def size(batch: int, context: int) -> tuple[int, int]:
        return arguments.batch or (batch if on_gpu else 1), arguments.context or (context if on_gpu else 4096)

    timed_steps = arguments.steps or (256 if on_gpu else 32)
    if arguments.only != "kernels":
        source.check_length(size(4, 65536)[1] + steps.WARM_UP_STEPS + timed_steps)

    results: dict[str, Any] = {
        "version": FORMAT_VERSION,
        **outputs.setting_of(device, dtype),
        "model": source.name,
        "random_weights": source.is_random,
    }
    print(outputs.describe_setting(results), flush=True)

    def record(section: str, result: dict[str, Any], table: str) -> None:
        print(f"\n{table}", flush=True)
        results[section] = result
        outputs.write_json(arguments.json, results)

    with torch.no_grad():
        if arguments.only != "steps":
            result = kernels.measure(source.attention_shape(), *size(16, 16384), device, dtype)
            record("kernels", result, kernels.table(result))
        if arguments.only != "kernels":
            default_share = _SEEDED_SLOW_SHARE if source.is_random else 0
            slow_share = default_share if arguments.slow_share is None else arguments.slow_share
            workload = steps.Workload(source, text, *size(4, 65536), timed_steps, device, dtype)
            result = steps.measure(workload, config, slow_share)
            record("steps", result, steps.table(result, source))
