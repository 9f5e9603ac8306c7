"""What a transformers model's config and signature say of its positions and its cache."""

import inspect
from typing import Any


def rope_variants(model_config: Any) -> list[dict[str, Any]]:
    """The parameters of its rotary embedding: one set, one for each type of layer, or none."""
    given = getattr(model_config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [each for each in given.values() if isinstance(each, dict)] or [given] * bool(given)


def rope_follows_length(model_config: Any) -> bool:
    """True if a position's rotation depends on the longest position that is fed with it."""
    kinds = (str(rope.get("rope_type", rope.get("type"))) for rope in rope_variants(model_config))
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)


def position_limit(model_config: Any) -> int | None:
    """The most positions that it is made for."""
    limit = getattr(model_config.get_text_config(decoder=True), "max_position_embeddings", None)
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


def cache_argument(model: Any) -> str:
    """What the model's forward calls its cache, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
