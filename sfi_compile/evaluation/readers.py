"""Readers, which hold prefilled prompts and take decode steps from there under any policy, on given tokens."""

import copy
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.policies import Policy, RoundedAttention, Window, to_fp8
from sfi_compile.instruments import Hooks, OwnLoop, Settings
from sfi_compile.models.refusals import Unsupported
from sfi_compile.models.static_cache import RewindableCache

Step = Callable[[list[int]], Tensor]  # takes a token for each row, and gives the next ones' logits [B, V]
_MOST_COMPILED = 8  # Dynamo's limit on recompiling, past which it would run the model dense


class LoopReader:
    """A reader on the loop of `sfi_compile.generate`."""

    def __init__(self, loop: OwnLoop) -> None:
        self._loop = loop

    def prefill(self, prompts: list[list[int]], room: int, kept: int = 0) -> None:
        self._loop.prefill(prompts, room, kept)
        self._room = room

    @contextmanager
    def steps(self, policy: Policy) -> Iterator[Step]:
        fed = torch.zeros_like(self._loop.ids[:, :1])

        def feed(tokens: Tensor, *_: Any) -> None:
            tokens.copy_(fed)

        def step(tokens: list[int]) -> Tensor:
            fed[:, 0] = torch.tensor(tokens)
            logits = next(columns).logits
            assert logits is not None
            return logits.to(self._loop.decoder.embedding.dtype)

        config = policy if isinstance(policy, Config) else self._loop.dense
        hooks = Hooks(before_step=feed, attend=None if isinstance(policy, Config) else policy)
        settings = Settings(max_new_tokens=self._room, output_logits=True)
        with closing(self._loop.decode(config, settings, hooks, is_synchronous=True)) as columns:
            next(columns)  # the prefill's
            yield step


class BackendReader:
    """A reader of one row on `torch.compile`, for models that the loop refuses. Dense policies run uncompiled."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._compiled: dict[Config, Any] = {}

    def prefill(self, prompts: list[list[int]], room: int, kept: int = 0) -> None:
        self._length = len(prompts[0])
        if kept:
            self._cache.rewind(kept)
        else:
            self._cache: RewindableCache = RewindableCache(self._model, self._length + room)
        self._model.base_model(torch.tensor(prompts, device=self._model.device)[:, kept:], **self._cache.keywords)

    @contextmanager
    def steps(self, policy: Policy) -> Iterator[Step]:
        model = self._compile(policy) if isinstance(policy, Config) else self._model
        self._cache.rewind(self._length)
        cache = copy.deepcopy(self._cache)  # to which the backend ties a fresh state
        length = torch.tensor([self._length], device=self._model.device)
        rounded = []
        for layer in cache.layers if isinstance(policy, RoundedAttention) else ():
            stored = layer.keys, layer.values
            rounded += [RoundedAttention(in_place=True).round_all(each, [self._length]) for each in stored]

        def step(tokens: list[int]) -> Tensor:
            length.add_(1)
            mask = policy.mask(length, cache.capacity, model.dtype)[None] if isinstance(policy, Window) else None
            logits = model(length.new_tensor([tokens]), attention_mask=mask, **cache.keywords).logits[:, -1]
            for tensor, scale in rounded:
                tensor[:, :, length - 1] = to_fp8(tensor[:, :, length - 1], scale)
            return logits

        yield step

    def _compile(self, config: Config) -> Any:
        if config not in self._compiled:
            if len(self._compiled) == _MOST_COMPILED:
                torch.compiler.reset()
                self._compiled.clear()
            self._compiled[config] = torch.compile(self._model, backend="sfi", options=vars(config))
        return self._compiled[config]


Reader = LoopReader | BackendReader


def reader_for(model: Any, compiler: str) -> Reader:
    """The loop's reader, if it can take a step of this model."""
    try:
        reader = LoopReader(OwnLoop(model, compiler))
        reader.prefill([[0, 0]], 2)
        with reader.steps(None) as step:
            step([0])
    except Unsupported:
        return BackendReader(model)
    return reader
