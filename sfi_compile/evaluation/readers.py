"""Readers, which hold prefilled prompts and take decode steps from there under any policy, on given tokens."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile import Config
from sfi_compile.evaluation.policies import Policy, RoundedAttention, Window, to_fp8
from sfi_compile.instruments import OwnLoop, TakeStep
from sfi_compile.models.refusals import Unsupported
from sfi_compile.models.static_cache import RewindableCache


class BackendReader:
    """A reader of one row on `torch.compile`, for models that the loop refuses. Dense policies run uncompiled."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def prefill(self, prompts: list[list[int]], room: int, kept: int = 0) -> None:
        self._length = len(prompts[0])
        if kept:
            self._cache.rewind(kept)
        else:
            self._cache: RewindableCache = RewindableCache(self._model, self._length + room)
        ids = torch.tensor(prompts, device=self._model.device)
        self._mask = ids.new_ones(1, self._cache.capacity)  # from which ALiBi takes its length
        self._model.base_model(ids[:, kept:], attention_mask=self._mask, **self._cache.keywords)

    @contextmanager
    def steps(self, policy: Policy) -> Iterator[TakeStep]:
        model = self._model
        if isinstance(policy, Config):
            model = torch.compile(model, backend="sfi", options=vars(policy))
        self._cache.rewind(self._length)
        cache = copy.deepcopy(self._cache)  # to which the backend ties a fresh state
        length = torch.tensor([self._length], device=self._model.device)
        rounded = []
        for layer in cache.layers if isinstance(policy, RoundedAttention) else ():
            stored = layer.keys, layer.values
            rounded += [RoundedAttention(in_place=True).round_all(each, [self._length]) for each in stored]

        def step(tokens: list[int]) -> Tensor:
            length.add_(1)
            mask = policy.mask(length, cache.capacity, model.dtype)[None] if isinstance(policy, Window) else self._mask
            logits = model(length.new_tensor([tokens]), attention_mask=mask, **cache.keywords).logits[:, -1]
            for tensor, scale in rounded:
                tensor[:, :, length - 1] = to_fp8(tensor[:, :, length - 1], scale)
            return logits

        yield step


Reader = OwnLoop | BackendReader


def reader_for(model: Any, compiler: str) -> Reader:
    """The loop of `sfi_compile.generate`, if it can take a step of this model."""
    try:
        reader = OwnLoop(model, compiler)
        reader.prefill([[0, 0]], 2)
        with reader.steps(None) as step:
            step([0])
    except Unsupported:
        return BackendReader(model)
    return reader
