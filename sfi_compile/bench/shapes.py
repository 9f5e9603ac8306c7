"""Known models' shapes, to be timed with random weights."""

import re
from typing import Any

from sfi_compile.instruments import is_boundary
from sfi_compile.models.loading import made_up_config

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# model type, the fields above, head size, vocabulary
SHAPES = {
    "qwen3-4b": ("qwen3", (36, 2560, 9728, 32, 8), 128, 151936),
    "qwen3-0.6b": ("qwen3", (28, 1024, 3072, 16, 8), 128, 151936),
    "gemma3-4b": ("gemma3_text", (34, 2560, 10240, 8, 4), 256, 262208),
    "qwen3-30b-a3b": ("qwen3_moe", (48, 2048, 6144, 32, 4), 128, 151936),
    "deepseek-v2-lite": ("deepseek_v3", (27, 2048, 10944, 16, 16), 64, 102400),
    "deepseek-v3": ("deepseek_v3", (61, 7168, 18432, 128, 128), 64, 129280),
    "smollm2-135m": ("llama", (30, 576, 1536, 9, 3), 64, 49152),
}
_UNTIED = {"tie_word_embeddings": False}
# Where they differ from the type's defaults in more.
_OTHER_FIELDS: dict[str, dict[str, Any]] = {
    "gemma3-4b": {"sliding_window": 1024},
    "qwen3-30b-a3b": {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        **_UNTIED,
    },
    "deepseek-v2-lite": {
        **{"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408},
        **{"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, **_UNTIED},
    },
    "deepseek-v3": _UNTIED,
}
# Splits much as a BPE tokenizer with a large vocabulary does, and needs no download.
_WORDS = re.compile(r" ?[A-Za-z\u00c0-\u052f]+| ?[^\w\s]+\n*|\s+|.")


def shapes_config(name: str) -> Any:
    kind, sizes, head_size, vocabulary = SHAPES[name]
    fields = {"tie_word_embeddings": True, "max_position_embeddings": 2**24, **_OTHER_FIELDS.get(name, {})}
    fields |= zip(_FIELDS, sizes, strict=True)
    return made_up_config(kind, **fields, head_dim=head_size, vocab_size=vocabulary)


def made_up_ids(text: str, vocabulary: int) -> list[int]:
    """The text's ids, with 0 for a boundary. Which one any other word gets means nothing to random weights."""
    words = _WORDS.findall(text)
    numbers = {word: 1 + index % (vocabulary - 1) for index, word in enumerate(dict.fromkeys(words))}
    return [0 if is_boundary(word) else numbers[word] for word in words]
