"""The overlapped loop: it queues rounds on the device, and takes their tokens while later ones run."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.loop import Loop
from sfi_compile.decode.engine.replays import Timings
from sfi_compile.decode.engine.transcript import Column
from sfi_compile.decode.speculative.costs import PLAIN
from sfi_compile.decode.speculative.phases import Phases
from sfi_compile.decode.speculative.planner import RoundPlan

# Steps whose tokens the host fetches together, while a GPU runs the next as many. A drafter plans between them.
_BURST, _DRAFTERS_BURST = 8, 4


class _Queued(NamedTuple):
    plan: RoundPlan | None
    wait: Callable[[], tuple[list[Any], Timings]]  # for results, log-probabilities, slow shares and likely tokens
    logits: list[Tensor | None]  # of each round


def run_overlapped(loop: Loop, first_logits: Tensor) -> Iterator[Column]:
    transcript, drafter = loop.transcript, loop.drafter
    logits, logprobs = loop.kept(outcome := loop.rounds.take_one(first_logits))
    loop.record(
        transcript.taken_from(outcome.results.tolist()), logits, None if logprobs is None else logprobs.tolist(), None
    )
    yield from loop.new_columns()
    queued: deque[_Queued] = deque()
    burst = 1 if not loop.on_gpu else _BURST if drafter is None else _DRAFTERS_BURST
    while loop.goes_on():
        plan = loop.plan()
        unqueued = max(transcript.left) - sum(len(each.logits) for each in queued)
        # A draft needs the newest token, but steps do not, so a GPU gets the next ones ahead of time.
        if plan is None and unqueued > 0:
            queued.append(_queue_steps(loop, min(burst, unqueued)))
            if loop.on_gpu and len(queued) == 1:
                continue
        elif drafter is not None and plan is not None and not queued:
            if plan.draft_steps:
                drafter.queue_draft_steps(plan)
                yield from loop.new_columns(is_ahead=True)
            outcome, likely = drafter.queue_verification(plan, Phases.verify)
            logits, logprobs = loop.kept(outcome)
            fetched = outcome.results[None], None if logprobs is None else logprobs[None], None, *likely
            queued.append(_Queued(plan, loop.replays.fetch(*fetched), [logits]))
        # On a GPU, the caller takes the last round's tokens while this one runs.
        yield from loop.new_columns(is_ahead=True)
        _receive(loop, queued.popleft())
        if not loop.on_gpu:
            yield from loop.new_columns()
    while queued and any(transcript.left):
        _receive(loop, queued.popleft())
    yield from loop.new_columns(is_ahead=bool(queued))


def _queue_steps(loop: Loop, count: int) -> _Queued:
    steps, all_logits = [], []
    with loop.replays.timing(PLAIN):
        for _ in range(count):
            logits, logprobs = loop.kept(outcome := loop.queue_step(loop.rounds.take_one))
            steps.append((outcome.results.clone(), logprobs, loop.slow_share()))
            all_logits.append(logits)
    stacked = (None if each[0] is None else torch.stack(each) for each in zip(*steps, strict=True))
    return _Queued(None, loop.replays.fetch(*stacked), all_logits)


def _receive(loop: Loop, queued: _Queued) -> None:
    (all_results, logprobs, shares, *likely), timings = queued.wait()
    if loop.drafter is not None and queued.plan is not None:
        loop.drafter.recycle(queued.plan, *likely)
    for number, (results, logits) in enumerate(zip(all_results, queued.logits, strict=True)):
        taken, own_timings = loop.transcript.taken_from(results), [] if number else timings
        if loop.drafter is not None:
            loop.drafter.count(queued.plan, taken, own_timings, loop.transcript.lengths, loop.transcript.left)
        loop.record(taken, logits, logprobs and logprobs[number], shares and shares[number])
