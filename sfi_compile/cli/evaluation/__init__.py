"""`sfi eval`: what SFI costs in quality on the user's model and text, beside dense and the simpler policies."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sfi_compile.backend.tokenizers import load_tokenizer
from sfi_compile.cli import flags, inputs, outputs
from sfi_compile.cli.evaluation import comparison, plots, retention, summary
from sfi_compile.cli.evaluation.plan import Plan, add_task_flags
from sfi_compile.cli.evaluation.readers import Readers
from sfi_compile.config import Config
from sfi_compile.runtime.boundaries import boundary_flags

FORMAT_VERSION = 1


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="measure what SFI costs in quality, beside the dense model")
    parser.set_defaults(run=_evaluate)
    add_task_flags(parser)
    add = parser.add_argument
    flags.add_also_flag(parser, "another budget to run")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plots", metavar="FOLDER", type=Path, help="write quality.png and retention.png here")
    flags.add_shared_flags(parser)


@torch.no_grad()
def _evaluate(arguments: argparse.Namespace) -> None:
    from tqdm import tqdm

    config = flags.config_of(arguments)
    device, dtype = flags.placement_of(arguments)
    model_config, tokenizer = inputs.load_config(arguments.model), load_tokenizer(arguments.model)
    config = replace(config, tokenizer=tokenizer)
    configs = flags.with_other_budgets(config, arguments)
    plan = Plan(arguments, model_config, tokenizer, max(map(comparison.budget_of, configs)), device)
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
    outputs.check_writable(arguments.json)

    model = inputs.load_model(arguments.model, model_config, device, dtype)
    readers = Readers(model, plan.positions_needed, config)
    results: dict[str, Any] = {
        "version": FORMAT_VERSION,
        **outputs.setting_of(device, dtype),
        "model": arguments.model,
        "text": arguments.text,
        "code": arguments.code,
        "context": plan.context,
        "seeds": plan.seeds,
        "options": outputs.options_of(config),
        "summary": [],
        "trials": [],
    }
    seeds = ", ".join(map(str, plan.seeds))
    print(f"{arguments.model}, context {plan.context}, seeds {seeds}; {outputs.describe_setting(results)}", flush=True)

    with tqdm(total=plan.steps * (1 + comparison.POLICIES_PER_BUDGET * len(configs)), unit="step", smoothing=0) as bar:
        for document in plan.all_documents(model):
            bar.set_description(f"seed {document.seed}, prefill")
            readers.load(document.tokens)
            for trial in document.trials:
                bar.set_description(f"seed {document.seed}, {trial.task}")
                records = comparison.compare(readers, trial, configs, tokenizer, bar.update)
                results["trials"] += [{"seed": document.seed, **record} for record in records]
                if arguments.plots and trial.task == "prose" and "retention" not in results:
                    results["retention"] = _retention(readers, config, trial.reply[:-1], device)
                    plots.plot_retention(results, arguments.plots / "retention.png")
            # After each document, so that a run that is stopped leaves what it has.
            results["summary"] = summary.summarise(results["trials"])
            outputs.write_json(arguments.json, results)
    print(f"\n{summary.tables(results['summary'])}")
    if arguments.plots:
        plots.plot_quality(results, arguments.plots / "quality.png")


def _retention(readers: Readers, config: Config, tokens: list[int], device: torch.device) -> dict[str, Any]:
    tokens = tokens[: retention.STEPS + 1]
    configs = {comparison.name_of(config): config, "paper": comparison.with_preset(config, "paper")}
    return {
        "boundaries": boundary_flags(config.tokenizer, tokens)[1:],
        "policies": {name: retention.trace(readers, each, tokens, device) for name, each in configs.items()},
    }
