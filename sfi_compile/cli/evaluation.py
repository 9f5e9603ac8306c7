"""`sfi eval`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench import request
from sfi_compile.checks import check_choice, checked_number
from sfi_compile.cli import flags
from sfi_compile.evaluation import plots, retention, summary, verdict
from sfi_compile.evaluation.comparison import BASELINES, Comparison
from sfi_compile.evaluation.inputs.plan import TASKS, Plan
from sfi_compile.evaluation.inputs.prompts import Prompts
from sfi_compile.evaluation.inputs.trials import Document
from sfi_compile.evaluation.policies import policies_for
from sfi_compile.evaluation.readers import Readers
from sfi_compile.evaluation.results import check_writable, describe, options_of, setting_of, write_json
from sfi_compile.instruments import most_read_whole
from sfi_compile.models.config import position_limit
from sfi_compile.models.loading import load_config, load_model, tokenizer_for

_PRESETS = ("default", "fast", "paper")
_GPU_CONTEXT, _CPU_CONTEXT = 32000, 7680
_GPU_SAMPLES, _CPU_SAMPLES = 4, 2
_TASK_FLAGS = ("tasks", "text", "code", "samples", "reasoning_tokens")


def add_command(commands: Any) -> None:
    parser = commands.add_parser("eval", help="say whether SFI is safe on a model and its prompts, and how much faster")
    parser.set_defaults(run=_evaluate)
    add_task_flags(parser)
    add = parser.add_argument
    add("--prompts", metavar="FILE", action="append", help="your own, as JSON Lines, in place of the tasks")
    add("--max-new-tokens", type=flags.positive, default=512, help="of an answer to those (default: %(default)s)")
    add("--thinking", action="store_true", help="let their chat template turn the model's thinking on")
    add("--max-kl", type=float, help="exit with 1 if --preset is more above the floor, or skips nothing")
    add("--presets", type=flags.names, default=",".join(_PRESETS), help="beside --preset; default: %(default)s")
    add("--also", metavar="SELECTED,RECENT", type=_budget, action="append", default=[], help="another budget to run")
    add("--baselines", type=flags.names, default="fp8", help=f"any of {','.join(BASELINES)}; default: %(default)s")
    add("--batch", type=flags.positive, help="rows in the timed steps (default: 4, or what fits; 1 on a CPU)")
    add("--no-timing", action="store_true", help="leave speed and memory out")
    add("--json", metavar="FILE", type=Path, help="also write the results here")
    add("--plots", metavar="FOLDER", type=Path, help="write quality.png and retention.png here")
    flags.add_shared_flags(parser)


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, a local folder, or a PEFT adapter")
    flags.add_text_flags(parser)
    add("--tasks", help=f"default: forced. Any of {', '.join(TASKS)}")
    usual = f"{_GPU_CONTEXT}; {_CPU_CONTEXT} on a CPU; at most what the model and the texts have"
    add("--context", type=flags.positive, help=f"tokens in a document, and in the timing (default: {usual})")
    add("--steps", type=flags.positive, default=256, help="for prose, code, quote and table (default: %(default)s)")
    add("--reasoning-tokens", type=flags.positive, help="default: 3 times what SFI reads whole, at most the context")
    usual = f"{_GPU_SAMPLES}; {_CPU_SAMPLES} on a CPU"
    add("--samples", type=flags.positive, help=f"documents of each kind (default: {usual})")
    add("--seed", type=int, default=0, help="of the first sample (default: %(default)s)")


def plan_of(arguments: argparse.Namespace, configs: list[Config], device: torch.device) -> Plan:
    samples, context = (_GPU_SAMPLES, _GPU_CONTEXT) if device.type == "cuda" else (_CPU_SAMPLES, _CPU_CONTEXT)
    arguments.samples = arguments.samples or samples
    arguments.tasks = arguments.tasks or "forced"
    return Plan(arguments, load_config(arguments.model), tokenizer_for(arguments.model), configs, context)


def _budget(text: str) -> dict[str, int]:
    selected, _, recent = text.partition(",")
    if not (selected.isdecimal() and recent.isdecimal()):
        raise argparse.ArgumentTypeError(f"must be two integers such as 200,64, not {text!r}")
    return {"selected": int(selected), "recent": int(recent)}


@torch.no_grad()
def _evaluate(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    named = flags.checked_options(arguments)
    device, dtype = flags.placement_of(arguments)
    model_config = load_config(arguments.model)
    tokenizer = tokenizer_for(arguments.model)
    chosen = [named | budget | {"tokenizer": tokenizer} for budget in [dict[str, int](), *arguments.also]]
    policies, matched = policies_for(chosen, arguments.presets), policies_for(chosen, [])
    configs: list[Any] = [policy.decoding for policy in policies]
    documents, ids, inputs = _inputs(arguments, configs, device)
    if arguments.max_kl is not None and all(trial.blanks for each in documents for trial in each.trials):
        raise ValueError("--max-kl needs a teacher-forced task, since only those have a KL.")
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
    check_writable(arguments.json)

    results: dict[str, Any] = setting_of(device, dtype)
    results |= {"model": arguments.model, **inputs, "options": options_of(configs[0])}
    print(f"{arguments.model}, context {inputs['context']}; {describe(results)}", flush=True)
    if (whole := most_read_whole(configs[0])) >= max(each.positions_needed for each in documents):
        _tell(f"Up to {whole} positions SFI reads everything, so it will skip nothing here.")
    readers = Readers(load_model(arguments.model, model_config, device, dtype), configs[0].compiler)
    if arguments.batch and not arguments.no_timing:
        request.check_batch(readers, inputs["context"], arguments.batch)
    comparison = Comparison(readers, tokenizer, policies, matched, arguments.baselines, arguments.cache_dtype)
    _score(comparison, documents, results, arguments.json)
    print(f"\n{summary.tables(results['summary'])}", flush=True)
    if arguments.plots:
        _plot(readers, documents, chosen[0], results, arguments.plots)
    if not arguments.no_timing:
        _tell("Timing...")
        results["timing"] = request.measure(
            readers, policies, ids, inputs["context"], arguments.batch, arguments.cache_dtype
        )
    bound = verdict.BOUND if arguments.max_kl is None else arguments.max_kl
    results["verdict"] = verdict.judge(results, policies, bound)
    write_json(arguments.json, results)
    print(f"\n{verdict.text(results)}")
    own = results["verdict"]["policies"][0]
    return int(arguments.max_kl is not None and (own["outcome"] == verdict.OVER or "kl" not in own))


def _check_flags(arguments: argparse.Namespace) -> None:
    for name in arguments.baselines:
        check_choice("baseline", name, BASELINES)
    for name in arguments.presets:
        check_choice("preset", name, _PRESETS)
    if arguments.max_kl is not None:
        checked_number("--max-kl", arguments.max_kl, 0)
    if arguments.prompts and (given := [name for name in _TASK_FLAGS if getattr(arguments, name)]):
        raise ValueError(
            f"--prompts takes the place of the tasks, so it cannot go with --{given[0].replace('_', '-')}."
        )


def _inputs(
    arguments: argparse.Namespace, configs: list[Config], device: torch.device
) -> tuple[list[Document], list[int], dict[str, Any]]:
    """The documents, a text to time on, and what the results say of them."""
    if not arguments.prompts:
        plan = plan_of(arguments, configs, device)
        described = {"text": arguments.text, "code": arguments.code, "context": plan.context, "seeds": plan.seeds}
        return plan.documents + plan.reasoning, plan.prose.tokens, described
    limit = position_limit(load_config(arguments.model))
    prompts = Prompts(arguments.prompts, configs[0].tokenizer, limit, arguments.max_new_tokens, arguments.thinking)
    ids = [token for each in prompts.documents for token in each.tokens + each.trials[0].question]
    described = {name: getattr(arguments, name) for name in ("prompts", "max_new_tokens", "thinking")}
    return prompts.documents, ids, described | {"context": arguments.context or prompts.median_length}


def _score(comparison: Comparison, documents: list[Document], results: dict[str, Any], path: Path | None) -> None:
    from tqdm import tqdm

    groups = comparison.groups(documents)
    if comparison.refusal:
        _tell(f"sfi_compile.generate cannot run this model, so torch.compile does: {comparison.refusal}.")
    results |= {"way_in": "torch.compile" if comparison.refusal else "generate", "trials": []}
    total, done = sum(len(each.trials) for each in documents), 0
    style = {"smoothing": 0, "leave": False, "bar_format": "{l_bar}{bar}| {elapsed}<{remaining}"}
    with tqdm(total=total, disable=None, **style) as bar:
        for group in groups:
            results["trials"] += comparison.run(group, lambda trials: bar.update(min(trials, total - bar.n)))
            results |= {"rewritten_layers": comparison.rewritten, "dense_layers": comparison.dense_layers}
            results["summary"] = summary.summarise(results["trials"])
            write_json(path, results)
            done += sum(len(each.trials) for each in group.documents)
            if bar.disable:
                _tell(f"Scored {done} of {total} trials.")


def _plot(
    readers: Readers, documents: list[Document], options: dict[str, Any], results: dict[str, Any], folder: Path
) -> None:
    plots.plot_quality(results, folder / "quality.png")
    prose = ((each, trial) for each in documents for trial in each.trials if trial.task == "prose" and trial.reply)
    if results["rewritten_layers"] and (case := next(prose, None)):
        reader = readers.plain()
        reader.prefill([case[0].tokens], len(case[1].reply))
        results["retention"] = retention.trace(reader, options, case[1].reply[:-1])
        plots.plot_retention(results, folder / "retention.png")


def _tell(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
