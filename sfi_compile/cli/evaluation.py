"""`sfi eval`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from sfi_compile.cli import flags, outputs
from sfi_compile.evaluation import plots, summary
from sfi_compile.evaluation.comparison import BASELINES
from sfi_compile.evaluation.plan import CONTEXT, TASKS, Request
from sfi_compile.evaluation.run import Evaluation


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure what SFI costs in quality, beside the dense model")
    parser.set_defaults(run=_evaluate)
    add_task_flags(parser)
    add = parser.add_argument
    flags.add_also_flag(parser, "another budget to run")
    add("--baselines", type=flags.names, default=list(BASELINES), help=f"beside dense; default: {','.join(BASELINES)}")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plots", metavar="FOLDER", type=Path, help="write quality.png and retention.png here")
    flags.add_shared_flags(parser)


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name or a local folder")
    add("--text", metavar="FILE", help="long prose (default: Python's language reference)")
    add("--code", metavar="FILE", help="long source code (default: modules of Python's standard library)")
    add("--tasks", default="forced,free,reasoning", help=f"default: %(default)s. Any of {', '.join(TASKS)}")
    add("--context", type=flags.positive, help=f"tokens in a document (default: {CONTEXT}, or what the model allows)")
    add("--steps", type=flags.positive, default=256, help="for prose, code, quote and table (default: %(default)s)")
    add(
        "--reasoning-tokens",
        type=flags.positive,
        help="default: three times what SFI reads whole, and at most the context",
    )
    add("--samples", type=flags.positive, help="documents of each kind (default: 8; 2 on a CPU)")
    add("--seed", type=int, default=0, help="of the first sample (default: %(default)s)")


def _evaluate(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    evaluation = Evaluation(
        flags.fields_of(Request, arguments),
        flags.configs_of(arguments),
        arguments.baselines,
        *flags.placement_of(arguments),
    )
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
    outputs.check_writable(arguments.json)
    evaluation.load()
    results = evaluation.results
    subject = f"{arguments.model}, context {results['context']}, seeds {', '.join(map(str, results['seeds']))}"
    print(f"{subject}; {outputs.describe_setting(results)}", flush=True)
    if evaluation.remark:
        print(evaluation.remark, file=sys.stderr)
    with tqdm(total=evaluation.steps, unit="step", smoothing=0) as bar:
        for _ in evaluation.run(bar, traces_retention=bool(arguments.plots)):
            outputs.write_json(arguments.json, results)
    print(f"\n{summary.tables(results['summary'])}")
    if arguments.plots:
        plots.plot_quality(results, arguments.plots / "quality.png")
    if "retention" in results:
        plots.plot_retention(results, arguments.plots / "retention.png")
