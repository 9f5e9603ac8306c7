"""Teacher-forces a batch of `sfi eval`'s trials through the loop of `sfi_compile.generate`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.scoring import SCORES, scores_of
from sfi_compile.evaluation.tasks import Document, Trial
from sfi_compile.instruments import Hooks, OwnLoop, Settings

WINDOW = 256  # steps
Case = tuple[Document, Trial]


def prompts_of(cases: list[Case]) -> list[Tensor]:
    return [torch.tensor(document.tokens + trial.question) for document, trial in cases]


def replies_of(cases: list[Case], length: int) -> Tensor:
    """[B, length]. A shorter one repeats."""
    return torch.tensor([list(itertools.islice(itertools.cycle(trial.reply), length)) for _, trial in cases])


class Judge:
    """Holds dense's logits on these cases. Each loop that it is given must hold their prompts."""

    def __init__(self, loop: OwnLoop, cases: list[Case], dense: Config) -> None:
        self._cases = cases
        self._replies = replies_of(cases, max(len(trial.reply) for _, trial in cases)).to(loop.decoder.device)
        self._dense = [logits.to(loop.decoder.embedding.dtype) for logits in self._logits(loop, dense)]

    def score(self, loop: OwnLoop, config: Config, attend: Callable[..., Tensor] | None = None) -> list[dict[str, Any]]:
        """One record a case."""
        steps = zip(self._logits(loop, config, attend), self._dense, self._replies.T[1:], strict=True)
        by_row, records = torch.stack([scores_of(*step) for step in steps], 1).cpu(), []
        for (document, trial), scores in zip(self._cases, by_row, strict=True):
            if not (scores := scores[: len(trial.reply) - 1]).isfinite().all():
                raise ValueError(f"The model's logits on {trial.task} are not finite. Try a wider --dtype.")
            means = dict(zip(SCORES, scores.mean(0).tolist(), strict=True))
            windows = [window.mean().item() for window in scores[:, 0].split(WINDOW)]
            records.append({"task": trial.task, "seed": document.seed, **means, "kl_by_window": windows})
        return records

    def _logits(self, loop: OwnLoop, config: Config, attend: Callable[..., Tensor] | None = None) -> Iterator[Tensor]:
        columns = iter(self._replies.T)

        def feed(tokens: Tensor, forced: list[Tensor]) -> None:
            tokens.copy_(next(columns)[:, None])

        settings = Settings(max_new_tokens=self._replies.shape[1], output_logits=True)
        # The first column comes from the prefill.
        for column in itertools.islice(loop.decode(config, settings, Hooks(feed, attend=attend)), 1, None):
            assert column.logits is not None
            yield column.logits
