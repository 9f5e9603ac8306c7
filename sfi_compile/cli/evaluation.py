"""`sfi eval`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.checks import check_choice
from sfi_compile.cli import flags
from sfi_compile.evaluation import plots, summary
from sfi_compile.evaluation.comparison import BASELINES, Comparison
from sfi_compile.evaluation.plan import CONTEXT, TASKS, Plan
from sfi_compile.evaluation.results import check_writable, describe, options_of, setting_of, write_json
from sfi_compile.models.loading import load_config, load_model
from sfi_compile.models.tokenizers import load_tokenizer


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure what SFI costs in quality, beside the dense model")
    parser.set_defaults(run=_evaluate)
    add_task_flags(parser)
    add = parser.add_argument
    add("--also", metavar="SELECTED,RECENT", type=_budget, action="append", default=[], help="another budget to run")
    add("--baselines", type=flags.names, default=",".join(BASELINES), help="beside dense; default: %(default)s")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plots", metavar="FOLDER", type=Path, help="write quality.png and retention.png here")
    flags.add_shared_flags(parser)


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name or a local folder")
    flags.add_text_flags(parser)
    add("--tasks", default="forced,free,reasoning", help=f"default: %(default)s. Any of {', '.join(TASKS)}")
    add("--context", type=flags.positive, help=f"tokens in a document (default: {CONTEXT}, or what the model allows)")
    add("--steps", type=flags.positive, default=256, help="for prose, code, quote and table (default: %(default)s)")
    add("--reasoning-tokens", type=flags.positive, help="default: 3 times what SFI reads whole, at most the context")
    add("--samples", type=flags.positive, help="documents of each kind (default: 8; 2 on a CPU)")
    add("--seed", type=int, default=0, help="of the first sample (default: %(default)s)")


def plan_of(arguments: argparse.Namespace, configs: list[Config], device: torch.device) -> Plan:
    arguments.samples = arguments.samples or (8 if device.type == "cuda" else 2)
    return Plan(arguments, load_config(arguments.model), load_tokenizer(arguments.model), configs)


def _budget(text: str) -> dict[str, int]:
    selected, _, recent = text.partition(",")
    if not (selected.isdecimal() and recent.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be two integers such as 200,64, not {text!r}")
    return {"selected": int(selected), "recent": int(recent)}


@torch.no_grad()
def _evaluate(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    for name in arguments.baselines:
        check_choice("baseline", name, BASELINES)
    options = flags.checked_options(arguments)
    budgets = {Config(**each): each for each in (options, *(options | budget for budget in arguments.also))}
    device, dtype = flags.placement_of(arguments)
    plan = plan_of(arguments, list(budgets), device)
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
    check_writable(arguments.json)
    model = load_model(arguments.model, load_config(arguments.model), device, dtype)
    results = setting_of(device, dtype) | {name: getattr(arguments, name) for name in ("model", "text", "code")}
    results |= {"context": plan.context, "seeds": plan.seeds, "options": options_of(Config(**options)), "trials": []}
    seeds = ", ".join(map(str, plan.seeds))
    print(f"{arguments.model}, context {plan.context}, seeds {seeds}; {describe(results)}", flush=True)
    if plan.remark:
        print(plan.remark, file=sys.stderr)
    comparison = Comparison(model, plan, list(budgets.values()), arguments.baselines)
    for _ in tqdm(comparison.run(results, bool(arguments.plots)), total=plan.trial_count, unit="trial", smoothing=0):
        results["summary"] = summary.summarise(results["trials"])
        write_json(arguments.json, results)
    print(f"\n{summary.tables(results['summary'])}")
    if arguments.plots:
        plots.plot_quality(results, arguments.plots / "quality.png")
    if "retention" in results:
        plots.plot_retention(results, arguments.plots / "retention.png")
