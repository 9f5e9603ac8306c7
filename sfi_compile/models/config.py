"""What a transformers model's config and signature say of its positions and its cache."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

CACHE_NAMES = ("past_key_values", "cache")  # transformers' older and newer one


def config_among(objects: Iterable[Any]) -> Any:
    """The config of the first object that is part of a transformers model, or None."""
    configs = (getattr(each, "config", None) for each in objects if isinstance(each, torch.nn.Module))
    return next((config for config in configs if hasattr(config, "get_text_config")), None)


def layer_count(model_config: Any) -> int:
    return getattr(model_config.get_text_config(decoder=True), "num_hidden_layers", 1)


def attention_shape(model_config: Any) -> tuple[int, int, int]:
    """Query heads, KV heads, and head size."""
    config = model_config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads, getattr(config, "num_key_value_heads", None) or heads, head_size


def rope_variants(model_config: Any) -> list[dict[str, Any]]:
    """The parameters of its rotary embedding: one set, one for each type of layer, or none."""
    given = getattr(model_config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [each for each in given.values() if isinstance(each, dict)] or [given] * bool(given)


def position_limit(model_config: Any) -> int | None:
    """The most positions that the model is made for."""
    config = model_config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not limit:
        return None
    stretched = (
        int((rope.get("original_max_position_embeddings") or limit) * (rope.get("factor") or 0))
        for rope in rope_variants(model_config)
    )
    return max(limit, min(stretched, default=0))


def check_prompt_length(model_config: Any, length: int) -> None:
    limit = position_limit(model_config)
    if limit and length > limit:
        raise ValueError(f"The prompt has {length} tokens, but the model allows at most {limit}.")


def room_after(model_config: Any, length: int) -> int | None:
    """How many tokens can follow a prompt. The last is never fed back, so it needs no position."""
    limit = position_limit(model_config)
    return max(limit + 1 - length, 0) if limit else None


def will_slide(model_config: Any, layer: int, capacity: Any = None) -> bool:
    """Whether the layer has a window that can fill. Until it does, such a layer looks like any other."""
    config = model_config.get_text_config(decoder=True)
    sliding, chunked = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    window = sliding or chunked
    if kinds := getattr(config, "layer_types", None):
        kind = kinds[layer] if layer < len(kinds) else ""
        window = chunked if "chunked" in kind else sliding if "sliding" in kind else None
    if not isinstance(window, int):
        return False
    if capacity is not None:
        return guard_or_false(capacity >= window)
    return window < (position_limit(model_config) or window + 1)


def configured_ends(model: Any) -> tuple[int, ...]:
    given = model.generation_config.eos_token_id
    return tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    """The tokens with which the model ends a reply."""
    ends = {*configured_ends(model), tokenizer.eos_token_id}
    return {each for each in ends if each is not None and each < model.get_input_embeddings().weight.shape[0]}


def cache_argument(model: Any) -> str:
    """What the model's forward calls its cache, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
