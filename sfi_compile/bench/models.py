"""What is benchmarked: a checkpoint, or a known model's shapes with random weights."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from sfi_compile.instruments import is_boundary
from sfi_compile.models.loading import load_config, load_model, made_up_config, random_model
from sfi_compile.models.tokenizers import load_tokenizer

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
    "qwen3-30b-a3b": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, **_UNTIED},
    "deepseek-v2-lite": {
        **{"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2, "moe_intermediate_size": 1408},
        **{"q_lora_rank": None, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, **_UNTIED},
    },
    "deepseek-v3": _UNTIED,
}
# Splits much as a BPE tokenizer with a large vocabulary does, and needs no download.
_WORDS = re.compile(r" ?[A-Za-z\u00c0-\u052f]+| ?[^\w\s]+\n*|\s+|.")


@dataclass(frozen=True)
class ModelSource:
    name: str
    config: Any
    is_random: bool

    @classmethod
    def of(cls, name: str, layers: int | None) -> "ModelSource":
        if name in SHAPES:
            kind, sizes, head_size, vocabulary = SHAPES[name]
            sizes_by_field = dict(zip(_FIELDS, sizes, strict=True))
            shared = {"tie_word_embeddings": True, "max_position_embeddings": 2**24, **_OTHER_FIELDS.get(name, {})}
            config = made_up_config(kind, **sizes_by_field, **shared, head_dim=head_size, vocab_size=vocabulary)
        else:
            config = load_config(name)
        if layers is not None:
            if layers > config.num_hidden_layers:
                raise ValueError(f"--layers is {layers}, but {name} has {config.num_hidden_layers}.")
            config.num_hidden_layers = layers
            if getattr(config, "layer_types", None):
                config.layer_types = config.layer_types[:layers]
        return cls(name, config, name in SHAPES)

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        if self.is_random:
            return random_model(self.config, device, dtype)
        return load_model(self.name, self.config, device, dtype)

    def tokenize(self, text: str) -> tuple[list[int], dict[str, Any]]:
        """The text's ids, and the option that tells the trigger about them."""
        if not self.is_random:
            tokenizer = load_tokenizer(self.name)
            return tokenizer(text, verbose=False).input_ids, {"tokenizer": tokenizer}
        words = _WORDS.findall(text)
        # Which id a word gets means nothing to random weights, so long as boundaries have their own.
        numbers = {word: 1 + index % (self.config.vocab_size - 1) for index, word in enumerate(dict.fromkeys(words))}
        numbers.update({word: 0 for word in numbers if is_boundary(word)})
        return [numbers[word] for word in words], {"boundary_ids": [0]}
