"""The synchronous loop: one column at a time, for logits processors. They may keep state, so they never see a draft.

After a verifying pass, each column is chosen from the dense logits as if a step had given them. That goes on for as
long as every row's choice is its draft.
"""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.engine.loop import Loop
from sfi_compile.decode.engine.transcript import Column, Taken
from sfi_compile.decode.speculative.costs import DENSE


def run_synchronously(loop: Loop, first_logits: Tensor) -> Iterator[Column]:
    transcript, drafter, rounds = loop.transcript, loop.drafter, loop.rounds
    no_drafts: list[list[int]] = [[] for _ in transcript.left]
    rounds.take(*(yield from _choose(loop, first_logits, no_drafts))[:2])
    while loop.goes_on():
        plan = None if drafter is None else drafter.plan()
        before = list(transcript.lengths), list(transcript.left)
        if drafter is None or plan is None:
            with loop.replays.timing(DENSE):
                logits = loop.queue_step(lambda logits: logits)
            tokens, count, taken = yield from _choose(loop, logits, no_drafts, loop.slow_share())
        else:
            logits, history, window = drafter.queue(plan)
            drafts = [row[1 : 1 + count] for row, count in zip(window.tolist(), plan.counts, strict=True)]
            tokens, count, taken = yield from _choose(loop, logits, drafts)
            # A row that has ended on the way stays at its own last token.
            numbers = torch.tensor([each.number for each in taken], device="cpu").to(tokens.device)
            loop.extras.roll_to(history, (numbers - 1).clamp(min=0), numbers > 0)
        rounds.take(tokens, count)
        _, timings = loop.replays.fetch()()
        if drafter is not None:
            drafter.count(plan, taken, timings, *before)


def _choose(
    loop: Loop, logits: Tensor, drafts: list[list[int]], slow_share: Any = None
) -> Generator[Column, None, tuple[Tensor, int, list[Taken]]]:
    """Chooses columns from `logits` [B, W, V]. Returns the tokens [B, count], that count, and what each row took."""
    transcript, rounds = loop.transcript, loop.rounds
    columns: list[Tensor] = []
    got: list[list[int]] = [[] for _ in drafts]
    for place in range(logits.shape[1]):
        columns.append(rounds.sampler.pick(loop.rules.scores_of(logits[:, place]), rounds.made + place))
        taken = transcript.taken_from(rounds.sampler.reported(columns[-1]).tolist())
        stand = [each.tokens == draft[place : place + 1] for each, draft in zip(taken, drafts, strict=True)]
        was_drafted = place < max(map(len, drafts)) and all(stand[row] for row, each in enumerate(taken) if each.number)
        share = 0.0 if was_drafted else None if slow_share is None else float(slow_share)
        loop.record(taken, loop.kept(logits[:, place, None]), share)
        got = [tokens + each.tokens for tokens, each in zip(got, taken, strict=True)]
        yield from loop.new_columns()
        if not any(transcript.left) or not all(stand[row] for row, left in enumerate(transcript.left) if left):
            break
    return torch.cat(columns, 1), len(columns), [Taken(len(each), max(len(each) - 1, 0), each) for each in got]
