"""What the loop needs to know about a transformers model, and which models it cannot run."""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from sfi_compile.backend.experts import experts_for_decoding
from sfi_compile.backend.model_config import (
    cache_argument,
    check_prompt_length,
    position_limit,
    room_after,
    rope_follows_length,
    rope_variants,
)
from sfi_compile.torch_private.modules import uncompiled


class Unsupported(ValueError):
    """What the loop cannot do, but transformers' own may."""

    def __init__(self, reason: str, advice: str = "Use") -> None:
        way_out = f"{advice} torch.compile(model, backend='sfi').generate."
        super().__init__(f"sfi_compile.generate cannot run this model: {reason}. {way_out}")
        self.reason, self.advice = reason, advice


class NoRollback(Unsupported):
    """Its state is more than a cache whose last positions can be written again."""


@contextmanager
def refusals_for(exact: bool) -> Iterator[None]:
    """In exact mode the one-liner is no way out, since it is approximate."""
    try:
        yield
    except Unsupported as refusal:
        if not exact:
            raise
        why = ", so its state cannot be rolled back after a rejected draft" if isinstance(refusal, NoRollback) else ""
        way_out = f"{refusal.advice} the uncompiled model.generate."
        raise ValueError(f"Exact mode cannot run this model: {refusal.reason}{why}. {way_out}") from refusal.__cause__


class Decoder:
    def __init__(self, model: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generation_config"):
            raise ValueError(f"model must be a transformers language model, not a {type(model).__name__}.")
        self.model, self.compiled_options = uncompiled(model)
        self._config = self.model.config.get_text_config(decoder=True)
        # An adapter's wrapper passes its keywords on.
        inner = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        arguments = inspect.signature(inner.forward).parameters
        self._cache_argument = cache_argument(inner)
        self.embedding: Tensor = self.model.get_input_embeddings().weight
        self.device, self.vocabulary = self.embedding.device, len(self.embedding)
        self.layers: int = getattr(self._config, "num_hidden_layers", 1)
        self.position_limit = position_limit(self._config)
        self.can_pass_last_position = bool(rope_variants(self._config))  # a table of positions just ends

        if self.model.config.is_encoder_decoder:
            raise Unsupported("it is an encoder-decoder")
        if "linear_attention" in (getattr(self._config, "layer_types", None) or ()):
            raise NoRollback("it has recurrent layers")
        for name in (self._cache_argument, "position_ids", "logits_to_keep"):
            if name not in arguments:
                raise Unsupported(f"its forward takes no {name}")
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise Unsupported("its adapter adds positions to the prompt")
        if self._config._attn_implementation != "sdpa":
            raise Unsupported(f"its attn_implementation is {self._config._attn_implementation!r}, not 'sdpa'")
        if self.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"it is on {self.device}, and the loop needs a CPU or CUDA")
        if self.device.type == "cuda" and self.embedding.dtype == torch.float64:
            raise Unsupported("on a GPU, its weights are not float16, bfloat16 or float32")
        if any(parameter.device != self.device for parameter in self.model.parameters()):
            raise Unsupported("its weights are on several devices")
        if rope_follows_length(self._config):
            raise Unsupported("its rotary embedding changes with the length")
        if self.model.training and any(_drops_out(module) for module in self.model.modules()):
            raise ValueError("The model is in training mode, with dropout. Call model.eval() first.")

    @property
    def weight_bytes(self) -> int:
        """That a step reads: one row of the input embedding, unless the output layer shares it."""
        is_shared = self.embedding is getattr(self.model.get_output_embeddings(), "weight", None)
        return sum(weight.nbytes for weight in self.model.parameters() if weight is not self.embedding or is_shared)

    @property
    def copies_experts(self) -> bool:
        """On a GPU, transformers decodes a mixture of experts by copying the weights that each token needs."""
        experts = (weight for name, weight in self.model.named_parameters() if "experts" in name)
        return self.device.type == "cuda" and any(weight.dim() == 3 for weight in experts)

    def room_after(self, prompt_length: int) -> int | None:
        """How many tokens can follow within the positions that the model is made for."""
        if not self.can_pass_last_position:
            check_prompt_length(self._config, prompt_length)
        return room_after(self._config, prompt_length)

    def check_reach(self, length: int) -> None:
        """Every layer must attend to all of `length` positions, since the loop gives all of them one mask."""
        from transformers import StaticCache

        try:
            layers = StaticCache(config=self.model.config, max_cache_len=length).layers
        except (KeyError, ValueError):
            raise NoRollback("some of its layers are not plain attention") from None
        for layer in layers:
            if type(layer).__name__ not in ("StaticLayer", "StaticSlidingWindowLayer"):
                raise NoRollback("some of its layers are not plain attention")
            if layer.max_cache_len < length:
                raise NoRollback(f"its attention window of {layer.max_cache_len} is shorter than the sequence")

    def logits(self, tokens: Tensor, positions: Tensor, mask: Tensor | None, cache: Any, keep: int | Tensor) -> Tensor:
        keywords = {"attention_mask": mask, "position_ids": positions, self._cache_argument: cache}
        return self.model(input_ids=tokens, use_cache=True, logits_to_keep=keep, return_dict=True, **keywords).logits

    def tuned_for_decoding(self) -> AbstractContextManager:
        return experts_for_decoding(self.model)


def _drops_out(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Dropout) and module.p > 0
