"""Decides when a model is surveyed, and in which form. Its model spec is kept for later calls.

This module imports transformers, so it is itself imported late.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from sfi_compile.models.config import cache_argument
from sfi_compile.models.probe import compatibility
from sfi_compile.models.probe.reader import Reader
from sfi_compile.models.probe.spec import ModelSpec
from sfi_compile.models.probe.survey import TOKENS, Survey
from sfi_compile.models.refusals import NeedsLength, Unsupported, misfit
from sfi_compile.torch_private.modes import run_under
from sfi_compile.torch_private.modules import identity_of, module_calls, uncompiled_path, without_hooks

# What a model raises when it meets a cache or inputs that it is not written for.
_MISFITS = (AttributeError, TypeError, IndexError, KeyError, RuntimeError, ValueError)
_surveyed = WeakIdKeyDictionary()  # by the model's embedding: all that its spec depends on, and that spec


def spec_of(
    model: Any, embedding: Tensor, modules: list[Any], call: Callable[..., Any], takes_positions: bool
) -> ModelSpec:
    """The model spec. `call` runs a model on ids, positions and a cache.

    The user's hooks do not see the survey, since all they could change in SDPA is its mask, which prefill checks. But
    eager attention and a latent layer's expansion can change unseen, so those are surveyed in each call, as they are.
    """
    kind = embedding.device.type
    autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    placement = embedding.dtype, embedding.device, autocast
    config = str(vars(model.config.get_text_config(decoder=True)))
    form = list(map(identity_of, modules)), config, placement, ALL_ATTENTION_FUNCTIONS["sdpa"]

    def survey(subject: Any) -> ModelSpec:
        try:
            return _survey(subject, modules, call, takes_positions, gives_length=False)
        except Unsupported as refusal:
            if not isinstance(refusal, NeedsLength) and refusal.__cause__ is None:
                raise
        return _survey(subject, modules, call, takes_positions, gives_length=True)

    known_form, spec = _surveyed.get(embedding, (None, None))
    if known_form != form:
        _, spec = _surveyed[embedding] = form, survey(without_hooks(model))
    return survey(model) if spec.has_spelled_out or any(spec.expansions) else spec


@torch.inference_mode(False)
@torch.no_grad()
def _survey(
    model: Any, originals: list[Any], call: Callable[..., Any], takes_positions: bool, gives_length: bool
) -> ModelSpec:
    # A stand-in whose forward is bound to its original goes on in that.
    paths = {identity_of(module): uncompiled_path(path) for path, module in reversed([*model.named_modules()])}
    positions = torch.arange(TOKENS, device=model.device)[None]

    def running_module() -> tuple[str, Any]:
        modules = (module for module, *_ in module_calls() if identity_of(module) in paths)
        return next(((paths[identity_of(module)], module) for module in modules), ("attention", None))

    def run(cache_layers: list[Any] | None = None) -> ModelSpec:
        survey = Survey(model.config, running_module, gives_length, cache_layers)
        run_under(
            Reader(survey, follows_products=True),
            lambda: call(model, torch.zeros_like(positions), positions, survey, 0),
        )
        return survey.spec()

    try:
        spec = compatibility.without_own_state([*model.modules(), *originals], run)
        if takes_positions:
            inner = model.get_base_model() if hasattr(model, "get_base_model") else model
            compatibility.check_positions(inner, cache_argument(inner), spec)
        return replace(spec, resumes=compatibility.resumes_state(spec, run))
    except (Unsupported, torch.OutOfMemoryError):
        raise
    except _MISFITS as error:
        raise misfit(error) from error
