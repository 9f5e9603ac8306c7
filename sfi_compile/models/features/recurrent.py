"""The state of recurrent layers: a convolution's last inputs, or a linear attention's or state-space model's sums.

It stays in transformers' own cache layers, which the model updates in place.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.probe.spec import StateKey

_TABLES = ("conv_states", "recurrent_states")


def states_in(layers: list[Any]) -> dict[StateKey, Tensor]:
    """The recurrent states that those cache layers hold, each [B, ...]."""
    return {
        (number, table, place): state
        for number, layer in enumerate(layers)
        for table in _TABLES
        for place, state in getattr(layer, table, {}).items()
        if state is not None
    }


def layers_holding(states: list[Tensor], like: list[Any], has_history: bool = True) -> list[Any]:
    """Copies of the cache layers that hold `states`, which are in the order of `states_in`."""
    if not states:
        return like
    layers = [copy.copy(layer) for layer in like]
    for layer in layers:
        vars(layer).update({name: _copied(each) for name, each in vars(layer).items()})
        if not has_history and hasattr(layer, "has_previous_state"):
            layer.has_previous_state = dict.fromkeys(layer.has_previous_state, False)
    for (number, table, place), state in zip(states_in(like), states, strict=True):
        getattr(layers[number], table)[place] = state
    return layers


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else dict(value) if isinstance(value, dict) else value


class TokenByToken(torch.nn.Module):
    """A mixer for a verifying pass. It leaves its state after each token, since any may be the last one accepted."""

    def __init__(self, mixer: torch.nn.Module, keys: list[StateKey]) -> None:
        super().__init__()
        self.mixer, self._keys = mixer, keys

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        feed = [each for each in given if hasattr(each, "history")][0]
        rows, width = [each for each in given if isinstance(each, Tensor) and each.dim() == 3][0].shape[:2]

        def at(place: int, value: Any) -> Any:
            is_by_token = isinstance(value, Tensor) and value.dim() in (2, 3) and value.shape[:2] == (rows, width)
            return value[:, place : place + 1] if is_by_token else value

        outputs = []
        for place in range(width):
            named = {name: at(place, each) for name, each in kwargs.items()}
            outputs.append(self.mixer(*[at(place, each) for each in args], **named))
            for key in self._keys:
                state = getattr(feed.layers[key[0]], key[1])[key[2]]
                feed.history[key] = [*feed.history.get(key, []), state.clone()]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs, 1)
        return tuple(None if parts[0] is None else torch.cat(parts, 1) for parts in zip(*outputs, strict=True))
