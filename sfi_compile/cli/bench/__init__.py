"""`sfi bench`: kernels, whole decode steps and generation, each beside its baselines from the same run."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sfi_compile.cli import flags, inputs, outputs
from sfi_compile.cli.bench import kernels, loops, models, steps, sweep_output, totals
from sfi_compile.cli.bench.exact import Exact
from sfi_compile.cli.bench.sizes import Size, parse_sizes
from sfi_compile.cli.bench.sweep import Sweep, positions_for
from sfi_compile.cli.bench.workload import WARM_UP_STEPS, Workload
from sfi_compile.decode.models import Unsupported

FORMAT_VERSION = 1
_SEEDED_SLOW_SHARE = 0.12
_GPU_SIZES = "4x64K,1x128K,16x16K,4x2K,4x8K,4x16K,4x32K,4x256+32K"
_CPU_SIZES = "1x4K,1x1K"
_PLOT_NAME = "sfi-bench.png"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time kernels, steps and generation beside dense baselines")
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    built_in = ", ".join(models.SHAPES) + " (default: the first; the last on a CPU)"
    add("model", nargs="?", help=f"a checkpoint, or shapes with random weights: {built_in}")
    add("--only", choices=["kernels", "steps", "sweep", "exact"], help="default: the first three")
    add("--sizes", type=parse_sizes, help=f"the sweep's rows (default: {_GPU_SIZES}; {_CPU_SIZES} on a CPU)")
    add("--new-tokens", type=flags.count, help="of the sweep's whole generation (default: 2048; --steps on a CPU)")
    add("--batch", type=flags.positive, help="default: 16 for kernels and 4 for steps; 1 on a CPU")
    add("--context", type=flags.positive, help="default: 16384 for kernels and 65536 for steps; 4096 on a CPU")
    add("--layers", type=flags.positive, help="keep only the first layers, for a quick run")
    add("--steps", type=flags.positive, help="timed steps (default: 256; 32 on a CPU)")
    add("--slow-share", type=float, help="add seeded guard trips up to this share (default: 0.12 on random weights)")
    add("--text", metavar="FILE", help="the text to decode along (default: Python's language reference)")
    add("--code", metavar="FILE", help="exact: the code to continue (default: modules of Python's standard library)")
    add("--samples", type=flags.positive, default=1, help="exact: documents for each task, on a checkpoint")
    flags.add_also_flag(parser, "exact: another budget")
    add("--acceptance", metavar="FILE", help="exact: a checkpoint's JSON, to project from")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plot", metavar="FILE", type=Path, help=f"the sweep's PNG (default: {_PLOT_NAME}, beside the JSON or here)")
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
    default_share = _SEEDED_SLOW_SHARE if source.is_random else 0
    slow_share = default_share if arguments.slow_share is None else arguments.slow_share
    parts = [arguments.only] if arguments.only else ["kernels", "steps", "sweep"]
    batch, context = size(4, 65536)
    if "steps" in parts:
        source.check_length(context + WARM_UP_STEPS + timed_steps)
    chosen_sizes = arguments.sizes or ([Size(batch, context)] if arguments.batch or arguments.context else [])
    sizes = chosen_sizes or parse_sizes(_GPU_SIZES if on_gpu else _CPU_SIZES)
    new_tokens = (2048 if on_gpu else timed_steps) if arguments.new_tokens is None else arguments.new_tokens
    exact = Exact(arguments, source, config, text, chosen_sizes, on_gpu) if arguments.only == "exact" else None
    if exact is None and (arguments.sizes or arguments.only == "sweep"):
        source.check_length(_longest(sizes, timed_steps, new_tokens))
    # A default size that does not fit fails in its turn, so that the parts before it still run.
    if chosen_sizes or arguments.steps or arguments.new_tokens:
        if "kernels" in parts:
            source.check_cache(*size(16, 16384), device, dtype, kernels.CACHES)
        if "steps" in parts and (arguments.batch or arguments.context or arguments.steps):
            source.check_cache(batch, context + timed_steps, device, dtype)
        if "sweep" in parts or (exact is not None and source.is_random):
            for each in chosen_sizes or sizes[:1]:
                source.check_cache(each.batch, each.length(max(timed_steps, new_tokens)), device, dtype)
    outputs.check_writable(arguments.plot)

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
        if "kernels" in parts:
            result = kernels.measure(source.attention_shape(), *size(16, 16384), device, dtype)
            record("kernels", result, kernels.table(result))
        model = source.load(device, dtype) if parts != ["kernels"] else None
        if exact is not None:
            for results["exact"] in exact.measure(model):
                outputs.write_json(arguments.json, results)
            print(f"\n{exact.table(results['exact'])}")
        if "steps" in parts:
            workload = Workload(source, model, text, batch, context, context + WARM_UP_STEPS + timed_steps)
            result = steps.measure(workload, timed_steps, config, slow_share)
            record("steps", result, steps.table(result, source))
            del workload
        if "sweep" not in parts:
            return
        try:
            for results["sweep"] in _sweep(
                Sweep(source, model, text, config, timed_steps, slow_share), sizes, new_tokens
            ):
                outputs.write_json(arguments.json, results)
        except (Unsupported, models.TooLong) as error:
            if arguments.only:
                raise
            print(f"The sweep is left out. {error}", file=sys.stderr)
            return
        print(f"\n{sweep_output.table(results)}")
        _save_plot(results, arguments.plot or (arguments.json.parent if arguments.json else Path()) / _PLOT_NAME)


def _save_plot(results: dict[str, Any], path: Path) -> None:
    try:
        sweep_output.plot(results, path)
    except OSError as error:
        print(f"The plot is left out, since {path} cannot be written: {error.strerror}. Use --plot.", file=sys.stderr)
    else:
        print(f"The plot is in {path}.")


def _longest(sizes: list[Size], steps: int, new_tokens: int) -> int:
    whole = sizes[0].context + positions_for(new_tokens)
    return max(whole, *(size.length(positions_for(steps)) for size in sizes))


def _sweep(sweep: Sweep, sizes: list[Size], new_tokens: int) -> Iterator[dict[str, Any]]:
    """The result so far, after each of its parts, so that an interrupted run leaves those in the JSON."""
    sweep.source.check_length(_longest(sizes, sweep.steps, new_tokens))
    result: dict[str, Any] = {
        "layers": sweep.model.config.get_text_config(decoder=True).num_hidden_layers,
        "timed_steps": sweep.steps,
        "options": outputs.options_of(sweep.config),
        "sampling": loops.SAMPLING,
        "read_bytes_per_second": sweep.read_rate,
        "rows": [],
    }
    if new_tokens:
        result["generation"] = totals.measure_generation(sweep, sizes[0], new_tokens)
        result["prefill"] = totals.measure_prefill(sweep, max(size.context for size in sizes))
    for size in sizes:
        result["rows"].append(sweep.measure(size, is_headline=not result["rows"]))
        yield result
