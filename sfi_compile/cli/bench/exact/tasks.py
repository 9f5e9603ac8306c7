"""A checkpoint continues prose and code, and quotes: how many drafts stand, and how fast the whole loop is."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sfi_compile.backend.tokenizers import load_tokenizer
from sfi_compile.cli.bench.exact.costs import loop_cells
from sfi_compile.cli.bench.exact.runs import DRAFTED, Prompted
from sfi_compile.cli.bench.models import ModelSource
from sfi_compile.cli.bench.sweep import TUNED_DENSE, positions_for
from sfi_compile.cli.bench.timing import progress
from sfi_compile.cli.evaluation.tasks import Corpus, TaskWriter
from sfi_compile.cli.outputs import format_table
from sfi_compile.config import Config
from sfi_compile.decode.cache import Cache
from sfi_compile.decode.models import Decoder
from sfi_compile.decode.prefill import feed_prompts
from sfi_compile.kernels.buffers import Policy
from sfi_compile.kernels.verification import MOST_QUERIES

TASKS = ("prose", "code", "quote")
_DENSE_STEPS = 10


@dataclass(frozen=True)
class Prompt:
    task: str
    seed: int
    tokens: list[int]


def write_prompts(source: ModelSource, prose: str, code: str, context: int, new: int, samples: int) -> list[Prompt]:
    """Those of `sfi eval`, but the model writes the reply itself."""
    writer = TaskWriter(load_tokenizer(source.name), context, new)
    corpora = (
        Corpus("The text (see --text)", writer.encode(prose)),
        Corpus("The code (see --code)", writer.encode(code)),
    )
    prompts = [
        Prompt(trial.task, seed, document.tokens + trial.question + trial.reply[:1])
        for seed in range(samples)
        for document in writer.write(TASKS, *corpora, seed)
        for trial in document.trials
    ]
    source.check_length(max(len(prompt.tokens) for prompt in prompts) + new)
    return prompts


def measure(model: Any, prompts: list[Prompt], config: Config, new_tokens: int) -> Iterator[dict[str, Any]]:
    if config.max_interval <= DRAFTED or Policy.of(config).budget >= len(prompts[0].tokens):
        raise ValueError(f"Drafts need a --max-interval above {DRAFTED}, and a context that is longer than the budget.")
    decoder = Decoder(model)
    decoder.check_reach(max(len(prompt.tokens) for prompt in prompts) + new_tokens)
    cache = Cache(decoder, 1)
    for prompt in prompts:
        progress(f"exact mode on {prompt.task}, seed {prompt.seed}")
        ids = torch.tensor([prompt.tokens])
        cache.make_room(list(ids), max(new_tokens, positions_for(_DENSE_STEPS)) + MOST_QUERIES)
        prompted = Prompted(decoder, cache, ids, feed_prompts(decoder, cache, list(ids)), config)
        accepted = prompted.with_fixed_drafts(new_tokens).accepted
        dense = min(prompted.dense_steps(_DENSE_STEPS).values())
        yield {
            "task": prompt.task,
            "seed": prompt.seed,
            "rounds_by_accepted": [accepted.count(count) for count in range(DRAFTED + 1)],
            "loop": {**prompted.exact(new_tokens), "tuned_dense_milliseconds": dense},
        }


def reach_by_task(trials: list[dict[str, Any]]) -> dict[str, list[float]]:
    """For each task, the share of drafts whose first 1, 2, ... tokens all stood."""
    reach = {}
    for task in TASKS:
        counts = [
            sum(each) for each in zip(*(t["rounds_by_accepted"] for t in trials if t["task"] == task), strict=True)
        ]
        if sum(counts):
            reach[task] = [sum(counts[length:]) / sum(counts) for length in range(1, len(counts))]
    return reach


def table(result: dict[str, Any]) -> str:
    fixed = [["task", "first token", "acceptance", "tokens a round"]]
    whole = [["task", "exact", TUNED_DENSE, "speed-up", "acceptance", "tokens a round", "slow share"]]
    for task, reach in reach_by_task(result["trials"]).items():
        fixed.append([task, f"{reach[0]:.1%}", f"{sum(reach) / DRAFTED:.1%}", f"{1 + sum(reach):.2f}"])
        whole.append([task, *loop_cells([trial["loop"] for trial in result["trials"] if trial["task"] == task])])
    return (
        f"Drafts of {DRAFTED} fast steps that keep {result['kept_share']:.1%} of the context, with no look-up\n"
        f"{format_table(fixed)}\n\nMilliseconds a token, with drafts as exact mode chooses them\n{format_table(whole)}"
    )
