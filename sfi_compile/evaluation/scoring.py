"""The teacher-forcing driver, which scores trials given any way to take a decode step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sfi_compile.evaluation.results import averaged, means_by_task
from sfi_compile.evaluation.tasks import Blank, Case, Trial
from sfi_compile.instruments import TakeStep

WINDOW = 256  # steps, of `kl_by_window`
_LEAST_REST = 1e-6  # what float32 logarithms can tell of 1 less a sum
LogProbs = list[dict[int, float]]  # from a server, for each token of a reply: those of the likeliest tokens


def kl_from_dense(logits: Tensor, dense_logits: Tensor) -> Tensor:
    ours, dense = (each.double().log_softmax(-1) for each in (logits, dense_logits))
    return (dense.exp() * (dense - ours)).where(dense > -torch.inf, 0).sum(-1)


class Scorer:
    """A scorer of a batch of teacher-forced trials, or of one free-running trial. Dense must be scored first."""

    def __init__(self, trials: Sequence[Trial], tokenizer: Any) -> None:
        self._trials = trials
        self._tokenizer = tokenizer
        self._dense: list[Tensor] = []

    def score(self, step: TakeStep) -> list[dict[str, Any]]:
        """A record for each trial, with its task, the number of steps and its scores."""
        return [self._free_running(self._trials[0], step)] if self._trials[0].blanks else self._teacher_forced(step)

    def _teacher_forced(self, step: TakeStep) -> list[dict[str, Any]]:
        length = max(len(trial.reply) for trial in self._trials)
        columns = torch.tensor([trial.repeated_reply(length) for trial in self._trials]).T
        unscored = self._trials[0].unscored_steps
        for column in columns[:unscored]:
            step(column.tolist())
        by_step = []
        for index, (column, following) in enumerate(zip(columns[unscored:-1], columns[unscored + 1 :], strict=True)):
            logits = step(column.tolist())
            if index == len(self._dense):
                self._dense.append(logits)
            dense = self._dense[index]
            loss = torch.nn.functional.cross_entropy(logits.double(), following.to(logits.device), reduction="none")
            by_step.append(torch.stack([kl_from_dense(logits, dense), logits.argmax(1) == dense.argmax(1), loss], 1))
        records = []
        for trial, scores in zip(self._trials, torch.stack(by_step, 1).cpu(), strict=True):
            steps = len(trial.reply) - 1
            scores = scores[: steps - unscored]
            if not scores.isfinite().all():
                raise ValueError(f"The model's logits on {trial.task} are not finite. Try a wider --dtype.")
            means = dict(zip(("kl", "top1", "nll"), scores.mean(0).tolist(), strict=True))
            windows = [window.mean().item() for window in scores[:, 0].split(WINDOW)]
            records.append({"task": trial.task, "steps": steps, **means, "kl_by_window": windows})
        return records

    def _free_running(self, trial: Trial, step: TakeStep) -> dict[str, Any]:
        """Feeds lead-ins and decodes values greedily. It stops at the first slip, which settles the score."""
        written = []
        tokens: list[int] = []  # of the last value, whose own last has not been fed
        steps = given_from = 0
        for blank in trial.blanks:
            lead_in = tokens[-1:] + trial.reply[given_from : blank.start]
            for token in lead_in:
                logits = step([token])
            text, tokens = self._fill(blank, logits, step)
            steps += len(lead_in) + len(tokens) - 1
            written.append(text)
            if not (correct := text.startswith(blank.value)):
                break
            given_from = blank.stop
        expected = [blank.value for blank in trial.blanks]
        return {"task": trial.task, "steps": steps, "correct": correct, "expected": expected, "written": written}

    def _fill(self, blank: Blank, logits: Tensor, step: TakeStep) -> tuple[str, list[int]]:
        """The text and the tokens that the model writes."""
        tokens: list[int] = []
        while True:
            tokens.append(int(logits.argmax()))
            text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False).lstrip()
            # A character split over tokens decodes as U+FFFD until its last byte.
            has_slipped = not blank.value.startswith(text.rstrip("\ufffd"))
            if text == blank.value or has_slipped or len(tokens) == blank.most_tokens:
                return text, tokens
            logits = step(tokens[-1:])


def served_scores(cases: list[Case], ours: list[LogProbs], dense: list[LogProbs]) -> dict[str, dict[str, Any]]:
    """A server's scores by task. A value is recalled if each token is the likeliest. The first is the prefill's."""
    records = []
    for (_, trial), own, reference in zip(cases, ours, dense, strict=True):
        if trial.blanks:
            places = [place for blank in trial.blanks for place in range(blank.start, blank.stop)]
            means: dict[str, Any] = {"recall": all(_top(own[place]) == trial.reply[place] for place in places)}
        else:
            means = averaged([_compared(*step) for step in zip(own[1:], reference[1:], strict=True)])
        records.append({"task": trial.task, **means})
    return means_by_task(records, ("recall", "kl", "top1", "merged_mass"))


def _compared(ours: dict[int, float], dense: dict[int, float]) -> dict[str, float]:
    """One step's scores. The tokens that either leaves out count as one, which can only lower the KL."""
    tokens = dense.keys() & ours.keys()
    shared = torch.tensor([[step[token] for token in tokens] for step in (ours, dense)], dtype=torch.float64)
    rests = (1 - shared.exp().sum(1, keepdim=True)).clamp(min=_LEAST_REST)
    kl = kl_from_dense(*torch.cat([shared, rests.log()], 1))
    return {"kl": kl.item(), "top1": _top(ours) == _top(dense), "merged_mass": rests[1].item()}


def _top(step: dict[int, float]) -> int:
    return max(sorted(step), key=step.__getitem__)
