"""The overlapped loop: it queues rounds on the device, and takes their tokens while later ones run."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.decode.engine.loop import Loop
from sfi_compile.decode.engine.replays import Timings
from sfi_compile.decode.engine.transcript import Column
from sfi_compile.decode.speculative.costs import DENSE
from sfi_compile.decode.speculative.planner import RoundPlan

# Steps whose tokens the host fetches together, while a GPU runs the next as many. Exact mode plans between them.
_BURST, _EXACT_BURST = 8, 4


class _Queued(NamedTuple):
    plan: RoundPlan | None
    wait: Callable[[], tuple[list[Any], Timings]]
    logits: list[Tensor | None]  # of each round


def run_overlapped(loop: Loop, first_logits: Tensor) -> Iterator[Column]:
    transcript, drafter = loop.transcript, loop.drafter
    results, logits = loop.rounds.take_one(first_logits)
    loop.record(transcript.taken_from(results.tolist()), loop.kept(logits), None)
    yield from loop.new_columns()
    queued: deque[_Queued] = deque()
    burst = 1 if not loop.on_gpu else _BURST if drafter is None else _EXACT_BURST
    while loop.goes_on():
        plan = None if drafter is None else drafter.plan()
        unqueued = max(transcript.left) - sum(len(each.logits) for each in queued)
        # A draft needs the newest token, but steps do not, so a GPU gets the next ones ahead of time.
        if plan is None and unqueued > 0:
            queued.append(_queue_steps(loop, min(burst, unqueued)))
            if loop.on_gpu and len(queued) == 1:
                continue
        elif drafter is not None and plan is not None and not queued:
            results, logits = drafter.queue(plan)
            queued.append(_Queued(plan, loop.replays.fetch(results[None]), [loop.kept(logits)]))
        # On a GPU, the caller takes the last round's tokens while this one runs.
        yield from loop.new_columns(is_ahead=True)
        _receive(loop, queued.popleft())
        if not loop.on_gpu:
            yield from loop.new_columns()
    while queued and any(transcript.left):
        _receive(loop, queued.popleft())
    yield from loop.new_columns(is_ahead=bool(queued))


def _queue_steps(loop: Loop, count: int) -> _Queued:
    all_results, all_logits, shares = [], [], []
    with loop.replays.timing(DENSE):
        for _ in range(count):
            results, logits = loop.queue_step(loop.rounds.take_one)
            all_results.append(results.clone())
            all_logits.append(loop.kept(logits))
            if (share := loop.slow_share()) is not None:
                shares.append(share)
    return _Queued(None, loop.replays.fetch(*(torch.stack(each) for each in (all_results, shares) if each)), all_logits)


def _receive(loop: Loop, queued: _Queued) -> None:
    (all_results, *shares), timings = queued.wait()
    for number, (results, logits) in enumerate(zip(all_results, queued.logits, strict=True)):
        taken, own_timings = loop.transcript.taken_from(results), [] if number else timings
        if loop.drafter is not None:
            loop.drafter.count(queued.plan, taken, own_timings, loop.transcript.lengths, loop.transcript.left)
        loop.record(taken, logits, shares[0][number] if shares else None)
