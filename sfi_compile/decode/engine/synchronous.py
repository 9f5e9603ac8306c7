"""The synchronous loop: one column at a time, for logits processors. They may keep state, so they never see a draft.

After a verifying pass, each column is chosen from its logits as if a step had given them. That goes on for as long as
every row's choice is in its tree.
"""

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.loop import Loop
from sfi_compile.decode.engine.rounds import Outcome
from sfi_compile.decode.engine.transcript import Column, Taken
from sfi_compile.decode.speculative.costs import PLAIN
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.kernels.drafts import Trees


class _Chosen(NamedTuple):
    tokens: Tensor  # [B, N]
    paths: list[list[int]]  # the node that each was chosen at
    taken: list[Taken]


def run_synchronously(loop: Loop, first_logits: Tensor) -> Iterator[Column]:
    transcript, drafter, rounds, phases = loop.transcript, loop.drafter, loop.rounds, loop.engine.phases
    rounds.take((yield from _choose(loop, first_logits, None)).tokens, 1)
    while loop.goes_on():
        plan, before = loop.plan(), transcript.progress
        if drafter is None or phases is None or plan is None:
            with loop.replays.timing(PLAIN):
                logits = loop.queue_step(lambda logits: logits)
            chosen = yield from _choose(loop, logits, None, loop.slow_share())
        else:
            scored = drafter.queue(plan, Phases.score)
            # A row that ends on the way stays at its own last token, and its length on the device may be gone by then.
            lengths, chosen = rounds.batch.lengths.clone(), (yield from _choose(loop, scored.logits, scored.trees))
            paths, numbers = (
                torch.tensor(each, device="cpu").to(lengths.device)
                for each in (chosen.paths, [each.number for each in chosen.taken])
            )
            phases.keep(scored, paths, (numbers - 1).clamp(min=0), lengths * (numbers > 0))
        rounds.take(chosen.tokens, chosen.tokens.shape[1])
        (facts,), timings = loop.replays.fetch(drafter.facts() if drafter else None)()
        if drafter is not None:
            drafter.count(plan, chosen.taken, facts, timings, before)


def _choose(
    loop: Loop, logits: Tensor, trees: Trees | None, slow_share: Any = None
) -> Generator[Column, None, _Chosen]:
    """Chooses columns from `logits` [B, W, V], along any trees."""
    transcript, rounds = loop.transcript, loop.rounds
    columns: list[Tensor] = []
    got: list[list[int]] = [[] for _ in transcript.left]
    paths, children_of = [[0] for _ in got], [{}] * len(got) if trees is None else _children_in(trees)
    while True:
        nodes = (
            torch.stack([own[path[-1]] for own, path in zip(logits, paths, strict=True)]) if columns else logits[:, 0]
        )
        columns.append(rounds.sampler.pick(loop.rules.scores_of(nodes), rounds.made + len(columns)))
        taken = transcript.taken_from(rounds.sampler.reported(columns[-1]).tolist())
        children = [
            own.get((path[-1], each.tokens[0])) if each.number else None
            for own, path, each in zip(children_of, paths, taken, strict=True)
        ]
        was_drafted = all(child is not None for child, each in zip(children, taken, strict=True) if each.number)
        share = 0.0 if was_drafted else None if slow_share is None else float(slow_share)
        kept, logprobs = loop.kept(Outcome(columns[-1], nodes[:, None]))
        loop.record(taken, kept, None if logprobs is None else logprobs.tolist(), share)
        got = [tokens + each.tokens for tokens, each in zip(got, taken, strict=True)]
        yield from loop.new_columns()
        running = [child for child, left in zip(children, transcript.left, strict=True) if left]
        if not running or None in running:
            return _Chosen(
                torch.cat(columns, 1), paths, [Taken(len(each), max(len(each) - 1, 0), each) for each in got]
            )
        for path, child, left in zip(paths, children, transcript.left, strict=True):
            path.append(child if child and left else path[-1])


def _children_in(trees: Trees) -> list[dict[tuple[int, int], int]]:
    """Each row's nodes, by their parent and token."""
    rows = zip(trees.parents.tolist(), trees.tokens.tolist(), trees.sizes.tolist(), strict=True)
    return [{(parents[node], tokens[node]): node for node in range(1, size)} for parents, tokens, size in rows]
