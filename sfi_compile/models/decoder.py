"""What the loop needs to know about a transformers model, and which models it cannot run."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.models.config import cache_argument, check_prompt_length, position_limit, room_after, rope_variants
from sfi_compile.models.features.compressed import unpack
from sfi_compile.models.features.experts import Experts
from sfi_compile.models.features.recurrent import TokenByToken, states_in
from sfi_compile.models.features.rotary import Rotary
from sfi_compile.models.probe.reader import Reader
from sfi_compile.models.refusals import Unsupported
from sfi_compile.torch_private.modes import run_under
from sfi_compile.torch_private.modules import devices_of, uncompiled, with_replaced
from sfi_compile.torch_private.tensors import bytes_of


class Pass(NamedTuple):
    """What a forward pass gets beside its tokens."""

    positions: Tensor  # [B, W]
    # Takes a site's number, its query, the tokens' own K and V, the scale, the cap and the sink logits.
    attend: Callable[..., Tensor]
    cache_layers: list[Any]
    length: int | Tensor | None = None  # for a model that needs one


class Decoder:
    """One call's view of a model, through which the loop runs it."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "generation_config"):
            raise ValueError(f"model must be a transformers language model, not a {type(model).__name__}.")
        from sfi_compile.models.probe.feed import Feed
        from sfi_compile.models.probe.find_spec import spec_of

        self._new_feed = Feed
        unpack(model)
        self.model, self.compiled_options = uncompiled(model)
        self.config = self.model.config.get_text_config(decoder=True)
        if self.model.config.is_encoder_decoder:
            raise Unsupported("it is an encoder-decoder")
        # An adapter's wrapper passes its keywords on, unless it adds positions to the prompt.
        self.inner = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model
        adapter = getattr(self.model, "active_peft_config", None)
        is_prompt_learning = getattr(adapter, "is_prompt_learning", False)
        self.adds_positions = is_prompt_learning and self.model.has_active_enabled_adapter
        self._called = self.inner if is_prompt_learning else self.model
        if getattr(adapter, "alora_invocation_tokens", None):
            raise Unsupported("its adapter acts only after certain tokens, which a step does not see")
        self.arguments = set(inspect.signature(self.inner.forward).parameters)
        self.cache_argument = cache_argument(self.inner)
        table = self.model.get_input_embeddings()
        if not hasattr(table, "weight"):
            raise Unsupported("its input embedding is not one table")
        self.embedding: Tensor = table.weight
        self.device, self.vocabulary = self.embedding.device, len(self.embedding)
        self.position_limit = position_limit(self.config)
        self.can_pass_last_position = bool(rope_variants(self.config))  # a table of positions just ends

        if self.cache_argument not in self.arguments:
            raise Unsupported("it caches no K and V")
        if (attention := self.config._attn_implementation) not in ("sdpa", "eager"):
            advice = "Call model.set_attn_implementation('sdpa'), or use"
            raise Unsupported(f"its attn_implementation is {attention!r}, not 'sdpa' or 'eager'", advice)
        if self.device.type not in ("cpu", "cuda"):
            raise Unsupported(f"it is on {self.device}, and the loop needs a CPU or CUDA")
        if self.device.type == "cuda" and self.embedding.dtype == torch.float64:
            raise Unsupported("on a GPU, its weights are not float16, bfloat16 or float32")
        self._modules = dict(self._called.named_modules())
        if devices_of(self._modules.values()) != {self.device}:
            raise Unsupported("its weights are on several devices")
        if self.model.training and any(_drops_out(module) for module in self._modules.values()):
            raise ValueError("The model is in training mode, with dropout. Call model.eval() first.")
        self.rotary = Rotary(self.config, self._modules)
        self.runner = with_replaced(self._called, self.rotary.stand_ins)
        modules = list(self._modules.values())
        self.spec = spec_of(self.runner, self.embedding, modules, self._call, "position_ids" in self.arguments)
        self._follows_products = self.spec.has_spelled_out
        mixers = {path: TokenByToken(self._modules[path], keys) for path, keys in self.spec.mixers.items()}
        self.experts = Experts(self._modules, self.config, self.embedding)
        self._passer = with_replaced(self.runner, self.experts.for_passes)
        self._stepper = with_replaced(self.runner, self.experts.for_steps)
        self._verifier = with_replaced(self._passer, dict(mixers) if self.spec.can_verify else {})

    @property
    def output_weight(self) -> Tensor | None:
        return getattr(self.model.get_output_embeddings(), "weight", None)

    @property
    def weight_bytes(self) -> int:
        """The bytes that one token reads: its own experts, and no input embedding unless the output layer shares it."""
        is_shared = self.embedding is self.output_weight
        weights = (weight for weight in self.model.parameters() if weight is not self.embedding or is_shared)
        return sum(map(bytes_of, weights)) - self.experts.all_bytes + self.experts.routed_bytes

    def room_after(self, prompt_length: int) -> int | None:
        """How many tokens can follow within the positions that the model is made for."""
        if not self.can_pass_last_position:
            check_prompt_length(self.config, prompt_length)
        return room_after(self.config, prompt_length)

    def logits(self, fed: Tensor, given: Pass, keep: int | Tensor = 0, stand_in: Any = None) -> Tensor:
        """The logits after the tokens that `keep` names, or all. `fed` holds their ids [B, W] or embeddings."""
        return self._feed(self.runner if stand_in is None else stand_in, fed, given, keep)[0]

    def logits_in_loop(self, tokens: Tensor, given: Pass, is_step: bool) -> Tensor:
        """All logits of a step or a verification, whose work a CUDA graph can hold."""
        is_fused = is_step and tokens.shape[0] <= self.experts.most_rows
        return self._feed(self._stepper if is_fused else self._passer, tokens, given, 0)[0]

    def logits_and_states(self, fed: Tensor, given: Pass) -> tuple[Tensor, list[Tensor]]:
        """The logits, and each recurrent state after each token, [W, B, ...]."""
        logits, history = self._feed(self._verifier, fed, given, 0)
        keys = list(states_in(given.cache_layers))
        if any(len(history.get(key, ())) != fed.shape[1] for key in keys):
            raise Unsupported("its recurrent state cannot be rolled back after a rejected draft")
        return logits, [torch.stack(history[key]) for key in keys]

    def _feed(self, model: Any, fed: Tensor, given: Pass, keep: int | Tensor) -> tuple[Tensor, Mapping[Any, Any]]:
        feed = self._new_feed(self.spec, given.attend, given.cache_layers, given.length, fed.shape[1])
        reader = Reader(feed, self._follows_products)
        logits = run_under(reader, lambda: self._call(model, fed, given.positions, feed, keep))
        feed.check_finished()
        return logits, feed.history

    def _call(self, model: Any, fed: Tensor, positions: Tensor, cache: Any, keep: int | Tensor) -> Tensor:
        mask, (rows, width) = None, fed.shape[:2]
        if torch.compiler.is_compiling():  # or transformers would build its own from the cache
            mask = torch.ones(rows, 1, width, width, dtype=torch.bool, device=fed.device).tril()
        keywords = {"inputs_embeds" if fed.dim() == 3 else "input_ids": fed, self.cache_argument: cache}
        optional = {"position_ids": positions, "logits_to_keep": keep}
        keywords |= {name: value for name, value in optional.items() if name in self.arguments}
        logits = model(attention_mask=mask, use_cache=True, return_dict=True, **keywords).logits
        return logits if "logits_to_keep" in keywords or isinstance(keep, int) else logits[:, keep]


def _drops_out(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Dropout) and module.p > 0
