"""The new tokens on the host. Rows get theirs at their own pace, and a column goes out once all have reached it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sfi_compile.decode.loop import Step
from sfi_compile.decode.settings import Settings


class Transcript:
    def __init__(self, prompt_lengths: list[int], settings: Settings) -> None:
        self._prompt_lengths, self._settings = prompt_lengths, settings
        # Each token, whether it was drafted, and its logits.
        self._rows: list[list[tuple[int, bool, Tensor | None]]] = [[] for _ in prompt_lengths]
        self.left = [settings.max_new_tokens] * len(prompt_lengths)  # 0 once a row has ended
        self._columns = 0

    @property
    def lengths(self) -> list[int]:
        """The positions that each row's next dense step reads."""
        rows = zip(self._prompt_lengths, self._rows, self.left, strict=True)
        return [length + len(row) if left else 0 for length, row, left in rows]

    def add(self, row: int, tokens: list[int], drafted: int, logits: Tensor | None) -> None:
        kept = [None] * len(tokens) if logits is None else logits[: len(tokens)].to(torch.float32, copy=True)
        self._rows[row] += [(token, place < drafted, kept[place]) for place, token in enumerate(tokens)]
        self.left[row] = 0 if tokens[-1] in self._settings.eos_token_ids else self.left[row] - len(tokens)

    def new_columns(self) -> Iterator[Step]:
        running = [len(row) for row, left in zip(self._rows, self.left, strict=True) if left]
        start, self._columns = self._columns, min(running, default=max(map(len, self._rows)))
        padding = self._settings.pad_token_id or 0
        for column in range(start, self._columns):
            entries = (row[column] if column < len(row) else (padding, False, row[-1][2]) for row in self._rows)
            tokens, drafted, logits = zip(*entries, strict=True)
            stacked = torch.stack(logits) if self._settings.output_logits else None
            yield Step(torch.tensor(tokens, device="cpu"), stacked, 1 - sum(drafted) / len(drafted))
