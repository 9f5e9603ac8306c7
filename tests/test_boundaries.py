"""Boundary tokens, as derived from real tokenizers."""

import pytest
import tokenizers
import torch
import transformers
from decoding import SMOL

from sfi_compile.runtime.boundaries import is_boundary, table_from_tokenizer


@pytest.mark.parametrize("text", [".", ".\n\n", '?"', "!) ", ";", "\n  x", "。", "．", "！」", "।", "؟", "end.”", ".“"])
def test_boundaries(text):
    assert is_boundary(text)


@pytest.mark.parametrize("text", ["", " ", ",", ":", '"', ")", ".x", "3.14", "，", ".("])
def test_not_boundaries(text):
    assert not is_boundary(text)


def boundary_flags(tokenizer, ids):
    table, state, flags = table_from_tokenizer(tokenizer, torch.device("cpu")), 0, []
    for token in ids:
        state = int(table.next_state[table.token_class[token], state])
        flags.append(state % 2 == 1)
    return flags


def marked(tokenizer, text):
    """The text with | after each boundary token."""
    ids = tokenizer.encode(text, add_special_tokens=False)
    ends = [index + 1 for index, flag in enumerate(boundary_flags(tokenizer, ids)) if flag]
    return "|".join(tokenizer.decode(ids[start:end]) for start, end in zip([0, *ends], [*ends, len(ids)], strict=True))


@pytest.mark.network
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_byte_level_tokenizers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    assert marked(tokenizer, 'Pi is 3.14, he said; "really?" Yes\nno') == 'Pi is 3.|14, he said;| "really?"| Yes\n|no'
    assert len(tokenizer.encode("．")) > 1, "this terminator is split over byte tokens"
    assert marked(tokenizer, "你好．他说，好！是？对。完") == "你好．|他说，好！|是？|对。|完"
    # The last byte of a terminator means nothing after other bytes.
    assert "．".encode()[-1] == "后".encode()[-1]
    assert marked(tokenizer, "后来") == "后来"

    space, word, point = (tokenizer.encode(text)[0] for text in (" ", "a", "."))
    assert boundary_flags(tokenizer, [point, space, space, word, space]) == [True, True, True, False, False]


def test_a_sentencepiece_style_tokenizer_with_byte_fallback():
    pieces = ["▁", "▁a", ".", '.▁"', "。", "<0x0A>", "<0xEF>", "<0xBC>", "<0x81>", "Ċ"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    fed = ["▁a", ".", "▁", "▁a", "▁", "<0x0A>", "<0xEF>", "<0xBC>", "<0x81>", "<0x81>", "。", "Ċ", '.▁"']
    flags = boundary_flags(tokenizer, [pieces.index(piece) for piece in fed])
    assert [index for index, flag in enumerate(flags) if flag] == [1, 2, 5, 8, 10, 12]
