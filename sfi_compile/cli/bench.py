"""`sfi bench`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from sfi_compile.bench import sweep_output
from sfi_compile.bench.models import SHAPES
from sfi_compile.bench.presets.output import plot_presets
from sfi_compile.bench.presets.run import EIGHT_BIT, POLICIES
from sfi_compile.bench.request import CPU_SIZES, GPU_SIZES, Request
from sfi_compile.bench.run import Bench
from sfi_compile.bench.serving.run import SERVERS
from sfi_compile.bench.sizes import Size, parse_sizes
from sfi_compile.bench.timing import log
from sfi_compile.cli import flags, outputs

_PLOT_NAME = "sfi-bench.png"


def add_command(commands: Any) -> None:
    parser = commands.add_parser("bench", help="time kernels, steps and generation beside dense baselines")
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    built_in = ", ".join(SHAPES) + " (default: the first; the last on a CPU)"
    add("model", nargs="?", help=f"a checkpoint, or shapes with random weights: {built_in}")
    add(
        "--only",
        choices=["kernels", "steps", "sweep", "exact", "presets", "questions", "one-liner", "start-up", "serving"],
        help="default: the first three",
    )
    add("--sizes", type=_sizes, help=f"the sweep's rows (default: {GPU_SIZES}; {CPU_SIZES} on a CPU)")
    add("--new-tokens", type=flags.count, help="of the sweep's whole generation (default: 2048; --steps on a CPU)")
    add("--batch", type=flags.positive, help="default: 16 for kernels and 4 for steps; 1 on a CPU")
    add("--context", type=flags.positive, help="default: 16384 for kernels and 65536 for steps; 4096 on a CPU")
    add("--layers", type=flags.positive, help="keep only the first layers, for a quick run")
    add("--steps", type=flags.positive, help="timed steps (default: 256; 32 on a CPU)")
    add("--slow-share", type=float, help="add seeded guard trips up to this share (default: 0.12 on random weights)")
    add("--text", metavar="FILE", help="the text to decode along (default: Python's language reference)")
    add(
        "--code",
        metavar="FILE",
        help="exact, presets, serving: code to continue (default: modules of Python's standard library)",
    )
    add("--samples", type=flags.positive, default=1, help="exact, presets, serving: documents for each task")
    flags.add_also_flag(parser, "exact: another budget")
    add("--acceptance", metavar="FILE", help="exact: a checkpoint's JSON, to project from")
    add("--policies", type=flags.names, help=f"presets: those to run (default: {','.join(POLICIES)})")
    add("--eight-bit", type=flags.names, help=f"presets: each size again with any of {','.join(EIGHT_BIT)}")
    add("--draft-weights", choices=["int8"], help="exact: also time the loop with these weights for its drafts")
    add(
        "--tasks",
        default="forced",
        help="exact, presets, serving: tasks of sfi eval (default: all teacher-forced ones)",
    )
    add("--servers", type=flags.names, help=f"serving: those to run beside dense (default: {','.join(SERVERS[1:])})")
    add("--vllm-flags", metavar="FLAGS", help="serving: more flags for each server, as --vllm-flags='--block-size 32'")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plot", metavar="FILE", type=Path, help=f"the PNG (default: {_PLOT_NAME}, beside the JSON or here)")
    flags.add_shared_flags(parser)


def _sizes(text: str) -> list[Size]:
    try:
        return parse_sizes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def _bench(arguments: argparse.Namespace) -> None:
    configs, placement = flags.configs_of(arguments), flags.placement_of(arguments)
    outputs.check_writable(arguments.json)
    bench = Bench(flags.fields_of(Request, arguments), configs, *placement)
    outputs.check_writable(arguments.plot)
    print(outputs.describe_setting(bench.results), flush=True)
    log.handlers, log.level = [logging.StreamHandler(sys.stderr)], logging.INFO
    for table in bench.run():
        outputs.write_json(arguments.json, bench.results)
        if table:
            print(f"\n{table}", flush=True)
    has_fidelity = "presets" in bench.results and not bench.results["random_weights"]
    if "sweep" not in bench.results and not has_fidelity:
        return
    path = arguments.plot or (arguments.json.parent if arguments.json else Path()) / _PLOT_NAME
    try:
        (plot_presets if has_fidelity else sweep_output.plot)(bench.results, path)
    except OSError as error:
        print(f"The plot is left out, since {path} cannot be written: {error.strerror}. Use --plot.", file=sys.stderr)
    else:
        print(f"The plot is in {path}.")
