"""Which tokens end a sentence, as a table that the trigger reads on the device."""

import codecs
import functools
import unicodedata
from collections.abc import Sequence

import torch

from sfi_compile.kernels.slow_fast import BoundaryTable

# Latin, CJK (full, half and small width), Devanagari, Arabic, Greek, Armenian, Ethiopic, Myanmar, Khmer, doubled.
TERMINATORS = ".?!;" "。！？；．｡﹒﹔﹖﹗" "।॥" "؟؛۔" "\u037e" "։" "።፧፤" "။" "។" "‼⁇⁈⁉"  # fmt: skip

# A terminator may be split over byte tokens, so the table's state holds the start of one that is under way.
_UNFINISHED = sorted({char.encode()[:size] for char in TERMINATORS for size in range(len(char.encode()))})


def is_boundary(text: str) -> bool:
    if "\n" in text:
        return True
    for char in reversed(text):
        # Pi too: German closes a quotation with the mark that English opens one with.
        if not (char.isspace() or char in "\"'＂＇" or unicodedata.category(char) in ("Pe", "Pf", "Pi")):
            return char in TERMINATORS
    return False


@functools.lru_cache(maxsize=16)
def table_from_ids(boundary_ids: tuple[int, ...], device: torch.device) -> BoundaryTable:
    token_class = torch.zeros(max(boundary_ids, default=0) + 1, dtype=torch.int32)
    token_class[list(boundary_ids)] = 1
    return BoundaryTable(token_class, torch.tensor([[0, 0], [1, 1]], dtype=torch.int32)).to(device)


def table_from_bytes(tokens: Sequence[bytes]) -> BoundaryTable:
    """The table of a vocabulary. In state `2 * i + b`, `_UNFINISHED[i]` is pending, and b marks a boundary."""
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
