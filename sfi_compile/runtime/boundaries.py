"""Which tokens end a sentence, as a table that the trigger reads on the device."""

import codecs
import functools
import re
import unicodedata
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from sfi_compile.kernels.buffers import BoundaryTable

# Latin, CJK (full, half and small width), Devanagari, Arabic, Greek, Armenian, Ethiopic, Myanmar, Khmer, doubled.
TERMINATORS = ".?!;" "。！？；．｡﹒﹔﹖﹗" "।॥" "؟؛۔" "\u037e" "։" "።፧፤" "။" "។" "‼⁇⁈⁉"  # fmt: skip

# A terminator may be split over byte tokens, so the table's state holds the start of one that is under way.
_UNFINISHED = sorted({char.encode()[:size] for char in TERMINATORS for size in range(len(char.encode()))})
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_tables: weakref.WeakKeyDictionary[Any, dict[torch.device, BoundaryTable]] = weakref.WeakKeyDictionary()


def is_boundary(text: str) -> bool:
    if "\n" in text:
        return True
    for char in reversed(text):
        # Pi too: German closes a quotation with the mark that English opens one with.
        if not (char.isspace() or char in "\"'＂＇" or unicodedata.category(char) in ("Pe", "Pf", "Pi")):
            return char in TERMINATORS
    return False


def boundary_flags(tokenizer: Any, ids: Sequence[int]) -> list[bool]:
    """Which of a run of tokens the trigger takes for boundaries."""
    table, state, flags = table_from_tokenizer(tokenizer, torch.device("cpu")), 0, []
    for token in ids:
        state = int(table.next_state[table.token_class[token], state])
        flags.append(state % 2 == 1)
    return flags


@functools.lru_cache(maxsize=16)
def table_from_ids(boundary_ids: tuple[int, ...], device: torch.device) -> BoundaryTable:
    token_class = torch.zeros(max(boundary_ids, default=0) + 1, dtype=torch.int32)
    token_class[list(boundary_ids)] = 1
    return BoundaryTable(token_class, torch.tensor([[0, 0], [1, 1]], dtype=torch.int32)).to(device)


def table_from_tokenizer(tokenizer: Any, device: torch.device) -> BoundaryTable:
    by_device = _tables.setdefault(tokenizer, {})
    if device not in by_device:
        by_device[device] = _table_from_bytes(_token_bytes(tokenizer)).to(device)
    return by_device[device]


def _table_from_bytes(tokens: Sequence[bytes]) -> BoundaryTable:
    """State `2 * i + b` means that `_UNFINISHED[i]` is pending and that the last token was (b) a boundary."""
    classes = {(0, 0) * len(_UNFINISHED): 0}
    token_class = []
    for token in tokens:
        if token and 0x80 <= token[0] < 0xC0:
            next_states = tuple(state for pending in _UNFINISHED for state in _next_states(pending + token))
        else:
            next_states = _next_states(token) * len(_UNFINISHED)
        token_class.append(classes.setdefault(next_states, len(classes)))
    return BoundaryTable(torch.tensor(token_class, dtype=torch.int32), torch.tensor(list(classes), dtype=torch.int32))


def _next_states(data: bytes) -> tuple[int, int]:
    """The state after these bytes, if the token before was not a boundary and if it was."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    pending = 2 * _UNFINISHED.index(data[used:]) if data[used:] in _UNFINISHED else 0
    boundary = is_boundary(text)
    return pending + boundary, pending + (boundary or (text.isspace() and used == len(data)))


def _token_bytes(tokenizer: Any) -> list[bytes]:
    """Each id's bytes. Decoding ids one by one would lose those of split characters."""
    if not hasattr(tokenizer, "convert_ids_to_tokens"):
        raise ValueError(f"The pass alone needs a tokenizer object, not the name {tokenizer!r}.")
    if hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer"):
        return _mistral_token_bytes(tokenizer)
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab()
    byte_level = "\n" in tokenizer.convert_tokens_to_string(["a", "Ċ", "a"])
    alphabet = _byte_level_alphabet()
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
    """`MistralCommonBackend` wraps a Tekken or a SentencePiece tokenizer, and shows the first's pieces only as text."""
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

    inner = tokenizer.tokenizer.instruct_tokenizer.tokenizer
    if hasattr(inner, "id_to_byte_piece"):
        return [inner.id_to_byte_piece(index, SpecialTokenPolicy.KEEP) for index in range(inner.n_words)]
    return [_sentencepiece_bytes(inner.id_to_piece(index)) for index in range(inner.n_words)]


def _sentencepiece_bytes(piece: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace("▁", " ").encode(errors="replace")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the others from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and not chr(byte).isspace()]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + rank): byte for rank, byte in enumerate(hidden)}
