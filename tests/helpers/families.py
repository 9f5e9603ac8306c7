"""Tiny models of many transformers families, and what SFI should make of each. Running it prints the table."""

from dataclasses import dataclass, field

import torch
import transformers
from decoding import PROMPT, VOCABULARY
from kernel_rig import DEVICE

_SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner", "d_ff"), 32),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"), 32),
    **dict.fromkeys(("num_hidden_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("num_key_value_heads", "num_experts_per_tok"), 2),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("head_dim", "d_kv", "shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"), 16),
    # Larger weights than usual make attention peaked, so that a wrong selection shows in the logits.
    **dict.fromkeys(("initializer_range", "init_std"), 0.2),
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
}
WINDOW = PROMPT + 4  # fills in the middle of a test's generation
_MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_SLIDING, _CROSS, _LATENT = "sliding window", "cross-attention", "latent attention"


@dataclass(frozen=True)
class Family:
    name: str
    shows: str
    settings: dict = field(default_factory=dict)
    rewritten: int = 2
    skipped: int = 0
    reason: str = ""
    caches: tuple = ("dynamic",)
    attention: str | None = None

    def __str__(self):
        return "-".join(filter(None, (self.name, self.attention, *(key for key in self.settings if key == "alibi"))))

    def build(self):
        defaults = transformers.AutoConfig.for_model(self.name)
        known = vars(defaults)
        sizes = {name: size for name, size in _SIZES.items() if defaults.attribute_map.get(name, name) in known}
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        config = transformers.AutoConfig.for_model(self.name, **sizes | tokens | self.settings)
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        chosen = {"attn_implementation": self.attention} if self.attention else {}
        return kind.from_config(config, dtype=torch.float32, **chosen).to(DEVICE).eval()


_BOTH, _STATIC = ("dynamic", "static"), ("static",)
_ONE_SLIDES = {"rewritten": 1, "skipped": 1, "reason": _SLIDING}
_WITH_ENCODER = {"skipped": 2, "reason": _CROSS}
_LATENT_SIZES = {"num_key_value_heads": 4, "head_dim": 64, "n_group": 1, "topk_group": 1}
FAMILIES = [
    Family("bart", "encoder-decoder", {"forced_eos_token_id": None}, **_WITH_ENCODER),
    Family("bloom", "ALiBi through `baddbmm`", caches=_BOTH),
    Family("codegen", "mask before scale", caches=_STATIC),
    Family("cohere", "parallel attention and MLP", caches=_STATIC),
    Family("deepseek_v3", "latent attention", _LATENT_SIZES, rewritten=0, skipped=2, reason=_LATENT),
    Family("falcon", "broadcast multi-query", caches=_STATIC),
    Family("falcon", "ALiBi as a float mask", {"alibi": True}),
    Family("gemma", "scaled embeddings", caches=_STATIC),
    Family(
        "gemma2", "soft cap", _MIXED | {"attn_logit_softcapping": 2.0}, **_ONE_SLIDES, caches=_STATIC, attention="eager"
    ),
    Family("gemma3_text", "mixed layers", _MIXED, **_ONE_SLIDES, caches=_BOTH),
    Family("glm4", "partial rotary embedding", caches=_STATIC),
    Family("gpt2", "learned positions", {"reorder_and_upcast_attn": True}, attention="eager"),
    Family("gpt_bigcode", "multi-query", caches=_STATIC),
    Family("gpt_neo", "two masks", {"attention_types": [[["global"], 2]]}),
    Family("gpt_neox", "fused projections", caches=_STATIC),
    Family("gpt_oss", "sink logits", _MIXED, **_ONE_SLIDES, caches=_STATIC),
    Family("gptj", "interleaved rotary embedding", caches=_STATIC),
    Family("granite", "a scale of its own", {"attention_multiplier": 0.5}, caches=_STATIC),
    Family("lfm2", "convolution layers", {"layer_types": ["conv", "full_attention"]}, rewritten=1),
    Family("llama", "grouped queries", caches=_BOTH, attention="eager"),
    Family("mistral", "only sliding windows", {"sliding_window": WINDOW}, 0, 2, _SLIDING, _STATIC),
    Family("mixtral", "experts", caches=_STATIC),
    Family("mpt", "ALiBi and `masked_fill`", {"use_cache": True}),
    Family("olmo2", "normed Q and K", caches=_STATIC),
    Family("opt", "scaled query", caches=_STATIC),
    Family("phi3", "a window that never fills", {"sliding_window": 4096}, caches=_BOTH),
    Family("qwen2", "biased projections", caches=_STATIC),
    Family("qwen3", "normed Q and K", caches=_STATIC),
    Family("qwen3_moe", "experts", caches=_STATIC),
    Family("qwen3_next", "linear attention layers", {"layer_types": ["linear_attention", "full_attention"]}, 1),
    Family("stablelm", "partial rotary embedding", caches=_STATIC),
    Family("starcoder2", "layer norms", caches=_STATIC),
    Family("t5", "encoder-decoder, position bias", {"initializer_factor": 2.0}, **_WITH_ENCODER),
    Family("xglm", "heads folded into the batch"),
]


def support_table():
    lines = ["| Family | What it shows | Cache | Layers on SFI | Dense, with the reason |", "|---|---|---|---|---|"]
    for family in FAMILIES:
        name = f"`{family.name}`" + (f", {family.attention}" if family.attention else "")
        dense = f"{family.skipped}: {family.reason}" if family.skipped else ""
        lines.append(f"| {name} | {family.shows} | {', '.join(family.caches)} | {family.rewritten} | {dense} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(support_table())
