"""A checkpoint continues prose and code, and quotes: how many drafts stand, and how fast the whole loop is."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.bench.exact.costs import kept_share, loop_lines
from sfi_compile.bench.exact.runs import DRAFTED, Prompted
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.sweep import TUNED_DENSE, positions_for
from sfi_compile.bench.timing import progress
from sfi_compile.evaluation.results import format_table
from sfi_compile.evaluation.tasks import Corpus, TaskWriter
from sfi_compile.instruments import OwnLoop
from sfi_compile.models.tokenizers import load_tokenizer

TASKS = ("prose", "code", "quote")
_DENSE_STEPS = 12
_COPIED_RUN = 8  # tokens
_OPENING = 48  # more tokens of the reply that the prompt gives away, or a small model would not go on quoting


@dataclass(frozen=True)
class Prompt:
    task: str
    seed: int  # of the first row; each other has the next
    rows: list[list[int]]


@dataclass(frozen=True)
class Acceptance:
    task: str
    kept_share: float
    rounds: int
    reach: list[float]  # the share of drafts whose first 1, 2, ... tokens all stood
    copied_share: float


def write_prompts(
    source: ModelSource, tasks: Sequence[str], prose: str, code: str, context: int, new: int, samples: int, rows: int
) -> list[Prompt]:
    """Those of `sfi eval`, but the model writes the reply itself."""
    writer = TaskWriter(load_tokenizer(source.name), context, _OPENING + new)
    corpora = (
        Corpus("The text (see --text)", writer.encode(prose)),
        Corpus("The code (see --code)", writer.encode(code)),
    )
    batches: dict[tuple[str, int], list[list[int]]] = defaultdict(list)
    for seed in range(samples * rows):
        for document in writer.write(tasks, *corpora, seed):
            for trial in document.trials:
                batches[trial.task, seed - seed % rows].append(
                    document.tokens + trial.question + trial.reply[:_OPENING]
                )
    source.check_length(max(len(row) for batch in batches.values() for row in batch) + new)
    return [Prompt(*key, batch) for key, batch in batches.items()]


def measure(
    model: Any, prompts: list[Prompt], configs: list[Config], context: int, new_tokens: int, draft_weights: str | None
) -> Iterator[dict[str, Any]]:
    """Fixed drafts under each of `configs`, and the whole loop under the first."""
    own = OwnLoop(model, len(prompts[0].rows))
    for prompt in prompts:
        progress(f"exact mode on {prompt.task}, seed {prompt.seed}")
        own.prefill([torch.tensor(row) for row in prompt.rows], max(new_tokens, positions_for(_DENSE_STEPS)))
        # A small model's greedy text soon repeats itself, which is easy to draft. But a sampled quote soon strays.
        prompted = Prompted(own, configs[0], samples=prompt.task != "quote")
        drafts = [_fixed_drafts(replace(prompted, config=config), context, new_tokens) for config in configs]
        # On either side of the loop, since a CPU's speed drifts.
        before, loops = prompted.dense_steps(_DENSE_STEPS), prompted.loops(new_tokens, draft_weights)
        dense = min((before[sdpa] + after) / 2 for sdpa, after in prompted.dense_steps(_DENSE_STEPS).items())
        loops = {name: {**loop, "tuned_dense_milliseconds": dense} for name, loop in loops.items()}
        yield {"task": prompt.task, "seed": prompt.seed, "batch": len(prompt.rows), "drafts": drafts, **loops}


def _fixed_drafts(prompted: Prompted, context: int, new_tokens: int) -> dict[str, Any]:
    loop = prompted.with_fixed_drafts(new_tokens)
    copied = list(map(_copied_share, prompted.loop.ids.tolist(), torch.stack(loop.written, 1).tolist()))
    return {
        "kept_share": kept_share(prompted.config, context),
        "rounds_by_accepted": [loop.accepted.count(count) for count in range(DRAFTED + 1)],
        "copied_share": statistics.fmean(copied),
        "least_copied_share": min(copied),
    }


def _copied_share(prompt: list[int], written: list[int]) -> float:
    """Of the new tokens, those that end a run which the prompt or the reply has had before."""
    tokens = prompt + written
    runs = [tuple(tokens[max(end - _COPIED_RUN, 0) : end]) for end in range(1, len(tokens) + 1)]
    return 1 - len(set(runs[len(prompt) :]) - set(runs[: len(prompt)])) / len(written)


def pooled(trials: list[dict[str, Any]]) -> list[Acceptance]:
    groups: dict[tuple[float, str], list[dict[str, Any]]] = defaultdict(list)
    for trial in trials:
        for drafts in trial["drafts"]:
            groups[float(drafts["kept_share"]), trial["task"]].append(drafts)
    found = []
    for (share, task), members in sorted(groups.items(), key=lambda item: (-item[0][0], TASKS.index(item[0][1]))):
        counts = [sum(each) for each in zip(*(member["rounds_by_accepted"] for member in members), strict=True)]
        reach = [sum(counts[length:]) / max(sum(counts), 1) for length in range(1, len(counts))]
        copied = statistics.mean(member["copied_share"] for member in members)
        found.append(Acceptance(task, share, sum(counts), reach, copied))
    return found


def table(result: dict[str, Any]) -> str:
    fixed = [["task", "kept", "rounds", "first token", "acceptance", "tokens a round", "copied"]]
    for each in pooled(result["trials"]):
        rates = [f"{each.reach[0]:.1%}", f"{sum(each.reach) / DRAFTED:.1%}", f"{1 + sum(each.reach):.2f}"]
        fixed.append([each.task, f"{each.kept_share:.1%}", str(each.rounds), *rates, f"{each.copied_share:.0%}"])
    whole = [["task", "exact", TUNED_DENSE, "speed-up", "acceptance", "tokens a round", "slow share"]]
    for task in TASKS:
        whole += loop_lines(task, [trial for trial in result["trials"] if trial["task"] == task])
    return (
        f"Drafts of {DRAFTED} steps, with no look-up\n{format_table(fixed)}\n\n"
        f"Milliseconds a token, with drafts as exact mode chooses them\n{format_table(whole)}"
    )
