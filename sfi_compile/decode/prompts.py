"""Checks the user's ids and mask."""

from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.settings import Settings


def checked_ids(input_ids: Any, vocabulary: int) -> Tensor:
    """A copy on the CPU. On a GPU, an id outside the vocabulary would end the process."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"input_ids must be a tensor of integers, not {_describe(input_ids)}.")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [rows, tokens] and not empty, not {_describe(input_ids)}.")
    ids = input_ids.to("cpu", torch.int64, copy=True)
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(f"input_ids holds {int(outside[0])}, but the model's ids are 0 to {vocabulary - 1}.")
    return ids


def checked_mask(ids: Tensor, mask: Any, settings: Settings) -> Tensor:
    """True at each token, on the CPU."""
    if mask is None:
        # As in transformers, padding can be told from its id only if that never ends a sequence.
        pad = settings.pad_token_id
        mask = torch.ones_like(ids) if pad is None or pad in settings.eos_token_ids else ids != pad
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {list(ids.shape)}, not {_describe(mask)}.")
    mask = mask.cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only 1 for a token and 0 for padding.")
    for number, row in enumerate(mask):
        if not row.any():
            raise ValueError(f"Row {number} of input_ids is all padding.")
    return mask != 0


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
