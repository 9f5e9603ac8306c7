"""Checks the user's ids, embeddings and mask, and makes each row's prompt of them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sfi_compile.decode.settings import Settings
from sfi_compile.kernels.token_sampling.noise_reference import mixed
from sfi_compile.models.decoder import Decoder
from sfi_compile.models.features.adapters import Virtual

_HASHED_AT_A_TIME = 4096


@dataclass(frozen=True)
class Prompt:
    """One row's prompt, without its padding. The first four fields are [T], on the CPU."""

    token_keys: Tensor  # Prompts have the same K and V as far as these are equal. A plain token's is its id.
    ids: Tensor  # 0 at the positions that are given in another way
    positions: Tensor
    columns: Tensor  # positions that count the padding
    embeddings: Tensor | None = None  # of its first positions
    cached: list[tuple[Tensor, Tensor]] | None = None  # or each store's K and V of those

    @classmethod
    def of(cls, ids: Tensor) -> "Prompt":
        positions = torch.arange(len(ids), device="cpu")
        return cls(ids, ids, positions, positions)

    def __len__(self) -> int:
        return len(self.token_keys)

    def head(self, count: int) -> "Prompt":
        by_token = "token_keys", "ids", "positions", "columns"
        return replace(self, **{name: getattr(self, name)[:count] for name in by_token})

    def followed_by(self, ids: Tensor, counts_padding: bool) -> "Prompt":
        steps = torch.arange(1, len(ids) + 1, device="cpu")
        positions, columns = (torch.cat([each, each[-1] + steps]) for each in (self.positions, self.columns))
        new_keys = ids + _displacements(columns if counts_padding else positions)[len(self) :]
        token_keys, ids = torch.cat([self.token_keys, new_keys]), torch.cat([self.ids, ids])
        return replace(self, token_keys=token_keys, ids=ids, positions=positions, columns=columns)


def prompts_of(
    decoder: Decoder, ids: Tensor, embeddings: Tensor | None, mask: Tensor, virtual: Virtual | None
) -> list[Prompt]:
    """Each row's prompt. With `embeddings`, the `ids` are not fed."""
    first, cached = virtual or (None, None)
    vectors = first if cached is None else cached[0][0][0].transpose(0, 1).flatten(1)
    first_keys = ids.new_zeros(0) if vectors is None else _hashes(vectors)
    if cached is not None and embeddings is not None:
        raise ValueError("inputs_embeds cannot follow the prefix of a prefix tuning adapter. Pass input_ids.")
    prompts, count = [], len(first_keys)
    for row, flags in enumerate(mask):
        own = flags.nonzero()[:, 0]
        columns, given = torch.cat([torch.arange(count, device="cpu"), count + own]), first
        # PEFT counts the padding in the positions of a prompt that follows embeddings.
        positions = columns if first is not None else torch.arange(len(columns), device="cpu")
        if embeddings is None:
            row_ids = token_keys = ids[row, own]
        else:
            given = embeddings[row, own.to(embeddings.device)].to(decoder.device)
            row_ids, token_keys = torch.zeros_like(own), _hashes(given)
            given = given if first is None else torch.cat([first.to(given), given])
        counted = columns if decoder.spec.needs_length else positions
        token_keys = torch.cat([first_keys, token_keys]) + _displacements(counted)
        row_ids = torch.cat([torch.zeros_like(first_keys), row_ids])
        prompts.append(Prompt(token_keys, row_ids, positions, columns, given, cached))
    return prompts


def _displacements(positions: Tensor) -> Tensor:
    return (positions - torch.arange(len(positions), device="cpu")) << 32


def _hashes(vectors: Tensor) -> Tensor:
    """A token key for each vector. They are negative, so that none is an id."""
    places = torch.arange(vectors.shape[1], device=vectors.device) << 32
    parts = vectors.detach().split(_HASHED_AT_A_TIME)
    sums = [mixed(part.float().contiguous().view(torch.int32) + places).sum(1) for part in parts]
    return torch.cat(sums).cpu() | -(2**63)


def checked_ids(input_ids: Any, vocabulary: int, placeholders: list[int]) -> Tensor:
    """A checked copy on the CPU. On a GPU, an id outside the vocabulary would end the process."""
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"input_ids must be a tensor of integers, not {_describe(input_ids)}.")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(f"input_ids must be [rows, tokens] and not empty, not {_describe(input_ids)}.")
    ids = input_ids.to("cpu", torch.int64, copy=True)
    if len(outside := ids[((ids < 0) | (ids >= vocabulary)) & ~torch.isin(ids, ids.new_tensor(placeholders))]):
        raise ValueError(f"input_ids holds {int(outside[0])}, but the model's ids are 0 to {vocabulary - 1}.")
    return ids


def check_embeddings(embeddings: Any, decoder: Decoder, ids: Tensor | None) -> None:
    size = decoder.embedding.shape[1]
    is_float = isinstance(embeddings, Tensor) and embeddings.is_floating_point()
    if not is_float or embeddings.dim() != 3 or embeddings.shape[2] != size or not embeddings.numel():
        raise ValueError(f"inputs_embeds must be floats [rows, tokens, {size}], not {_describe(embeddings)}.")
    if embeddings.dtype != decoder.embedding.dtype and not torch.is_autocast_enabled(decoder.device.type):
        raise ValueError(f"inputs_embeds is {embeddings.dtype}, but the model is {decoder.embedding.dtype}.")
    if ids is not None and ids.shape != embeddings.shape[:2]:
        raise ValueError(f"input_ids is {list(ids.shape)}, but inputs_embeds is {list(embeddings.shape)}.")
    if "inputs_embeds" not in decoder.arguments:
        raise ValueError("The model's forward takes no inputs_embeds.")


def checked_mask(ids: Tensor, shape: torch.Size, mask: Any, settings: Settings) -> Tensor:
    """A mask that is true at each token, on the CPU. `shape` is that of the prompt, whose `ids` may be missing."""
    if mask is None:
        # As in transformers, padding can be told from its id only if that never ends a sequence.
        pad = settings.pad_token_id
        is_plain = pad is None or pad in settings.eos_token_ids or ids.shape != shape
        mask = ids.new_ones(shape) if is_plain else ids != pad
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise ValueError(f"attention_mask must have the shape of input_ids, {list(shape)}, not {_describe(mask)}.")
    mask = mask.cpu()
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold only 1 for a token and 0 for padding.")
    for number, row in enumerate(mask):
        if not row.any():
            raise ValueError(f"Row {number} of input_ids is all padding.")
    return mask != 0


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
