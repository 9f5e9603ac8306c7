"""Readers, which hold prefilled prompts and take decode steps from there under any policy, on given tokens."""

import copy
import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.checks import first_line
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.policies import Decoding, Prefill, RoundedAttention, Window, to_fp8
from sfi_compile.instruments import CHUNK, OwnLoop, TakeStep
from sfi_compile.models.refusals import Unsupported
from sfi_compile.models.static_cache import StaticRow

_MOST_ROWS = 32
_SPARE_SHARE = 0.4  # of the free memory. The rest is for activations, the sketch, and a rounded copy of the cache.
_OTHER_CHUNK = 3072


class BackendReader:
    """A reader of one row on `torch.compile`, for models that the loop refuses. Dense policies run uncompiled."""

    logits: Tensor  # after the prompt

    def __init__(self, model: Any, is_rounded: bool = False, chunk: int | None = None) -> None:
        self._model = model
        self._is_rounded = is_rounded
        self._chunk = chunk or CHUNK
        self._start: StaticRow | None = None  # the last prompt that was fed afresh, but for its last token

    def resume(self, prompts: Sequence[list[int]], room: int, config: Config | None = None) -> None:
        (prompt,) = prompts
        start = self._start
        is_held = start is not None and prompt[:-1][: len(start.tokens)] == start.tokens
        if start is None or not is_held or len(prompt) + room > start.capacity:
            self._start = start = StaticRow(self._model, len(prompt) + 2 * room)
            start.feed(prompt[:-1], self._chunk, config)
        self._row = copy.copy(start)
        self.logits = self._row.feed(prompt[len(start.tokens) :], self._chunk, config)

    def prefill(self, prompts: Sequence[list[int]], room: int, config: Config | None = None) -> None:
        self._start = None
        self.resume(prompts, room, config)

    @contextmanager
    def steps(self, policy: Decoding) -> Iterator[TakeStep]:
        model = self._model
        if isinstance(policy, Config):
            model = torch.compile(model, backend="sfi", options=vars(policy))
        row = copy.copy(self._row)  # to whose cache the backend ties a fresh state
        length = torch.tensor([len(row.tokens)], device=self._model.device)
        rounded = [RoundedAttention(in_place=True).round_all(each) for each in row.stored if self._is_rounded]

        def step(tokens: Sequence[int | None]) -> Tensor:
            length.add_(1)
            mask = policy.mask(length, row.capacity, model.dtype)[None] if isinstance(policy, Window) else row.mask
            logits = model(length.new_tensor([tokens]), attention_mask=mask, **row.keywords).logits[:, -1]
            for tensor, scale in rounded:
                tensor[:, :, length - 1] = to_fp8(tensor[:, :, length - 1], scale)
            return logits

        yield step


class RoundingReader:
    """The loop, whose steps round K and V as an FP8 cache would."""

    def __init__(self, loop: OwnLoop) -> None:
        self._loop = loop

    def resume(self, prompts: Sequence[list[int]], room: int, config: Config | None = None) -> None:
        self._loop.resume(prompts, room, config)
        self.logits = self._loop.logits

    def steps(self, policy: Decoding) -> Any:
        return self._loop.steps(RoundedAttention())


Reader = OwnLoop | BackendReader | RoundingReader


class Readers:
    """Opens a model's readers: on the loop of `sfi_compile.generate`, unless that refuses the model."""

    def __init__(self, model: Any, compiler: str) -> None:
        self.model = model
        self.compiler = compiler
        self.refusal: str | None = None
        self.logit_bytes = 0  # that the loop gives for one token
        self._loop: OwnLoop | None = None
        with self._noting_refusal():
            self._loop = OwnLoop(model, compiler)
            self._loop.prefill([[0, 0]], 2)
            self.logit_bytes = self._loop.logits.nbytes

    @property
    def most_rows(self) -> int:
        return 1 if self.refusal else _MOST_ROWS

    def try_step(self, rows: int) -> None:
        """Some refusals come only from compiling a step, which then serves all batches of that size."""
        if self._loop is not None:
            with self._noting_refusal():
                self._loop.prefill([[0, 0]] * rows, 2)
                with self._loop.steps(None) as step:
                    step([0] * rows)
        if self.refusal:
            try:
                BackendReader(self.model).prefill([[0, 0, 0]], 2)
            except Exception as error:  # the model's own code
                problem = f"{self.refusal}, and it takes no static cache ({first_line(error)})"
                raise ValueError(f"Cannot evaluate this model: {problem}.") from None

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as refusal:
            self.refusal, self._loop = refusal.reason, None

    def row_bytes(self, length: int, shared: int = 0) -> int:
        """The loop's K and V for a row, whose first positions may be `shared` with another."""
        return self._loop.row_bytes(length, shared) if self._loop else 0

    def cache_dtype_for(self, config: Config, named: str | None) -> str:
        """The dtype of a policy's cache."""
        if self._loop is not None:
            return self._loop.cache_dtype_for(config, named)
        if named not in (None, MODEL_DTYPE):
            raise ValueError(
                f"A {named} cache needs sfi_compile.generate, which cannot run this model: {self.refusal}."
            )
        return MODEL_DTYPE

    def plain(self, cache_dtype: str = MODEL_DTYPE) -> OwnLoop | BackendReader:
        return BackendReader(self.model) if self.refusal else OwnLoop(self.model, self.compiler, cache_dtype)

    def open(self, prefill: Prefill, longest: int) -> Reader:
        """An empty reader, for prompts of up to that length."""
        chunk = min(_OTHER_CHUNK, -(-longest // 2)) if prefill.is_rechunked else None
        if self.refusal:
            return BackendReader(self.model, prefill.cache_dtype == "fp8", chunk)
        if prefill.cache_dtype == "fp8":
            return RoundingReader(OwnLoop(self.model, self.compiler))
        return OwnLoop(self.model, self.compiler, prefill.cache_dtype, chunk)


def free_memory() -> None:
    """Frees the last cache and its blocks, which could leave too little for the next if they were split up."""
    gc.collect()
    torch.cuda.empty_cache()


def spare_bytes(device: torch.device) -> int:
    """The memory that a run may plan to fill."""
    free_memory()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return int(_SPARE_SHARE * free)
