"""Checks for the ways in which a model may stray from transformers' usual decoding, outside its attention.

This module imports transformers, so it is itself imported late.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.features.recurrent import layers_holding, states_in
from sfi_compile.models.probe.feed import BareCache
from sfi_compile.models.probe.spec import ModelSpec
from sfi_compile.models.refusals import Unsupported


def check_positions(model: Any, cache_argument: str, spec: ModelSpec) -> None:
    """Checks that transformers' loop gives the forward the positions that it has counted, or that both count alike."""
    positions = torch.arange(2, device=model.device)[None]
    ids, given = positions + 3, {cache_argument: BareCache(spec.cache_layers, 1), "next_sequence_length": 1}
    given |= {"position_ids": positions, "attention_mask": torch.ones_like(ids), "use_cache": True}
    try:
        prepare = model.prepare_inputs_for_generation
        # While PEFT's `generate` runs, the method is its own, and adds an adapter's positions.
        prepare = getattr(getattr(prepare, "__self__", None), "base_model_prepare_inputs_for_generation", prepare)
        inputs = prepare(ids, **given)
    except (AttributeError, TypeError):  # it is not written for transformers' loop, so only its forward counts
        return
    if inputs.get("position_ids") is not None:
        is_alike = bool((inputs["position_ids"][..., -1] == 1).all())
    else:
        is_alike = torch.equal(*(model(input_ids=ids, position_ids=each).logits for each in (positions, None)))
    if not is_alike:
        raise Unsupported("in generation it counts positions in a way of its own")


def without_own_state(modules: Iterable[Any], run: Callable[[], ModelSpec]) -> ModelSpec:
    """The spec from `run`. A layer with an empty cache must keep no state on its module; others only keep records."""
    before = {module: dict(vars(module)) for module in modules}
    spec = run()
    used = {*spec.written_by, *(key[0] for keys in spec.mixers.values() for key in keys)}
    for module, attributes in before.items() if len(used) < len(spec.cache_layers) else ():
        if any(isinstance(each, Tensor) and each is not attributes.get(name) for name, each in vars(module).items()):
            raise Unsupported("it keeps recurrent state outside its cache")
    return spec


def resumes_state(spec: ModelSpec, run: Callable[[list[Any]], Any]) -> bool:
    """Whether a pass of several tokens goes on from its recurrent state. `run` makes one on those cache layers."""
    like, results = states_in(spec.cache_layers), []
    if not (sums := [key for key in like if key[1] == "recurrent_states"]):
        return True
    for start in (0, 1):
        states = [torch.full_like(state, start * (key == sums[0])) for key, state in like.items()]
        run(layers := layers_holding(states, spec.cache_layers))
        results.append(states_in(layers)[sums[0]])
    return not torch.equal(*results)
