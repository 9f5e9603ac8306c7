"""A tiny random model of any of transformers' types, made by shrinking its default config."""

import torch
import transformers
from kernel_rig import DEVICE
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, TEXT_IDS, WINDOW, HEAD = 128, range(3, 100), 12, 16
_MOST_LAYERS, _MOST_PARAMETERS = 4, 40_000_000
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth", "encoder_layers")
_SIZES = {
    64: "hidden_size d_model n_embd word_embed_proj_dim embed_dim embedding_size out_hidden_size emb_dim "
    "projection_dim input_embedding_size output_embedding_size lru_width mamba_d_ssm text_hidden_size "
    "attention_hidden_size pooler_hidden_size",
    32: "intermediate_size intermediate_size_mlp ffn_dim n_inner d_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size dff "
    "moe_shared_expert_intermediate_size dense_intermediate_size prefix_dense_intermediate_size mlp_dim "
    "global_head_dim block_ff_dim",
    HEAD: "head_dim d_kv kv_channels v_head_dim swa_head_dim swa_v_head_dim q_lora_rank hidden_size_per_layer_input "
    "mamba_chunk_size chunk_size attention_head_dim laurel_rank moe_latent_size",
    24: "kv_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim linear_key_head_dim linear_value_head_dim linear_head_dim "
    "mamba_d_state ssm_state_size state_size mamba_dt_rank",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads num_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts swa_num_attention_heads mamba_n_heads "
    "mamba_num_heads zero_expert_num linear_num_heads",
    2: "num_key_value_heads num_global_key_value_heads swa_num_key_value_heads num_kv_heads num_experts_per_tok "
    "moe_topk moe_k top_k_experts linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups",
    0: "num_nextn_predict_layers",
    WINDOW: "sliding_window attention_chunk_size sliding_window_size attention_window_size window_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 32, "use_mamba_kernels": False}
_TWICE = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
# Where the default config is incomplete, or its fields depend on each other.
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "chameleon": {"vocabulary_map": {"<image>": 120}},
    "deepseek_v2": _EXPERTS,
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "dots1": _EXPERTS,
    "gemma3n_text": _TWICE | {"intermediate_size": [32] * 4, "activation_sparsity_pattern": [0.9, 0.0, 0.0, 0.0]},
    "gemma4_text": _TWICE | {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "granitemoehybrid": _HYBRID | {"attention_multiplier": 0.25},
    "hrm_text": {"num_hidden_layers": 8, "num_layers_per_stack": 1, "prefix_lm": False},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 32},
    "mistral4": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "molmo2_adapter": {"vision_feature_layer": [0]},
    "molmo3_adapter": {"vision_feature_layer": [0]},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 125},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 125},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"], **_ZAMBA},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1], **_ZAMBA},
    "zaya": {"num_experts_per_tok": 1},
}


class NotBuilt(Exception):
    pass


def tiny(name, dtype=torch.float32, attention=None, vision=None, whole=None, **overrides):
    """`overrides` go to its text config, `vision` to its other parts', and `whole` to the one that holds them."""
    defaults = transformers.AutoConfig.for_model(name)
    text_names = [key for key in defaults.sub_configs if getattr(defaults, key, None) is defaults.get_text_config()]
    values = _shrunk(defaults, whole or {} if text_names else overrides)
    for key in defaults.sub_configs:
        if isinstance(part := getattr(defaults, key, None), transformers.PreTrainedConfig):
            values[key] = _shrunk(part, overrides if key in text_names else vision or {}, is_text=key in text_names)
    config = type(defaults).from_dict(values)
    # transformers lists the models that take audio with the second.
    kind = transformers.AutoModelForImageTextToText if name in WITH_IMAGES else transformers.AutoModelForSeq2SeqLM
    if name in CAUSAL and not (name in WITH_IMAGES and text_names):
        kind = transformers.AutoModelForCausalLM
    chosen = {"attn_implementation": attention} if attention else {}
    with torch.device("meta"):
        if kind.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise NotBuilt("it is still large")
    torch.manual_seed(0)
    model = kind.from_config(type(defaults).from_dict(values), dtype=dtype, **chosen)
    _unsettle(model)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.to(DEVICE).eval()


def _shrunk(config, overrides, is_text=True):
    values = config.to_dict()
    layers = next((values[name] for name in _LAYER_COUNTS if isinstance(values.get(name), int)), None)
    by_layer = [name for name, each in values.items() if isinstance(each, list) and len(each) == layers]
    kinds = [tuple(str(values[name][layer]) for name in by_layer) for layer in range(layers or 0)]
    kept = sorted({*(kinds.index(kind) for kind in kinds)})[:_MOST_LAYERS] if is_text else [0]
    kept = [0, 1] if is_text and len(kept) < 2 else kept
    values |= {name: [values[name][layer % layers] for layer in kept] for name in by_layer}
    values.pop("per_layer_config", None)
    for name, value in values.items():
        size = len(kept) if name in _LAYER_COUNTS else _SIZE_OF.get(name)
        if size is not None and type(value) is int and value > 0:
            values[name] = size
        elif name in by_layer and (size := _SIZE_OF.get(name.removesuffix("_per_layer"))):
            values[name] = [size] * len(kept)
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            values[name] = {"pad": 0, "bos": 1, "eos": 2}.get(
                name[:3], TEXT_IDS.stop + len(name) % 20 + (name[0] == "v")
            )
    if "kv_lora_rank" in values:
        values |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16}
    if "mamba_d_head" in values or "mamba_head_dim" in values:
        inner = 64 if values.get("mamba_d_ssm") else 64 * values.get("mamba_expand", 2)
        values |= dict.fromkeys({"mamba_d_head", "mamba_head_dim"} & set(values), inner // 4)
    rope = values.get("rope_parameters") or {}
    for each in [rope, *(each for each in rope.values() if isinstance(each, dict))]:
        if "mrope_section" in each or any(part in config.model_type for part in ("vl", "glm4v", "glm_ocr")):
            pairs = int(HEAD * each.get("partial_rotary_factor", values.get("partial_rotary_factor") or 1)) // 2
            each["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    values |= {"is_decoder": True} if "is_decoder" in values and is_text else {}
    # With tied embeddings, a random model soon repeats one token.
    values |= {"tie_word_embeddings": False} if "tie_word_embeddings" in values else {}
    values |= {"head_dim": HEAD} if values.get("head_dim", 0) is None else {}
    return values | _OWN.get(config.model_type, {}) | overrides


def _unsettle(model):
    """Larger weights than usual make attention peaked, and gates that start at 0 would hide whole layers."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            noise = torch.randn(weight.shape, generator=generator).to(weight)
            is_matrix = weight.dim() > 1 and "A_log" not in name
            weight.data = 0.15 * noise if is_matrix else weight.data.nan_to_num().clamp(-5, 5) + 0.1 * noise
