"""`sfi bench`."""

import argparse
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sfi_compile.bench import exact, kernels, one_liner, prefill, presets, questions, replies, serving, start_up
from sfi_compile.bench.job import Job
from sfi_compile.bench.shapes import SHAPES
from sfi_compile.bench.timing import SAMPLING, log, settle_graph_launches
from sfi_compile.cli import flags
from sfi_compile.config import LOW_BIT_DTYPES
from sfi_compile.evaluation.results import check_writable, describe, options_of, setting_of, write_json
from sfi_compile.models.config import attention_shape, layer_count

_PLOT_NAME = "sfi-bench.png"
_PARTS_WITHOUT_CODES = ("kernels", "exact", "replies", "one-liner", "start-up")


def _measure_kernels(job: Job) -> Iterator[dict[str, Any]]:
    batch, context, _ = job.sizes("16x16K", "1x4K")[0]
    job.check_size(batch, context, kernels.CACHES)
    yield kernels.measure(attention_shape(job.model_config), batch, context, job.device, job.dtype)


_PARTS = {
    "presets": (
        presets.measure,
        presets.table,
        "each preset's time a token beside tuned dense; on a checkpoint, its KL",
    ),
    "prefill": (prefill.measure, prefill.table, "a prompt's time to its first token, sampled beside dense"),
    "kernels": (_measure_kernels, kernels.table, "one layer's attention beside SDPA, with no model"),
    "exact": (exact.measure, exact.table, "exact mode's time a token beside tuned dense, and how many drafts stand"),
    "replies": (replies.measure, replies.table, "whole replies of a checkpoint: plain, with drafts, and exact"),
    "questions": (questions.measure, questions.table, "the time and memory of many questions on one document"),
    "one-liner": (one_liner.measure, one_liner.table, "transformers' loop on a compiled model, beside our own loop"),
    "start-up": (start_up.measure, start_up.table, "a new process's time to its first tokens, cold and with caches"),
    "serving": (serving.measure, serving.table, "vLLM's throughput and latency, with SFI and without"),
}


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="time SFI beside dense baselines",
        description="\n".join(["--only chooses a part:", *(f"  {name:<11}{part[2]}" for name, part in _PARTS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=_bench)
    add = parser.add_argument
    built_in = ", ".join(SHAPES) + " (default: the first; the last on a CPU)"
    add("model", nargs="?", help=f"a checkpoint, or shapes with random weights: {built_in}")
    add("--only", choices=list(_PARTS), default="presets", help="the part to run (default: %(default)s)")
    add("--sizes", help="batches and contexts, as 4x64K,1x128K (default: the part's own)")
    add("--batch", type=flags.positive, help="one size, without --sizes")
    add("--context", type=flags.positive, help="one size, without --sizes")
    add("--layers", type=flags.positive, help="keep only the first layers, for a quick run")
    add("--steps", type=flags.positive, help="timed steps (default: 256; 32 on a CPU; 512 for serving)")
    flags.add_text_flags(parser)
    add("--tasks", default="forced", help="on a checkpoint: tasks of sfi eval (default: the teacher-forced ones)")
    add(
        "--samples",
        type=flags.positive,
        default=1,
        help="on a checkpoint: documents for each task; replies: those scored",
    )
    add("--policies", type=flags.names, default=",".join(presets.POLICIES), help="presets: any of %(default)s")
    add("--eight-bit", type=flags.names, default=[], help=f"presets: again with any of {','.join(presets.EIGHT_BIT)}")
    add("--plot", metavar="FILE", type=Path, help=f"presets: the PNG (default: {_PLOT_NAME}, beside the JSON or here)")
    add("--prefill-share", type=float, help="prefill: hold the read share to this, as random weights need")
    add(
        "--new-tokens",
        type=flags.positive,
        help="exact, replies: default: 256 on a checkpoint, or else 512; 32 on a CPU",
    )
    add("--prompts", metavar="FILE", action="append", help="replies: as in sfi eval (default: tasks chat and code)")
    add("--greedy", action="store_true", help="replies: do not sample")
    add("--draft-weights", choices=["int8"], help="exact: also time the loop with these weights for its drafts")
    servers = f"serving: any of {','.join(list(serving.SERVERS)[1:])} (default: %(default)s)"
    add("--servers", type=flags.names, default="dense-fp8,sfi,sfi-fp8", help=servers)
    add("--quoting", action="store_true", help="serving: force each reply to quote its prompt, which suits drafts")
    add("--vllm-flags", metavar="FLAGS", help="serving: more flags for each server, as --vllm-flags='--block-size 32'")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    flags.add_shared_flags(parser)


@torch.no_grad()
def _bench(arguments: argparse.Namespace) -> None:
    if arguments.cache_dtype in LOW_BIT_DTYPES and arguments.only in _PARTS_WITHOUT_CODES:
        raise ValueError(f"--cache-dtype does not apply to --only {arguments.only}.")
    check_writable(arguments.json)
    check_writable(arguments.plot)
    job = Job(arguments, flags.checked_options(arguments), *flags.placement_of(arguments))
    results = setting_of(job.device, job.dtype) | {"model": job.name, "random_weights": job.is_random}
    results |= {"layers": layer_count(job.model_config), "options": options_of(job.config), "sampling": SAMPLING}
    print(f"{job.name}{' (random weights)' * job.is_random}; {describe(results)}", flush=True)
    log.handlers = [logging.StreamHandler(sys.stderr)]
    log.setLevel(logging.INFO)
    if arguments.only not in ("serving", "start-up"):  # whose processes need the device to themselves
        settle_graph_launches(job.device)
    measure, table, _ = _PARTS[arguments.only]
    for result in measure(job):
        results[arguments.only.replace("-", "_")] = result
        write_json(arguments.json, results)
    print(f"\n{table(result)}", flush=True)
    if arguments.only != "presets" or job.is_random:
        return
    path = arguments.plot or (arguments.json.parent if arguments.json else Path()) / _PLOT_NAME
    try:
        presets.plot(results, path)
    except OSError as error:
        print(f"The plot is left out, since {path} cannot be written: {error.strerror}. Use --plot.", file=sys.stderr)
    else:
        print(f"The plot is in {path}.")
