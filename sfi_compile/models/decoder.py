"""What the loop needs to know about a transformers model, and which models it cannot run."""

import functools
import inspect
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sfi_compile.models.config import (
    cache_argument,
    check_prompt_length,
    layer_count,
    position_limit,
    room_after,
    rope_follows_length,
    rope_variants,
)
from sfi_compile.models.experts import experts_for_decoding
from sfi_compile.models.feed import Attend, Feed
from sfi_compile.models.refusals import NoRollback, Unsupported
from sfi_compile.torch_private.modules import module_calls, uncompiled, uncompiled_path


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
        self.layers: int = layer_count(self._config)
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

    def windows(self, prompt_length: int, length: int, exact: bool) -> dict[int, int]:
        """By layer, the sliding windows that `length` positions outgrow. Prefill and drafts cannot follow one."""
        from transformers import StaticCache

        try:
            layers = StaticCache(config=self.model.config, max_cache_len=length).layers
        except (KeyError, ValueError):
            raise NoRollback("some of its layers are not plain attention") from None
        if any(type(layer).__name__ not in ("StaticLayer", "StaticSlidingWindowLayer") for layer in layers):
            raise NoRollback("some of its layers are not plain attention")
        windows = {index: layer.max_cache_len for index, layer in enumerate(layers) if layer.max_cache_len < length}
        if not windows:
            return {}
        shortest, is_chunked = min(windows.values()), getattr(self._config, "attention_chunk_size", None)
        if exact or is_chunked or len(windows) == len(layers) or shortest <= prompt_length:
            raise NoRollback(f"its attention window of {shortest} is shorter than the sequence")
        return windows

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend, keep: int | Tensor = 0) -> Tensor:
        """After the tokens that `keep` names, or all."""
        mask, (rows, width) = None, tokens.shape
        if torch.compiler.is_compiling():  # or transformers would build its own from the cache
            mask = torch.ones(rows, 1, width, width, dtype=torch.bool, device=tokens.device).tril()
        feed = Feed(self.layers, attend)
        keywords = {"attention_mask": mask, "position_ids": positions, self._cache_argument: feed}
        with feed:
            logits = self.model(
                input_ids=tokens, use_cache=True, logits_to_keep=keep, return_dict=True, **keywords
            ).logits
        feed.check_finished()
        return logits

    @functools.cached_property
    def _paths(self) -> dict[torch.nn.Module, str]:
        return {module: uncompiled_path(path) for path, module in self.model.named_modules()}

    def running_layer(self) -> str:
        """The path of the innermost of its modules that this thread is in."""
        return next((self._paths[module] for module, *_ in module_calls() if module in self._paths), "attention")

    def tuned_for_decoding(self) -> AbstractContextManager:
        return experts_for_decoding(self.model)


def _drops_out(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Dropout) and module.p > 0
