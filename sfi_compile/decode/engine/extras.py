"""What a step needs beside its tokens and the K and V: recurrent state, and offsets from logical positions."""

from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.decode.prompts import Prompt
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.recurrent import layers_holding
from sfi_compile.models.features.rotary import Tables
from sfi_compile.torch_private.tensors import mark_dynamic


class Extras:
    """An engine's own such tensors. CUDA graphs hold their addresses, so a cache's state is copied in, and back."""

    def __init__(self, decoder: Decoder, cache: Cache, has_draft_steps: bool) -> None:
        self.states = [torch.zeros_like(each) for each in cache.states]
        self.cache_layers = layers_holding(self.states, decoder.spec.cache_layers)
        self._before_draft = [torch.zeros_like(each) for each in self.states] if has_draft_steps else []
        # What a row's logical position is moved by: to the model's, to its column, and to its place in rotary tables.
        self.offsets = torch.zeros(3, len(cache.rows), 1, dtype=torch.int64, device=decoder.device)
        self.rotary_tables: Tables = {}

    def bind(self, decoder: Decoder, cache: Cache, prompts: list[Prompt], steps: int) -> None:
        _copy(cache.states, self.states)
        firsts = [int(each.positions[-1]) + 1 + row.shift for each, row in zip(prompts, cache.rows, strict=True)]
        columns = [int(each.columns[-1]) + 1 for each in prompts]
        offsets = torch.tensor([firsts, columns, [0] * len(prompts), [len(each) for each in prompts]], device="cpu")
        self.offsets.copy_((offsets[:3] - offsets[3])[..., None])
        if decoder.rotary.stand_ins:
            self.rotary_tables = decoder.rotary.tables(offsets[0].to(decoder.device), max(steps, 2))
            for parts in self.rotary_tables.values():
                for table in [parts] if isinstance(parts, Tensor) else parts:
                    mark_dynamic(table, 1)

    def release(self, cache: Cache) -> None:
        _copy(self.states, cache.states)
        self.rotary_tables = {}

    def save(self) -> None:
        _copy(self.states, self._before_draft)

    def restore(self) -> None:
        _copy(self._before_draft, self.states)

    def roll_to(self, history: list[Tensor], accepted: Tensor, is_running: Tensor) -> None:
        """Sets each row's state to that after its last accepted token, from a verifying pass's [W, B, ...]."""
        for state, by_token in zip(self.states, history, strict=True):
            new = by_token[accepted, torch.arange(len(state), device=state.device)]
            state.copy_(by_row(is_running, new, state))


def by_row(flags: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(flags.view(-1, *[1] * (chosen.dim() - 1)), chosen, otherwise)


def _copy(sources: list[Any], targets: list[Any]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
