"""What transformers' generation settings mean, and which of them the decode loop refuses."""

from typing import Any

from torch import Tensor

from sfi_compile.checks import nearest
from sfi_compile.config import GENERATION_SETTINGS, OPTION_NAMES, misplaced_option
from sfi_compile.models.refusals import Unsupported

# These say how transformers runs, or belong to a mode that another setting turns on. They may have any value.
_WITHOUT_EFFECT = (
    *("disable_compile", "max_cache_len", "cache_config", "continuous_batching_config", "trust_remote_code"),
    *("low_memory", "length_penalty", "early_stopping", "decoder_start_token_id", "logits_to_keep", "return_dict"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_ensemble_weight", "assistant_tokenizer"),
    *("speculation_type", "max_matching_ngram_size", "negative_prompt_ids", "negative_prompt_attention_mask"),
    *("transformers_version", "_from_model_config", "_commit_hash"),
)
# So may these in a config. As a keyword, some values ask for what the loop does not do.
_CACHE_AND_COMPILER = ("use_cache", "cache_implementation", "compile_config")
_PLAIN_CACHES = ("dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked")
_ONLY_IN_SAMPLING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
_SWITCHES = ("synced_gpus", "output_router_logits")  # that no config has
# The value that turns a setting off, where that is not None or False.
_OFF = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff"), 0),
    **{"encoder_repetition_penalty": 1, "diversity_penalty": 0, "penalty_alpha": 0},
    **{"use_cache": True, "suppress_tokens": [], "begin_suppress_tokens": [], "logits_processor": []},
}


def merged_settings(model_config: Any, keywords: dict[str, Any], exact: bool) -> dict[str, Any]:
    """The keywords over the configs. Even None overrides, which is how transformers turns a setting off."""
    from transformers import GenerationConfig

    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
    given = keywords.get("generation_config")
    if given is not None and not isinstance(given, GenerationConfig):
        raise ValueError(f"generation_config must be a transformers GenerationConfig, not {given!r}.")
    values = {
        name: value
        for config in (model_config, given)
        for name in known
        if name not in _CACHE_AND_COMPILER and (value := getattr(config, name, None)) is not None
    }
    values |= {name: value for name, value in keywords.items() if name != "max_new_tokens" or value is not None}
    for name, value in values.items():
        if name in OPTION_NAMES and name != "tokenizer" and value is not None:
            raise misplaced_option(name, "sfi_compile.generate")
        if name in (*GENERATION_SETTINGS, "tokenizer") or value is None or _changes_nothing(name, values):
            continue
        if name in (*known, *_SWITCHES) and is_off(name, value):
            continue
        if name not in keywords:
            raise Unsupported(f"its generation config sets {name}={value!r}", f"Pass {name}=None, or use")
        guess = nearest(name, (*GENERATION_SETTINGS, "exact"), cutoff=0.8) if name not in known else None
        other_loop = "The uncompiled model.generate" if exact else "torch.compile(model, backend='sfi').generate"
        advice = f"Did you mean {guess!r}?" if guess else f"{other_loop} may."
        raise ValueError(f"sfi_compile.generate does not support the argument {name!r}. {advice}")
    return values


def _changes_nothing(name: str, values: dict[str, Any]) -> bool:
    value = values[name]
    if name == "cache_implementation":
        return isinstance(value, str) and value in _PLAIN_CACHES
    if name == "compile_config":  # Options for our backend would be lost.
        return hasattr(value, "backend") and not (value.backend == "sfi" and value.options)
    if name == "penalty_alpha":  # It turns on contrastive search, which is greedy.
        return values.get("do_sample") is True
    return name in _WITHOUT_EFFECT or (name in _ONLY_IN_SAMPLING and not values.get("do_sample"))


def is_off(name: str, value: Any) -> bool:
    if name not in _OFF or value is None:
        return value is None or value is False
    return isinstance(value, int | float | list) and value == _OFF[name]


def penalised_ids(ids: Tensor, mask: Tensor) -> Tensor:
    """What the repetition penalty covers. Newer transformers leave out padding on the left; older ones do not."""
    from transformers import RepetitionPenaltyLogitsProcessor

    if not ids.shape[1]:
        return ids
    starts = mask.int().argmax(1)
    try:
        RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=starts)
    except (ValueError, TypeError):
        return ids
    return ids.where(mask.cumsum(1) > 0, ids.gather(1, starts[:, None]))
