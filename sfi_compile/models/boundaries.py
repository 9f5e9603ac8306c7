"""The boundary table for a call's options, and for a tokenizer."""

import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sfi_compile.config import Config
from sfi_compile.kernels.slow_fast import BoundaryTable
from sfi_compile.runtime.boundaries import table_from_bytes, table_from_ids
from sfi_compile.runtime.notices import Notices

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_tables: weakref.WeakKeyDictionary[Any, dict[torch.device, BoundaryTable]] = weakref.WeakKeyDictionary()


def table_for(
    config: Config, device: torch.device, find_tokenizer: Callable[[], Any], notices: Notices
) -> BoundaryTable | None:
    if not config.watches_tokens:
        return None
    if config.boundary_ids is not None:
        return table_from_ids(tuple(config.boundary_ids), device)
    if (tokenizer := find_tokenizer() if config.tokenizer is None else config.tokenizer) is not None:
        return table_from_tokenizer(tokenizer, device)
    problem = "SFI found no tokenizer for this model, so it uses the interval trigger."
    notices.warn(f"{problem} Pass 'tokenizer' or 'boundary_ids' in options.")
    return None


def boundary_flags(tokenizer: Any, ids: Sequence[int]) -> list[bool]:
    """Which of a run of tokens the trigger takes for boundaries."""
    table, state, flags = table_from_tokenizer(tokenizer, torch.device("cpu")), 0, []
    for token in ids:
        state = int(table.next_state[table.token_class[token], state])
        flags.append(state % 2 == 1)
    return flags


def table_from_tokenizer(tokenizer: Any, device: torch.device) -> BoundaryTable:
    by_device = _tables.setdefault(tokenizer, {})
    if device not in by_device:
        by_device[device] = table_from_bytes(_token_bytes(tokenizer)).to(device)
    return by_device[device]


def _token_bytes(tokenizer: Any) -> list[bytes]:
    """Each id's bytes. Decoding ids one by one would lose those of split characters."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise ValueError(f"The pass alone needs a tokenizer object, not the name {tokenizer!r}.")
    if hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
        return _mistral_token_bytes(tokenizer)
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab()
    byte_level = "\n" in tokenizer.convert_tokens_to_string(["a", "Ċ", "a"])
    alphabet = {char: byte for byte, char in bytes_to_unicode().items()}
    tokens = [b""] * (max(vocabulary.values()) + 1)
    for piece, index in vocabulary.items():
        if isinstance(piece, bytes):
            tokens[index] = piece
        elif byte_level and piece not in added and all(char in alphabet for char in piece):
            tokens[index] = bytes(alphabet[char] for char in piece)
        else:
            tokens[index] = _sentencepiece_bytes(piece)
    return tokens


def _mistral_token_bytes(tokenizer: Any) -> list[bytes]:
    """Each id's bytes, from the Tekken or SentencePiece tokenizer inside. The wrapper shows Tekken's only as text."""
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

    inner = tokenizer.tokenizer.instruct_tokenizer.tokenizer
    if hasattr(inner, "id_to_byte_piece"):
        return [inner.id_to_byte_piece(index, SpecialTokenPolicy.KEEP) for index in range(inner.n_words)]
    return [_sentencepiece_bytes(inner.id_to_piece(index)) for index in range(inner.n_words)]


def _sentencepiece_bytes(piece: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode(errors="replace")
