"""Scores one trial, given any way to take a decode step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sfi_compile.evaluation.tasks import Blank, Trial

Step = Callable[[int], Tensor]
SCORES = ("kl", "top1", "nll")


def scores_of(logits: Tensor, dense_logits: Tensor, following: Tensor) -> Tensor:
    """[..., 3], in the order of `SCORES`. The last is the loss on the tokens that follow."""
    ours, dense = (each.double().log_softmax(-1) for each in (logits, dense_logits))
    kl = (dense.exp() * (dense - ours)).where(dense > -torch.inf, 0).sum(-1)
    return torch.stack([kl, ours.argmax(-1) == dense.argmax(-1), -ours.gather(-1, following[..., None])[..., 0]], -1)


class Scorer:
    """The first policy scored must be dense: the others are compared with it."""

    def __init__(self, trial: Trial, tokenizer: Any) -> None:
        self._trial, self._tokenizer = trial, tokenizer
        self._dense: list[Tensor] = []

    def score(self, step: Step) -> dict[str, Any]:
        return self._free_running(step) if self._trial.blanks else self._teacher_forced(step)

    def _teacher_forced(self, step: Step) -> dict[str, Any]:
        reply, unscored = self._trial.reply, self._trial.unscored_steps
        for token in reply[:unscored]:
            step(token)
        by_step = []
        for index, (token, following) in enumerate(zip(reply[unscored:-1], reply[unscored + 1 :], strict=True)):
            logits = step(token)
            if index == len(self._dense):
                self._dense.append(logits)
            by_step.append(scores_of(logits, self._dense[index], torch.tensor(following, device=logits.device)))
        means = torch.stack(by_step).mean(0)
        if not means.isfinite().all():
            raise ValueError(f"The model's logits on {self._trial.task} are not finite. Try a wider --dtype.")
        return dict(zip(SCORES, means.tolist(), strict=True))

    def _free_running(self, step: Step) -> dict[str, Any]:
        """Lead-ins are fed, and values are decoded greedily. It stops at the first slip, which settles the score."""
        blanks, written, given_from = self._trial.blanks, [], 0
        unfed: list[int] = []
        for blank in blanks:
            for token in unfed + self._trial.reply[given_from : blank.start]:
                logits = step(token)
            text, last_token = self._fill(blank, logits, step)
            written.append(text)
            if not (correct := text.startswith(blank.value)):
                break
            unfed, given_from = [last_token], blank.stop
        return {"correct": correct, "expected": [blank.value for blank in blanks], "written": written}

    def _fill(self, blank: Blank, logits: Tensor, step: Step) -> tuple[str, int]:
        """What the model writes, and its last token, which has not been fed."""
        tokens: list[int] = []
        while True:
            tokens.append(int(logits.argmax()))
            text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False).lstrip()
            # A character split over tokens decodes as U+FFFD until its last byte.
            if (
                text == blank.value
                or not blank.value.startswith(text.rstrip("\ufffd"))
                or len(tokens) == blank.most_tokens
            ):
                return text, tokens[-1]
            logits = step(tokens[-1])
