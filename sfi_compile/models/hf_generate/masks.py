"""A decode step's mask for transformers' `generate`, which builds one on the host while the GPU waits."""

from typing import Any

import torch
from torch import Tensor

_FULL = "full_attention"


def has_plain_masks(model: Any) -> bool:
    """Whether every layer attends to all earlier tokens, under a mask that transformers makes in its usual way."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or hasattr(model, "create_masks_for_generate"):
        return False
    if hasattr(config, "layer_types"):
        return set(config.layer_types or ()) == {_FULL}
    return all(getattr(config, name, None) is None for name in ("sliding_window", "attention_chunk_size"))


class StepMasks:
    """Makes one call's masks. One token's mask is just the padding mask, widened to the cache's length.

    transformers makes the first, and the shortcut is taken only if it would have given the same.
    """

    def __init__(self) -> None:
        self._first: Any = None
        self._agrees = False

    def __call__(self, **arguments: Any) -> Any:
        from transformers.masking_utils import create_masks_for_generate

        padding = arguments["attention_mask"]
        is_step = arguments["inputs_embeds"].shape[1] == 1 and not arguments.get("is_first_iteration")
        if padding is None or not is_step or arguments.get("block_sequence_ids") is not None:
            return create_masks_for_generate(**arguments)
        if self._agrees and _fits(padding, first := _only(self._first)):
            mask = _widened(padding, first)
            return {_FULL: mask} if isinstance(self._first, dict) else mask
        masks = create_masks_for_generate(**arguments)
        if self._first is None:
            self._first, mask = masks, _only(masks)
            self._agrees = _fits(padding, mask) and torch.equal(mask, _widened(padding, mask))
        return masks


def _only(masks: Any) -> Any:
    return masks[_FULL] if isinstance(masks, dict) and list(masks) == [_FULL] else masks


def _fits(padding: Tensor, mask: Any) -> bool:
    is_bool = isinstance(mask, Tensor) and mask.dtype == torch.bool
    return is_bool and mask.shape[:-1] == (len(padding), 1, 1) and padding.shape[1] <= mask.shape[3]


def _widened(padding: Tensor, like: Tensor) -> Tensor:
    mask = torch.zeros_like(like)
    mask[:, 0, 0, : padding.shape[1]] = padding
    return mask
