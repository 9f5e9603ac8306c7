"""A rotary embedding whose frequencies follow the batch's longest row: LongRoPE, and dynamic NTK scaling.

Such a module branches on its positions and rewrites its buffers, which no CUDA graph can hold. So a copy of it fills a
table before the steps, and they look their angles up.
"""

import copy
import itertools
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.config import rope_variants

_Use = tuple[str, str | None]  # a module's path, and the type of layer that it is called for
Tables = dict[_Use, Any]  # what the module returns, as [B, steps, ...]


class Rotary:
    """One call's rotary embeddings. A *regime* is a set of frequencies. K made in one is of no use in another."""

    def __init__(self, config: Any, modules: dict[str, Any]) -> None:
        variants = rope_variants(config)
        self._turns = [each["original_max_position_embeddings"] for each in variants if _kind(each) == "longrope"]
        is_dynamic = any("dynamic" in _kind(each) for each in variants)
        self._steady_until = config.max_position_embeddings if is_dynamic else None
        following = modules.items() if self._turns or is_dynamic else ()
        self._modules = {path: copy.deepcopy(module) for path, module in following if _follows_length(module)}
        self.stand_ins: dict[str, torch.nn.Module] = {path: _StandIn(self, path) for path in self._modules}
        self.longest = 2  # the row that decides, once all that is being fed is in
        self.look_up: tuple[Tables, Tensor] | None = None  # during a step: with each token's place in them
        self._uses: dict[_Use, Tensor] = {}  # each with a tensor of the dtype that it is called with

    def regime(self, longest: int) -> int:
        if self._steady_until is not None and longest > self._steady_until:
            return longest
        return max((turn for turn in self._turns if longest > turn), default=0)

    def tokens_before_turn(self, longest: int) -> int | None:
        """How many tokens can be generated before LongRoPE changes its frequencies, and all must be fed again."""
        return min((turn + 1 - longest for turn in self._turns if longest <= turn), default=None)

    def tables(self, firsts: Tensor, steps: int) -> Tables:
        """The angles for the steps after a prefill. `firsts` [B] are the positions of the first."""
        spans = [list(span) for _, span in itertools.groupby(range(steps), lambda n: self.regime(self.longest + n + 1))]
        tables = {}
        for use, like in self._uses.items():
            positions = (firsts[:, None] + torch.tensor(span, device=firsts.device) for span in spans)
            parts = [
                self._run(use, like, each, self.longest + span[-1] + 1)
                for each, span in zip(positions, spans, strict=True)
            ]
            tables[use] = _on_each(lambda *each: torch.cat(each, 1), *parts)
        return tables

    def angles(self, use: _Use, like: Tensor, positions: Tensor) -> Any:
        if self.look_up is None:
            self._uses[use] = like.new_empty(0)
            return self._run(use, like, positions, self.longest)
        tables, places = self.look_up
        rows = torch.arange(len(places), device=places.device)[:, None]
        return _on_each(lambda table: table[rows, places.clamp(0, table.shape[1] - 1)], tables[use])

    def _run(self, use: _Use, like: Tensor, positions: Tensor, longest: int) -> Any:
        module, layer_type = self._modules[use[0]], use[1:] if use[1] else ()
        module(like, torch.zeros_like(positions[..., :1]), *layer_type)  # so that it forgets longer rows
        # One more position sets the frequencies. Padding must not.
        pilot = torch.full_like(positions[..., :1], longest - 1)
        result = module(like, torch.cat([positions.minimum(pilot), pilot], -1), *layer_type)
        return _on_each(lambda each: each[:, :-1], result)


class _StandIn(torch.nn.Module):
    def __init__(self, rotary: Rotary, path: str) -> None:
        super().__init__()
        self._rotary, self._path = rotary, path

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        return self._rotary.angles((self._path, layer_type), x, position_ids)


def _on_each(function: Any, *results: Any) -> Any:
    """Maps over what the module returns, which is one tensor or a tuple of them."""
    if isinstance(results[0], Tensor):
        return function(*results)
    return tuple(function(*each) for each in zip(*results, strict=True))


def _kind(parameters: dict[str, Any]) -> str:
    return str(parameters.get("rope_type", parameters.get("type")))


def _follows_length(module: Any) -> bool:
    kinds = str(getattr(module, "rope_type", ""))  # one, or one for each type of layer
    return "dynamic" in kinds or "longrope" in kinds
