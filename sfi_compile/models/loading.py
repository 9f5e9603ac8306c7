"""Models, as the user names them, and models with random weights."""

import copy
from pathlib import Path
from typing import Any

import torch

from sfi_compile.checks import first_line


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"Cannot load the model {name!r}: there is no such folder.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client raises many kinds
        raise _cannot_load(name, error) from None


def load_model(name: str, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # so do the checkpoint readers
        raise _cannot_load(name, error) from None
    return model.to(device)


def with_8_bit_weights(model: Any, kind: str) -> Any:
    """A copy whose linear layers torchao has quantised, to "int8" or "fp8". As in transformers, not the last."""
    from torchao import quantization

    config = quantization.Int8WeightOnlyConfig() if kind == "int8" else quantization.Float8WeightOnlyConfig()
    quantization.quantize_((model := copy.deepcopy(model)).base_model, config)
    return model


def made_up_config(kind: str, **fields: Any) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(kind, **fields)


def random_model(config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_for_random_weights(config: Any, positions: int, folder: str) -> None:
    """Saves a config from which another engine can build the model."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = copy.deepcopy(config)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.max_position_embeddings = positions
    config.save_pretrained(folder)


def _cannot_load(name: str, error: Exception) -> ValueError:
    return ValueError(f"Cannot load the model {name!r}: {first_line(error)}")
