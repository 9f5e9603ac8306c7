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
    wait: Callable[[], tuple[list[Any], Timings]]  # for results, log-probabilities, slow shares and facts
    logits: list[Tensor | None]  # of each round


def run_overlapped(loop: Loop, first_logits: Tensor) -> Iterator[Column]:
    transcript = loop.transcript
    logits, logprobs = loop.kept(outcome := loop.rounds.take_one(first_logits))
    taken = transcript.taken_from(outcome.results.tolist())
    loop.record(taken, logits, None if logprobs is None else logprobs.tolist(), None)
    yield from loop.new_columns()
    queued: deque[_Queued] = deque()
    burst = 1 if not loop.on_gpu else _BURST if loop.drafter is None else _DRAFTERS_BURST
    while loop.goes_on():
        plan = loop.plan(sum(each.plan.width if each.plan else len(each.logits) for each in queued))
        unqueued = max(transcript.left) - sum(len(each.logits) for each in queued)
        waits = plan is not None and plan.waits
        if unqueued > 0 and not (waits and queued):
            queued.append(_queue_steps(loop, min(burst, unqueued)) if plan is None else _queue_round(loop, plan))
            # Trees grow on the device, so a GPU gets its next work before the host has seen the result of this.
            if loop.on_gpu and len(queued) == 1 and not waits:
                continue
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
    return _Queued(None, loop.replays.fetch(*stacked, loop.drafter.facts() if loop.drafter else None), all_logits)


def _queue_round(loop: Loop, plan: RoundPlan) -> _Queued:
    assert loop.drafter is not None
    logits, logprobs = loop.kept(outcome := loop.drafter.queue(plan, Phases.verify))
    fetched = outcome.results[None], None if logprobs is None else logprobs[None], None
    return _Queued(plan, loop.replays.fetch(*fetched, loop.drafter.facts(has_looked=True)), [logits])


def _receive(loop: Loop, queued: _Queued) -> None:
    (all_results, logprobs, shares, facts), timings = queued.wait()
    for number, (results, logits) in enumerate(zip(all_results, queued.logits, strict=True)):
        taken, own_timings = loop.transcript.taken_from(results), [] if number else timings
        if loop.drafter is not None:
            loop.drafter.count(queued.plan, taken, facts, own_timings, loop.transcript.progress)
        loop.record(taken, logits, logprobs and logprobs[number], shares and shares[number])
