"""Finds the tokenizer of the transformers model that a graph belongs to."""

import functools
import gc
import sys
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sfi_compile.checks import first_line

_by_embedding = WeakIdKeyDictionary()


@functools.cache
def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    problem = "it holds no vocabulary"
    for local_files_only in (True, False):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=local_files_only, trust_remote_code=False)
        except Exception as error:  # transformers raises many kinds, depending on which file is missing
            problem = first_line(error)
            continue
        # Given only a model's config, transformers makes up a tokenizer of special tokens alone.
        if len(tokenizer) > len(tokenizer.get_added_vocab()) + 1:
            return tokenizer
    raise ValueError(f"Cannot load the tokenizer {name!r}: {problem}")


def find_tokenizer(embedding_weight: Tensor) -> Any:
    """The tokenizer stored beside the checkpoint that this embedding was loaded from, or None."""
    if embedding_weight not in _by_embedding:
        name = _checkpoint_name(embedding_weight)
        try:
            _by_embedding[embedding_weight] = load_tokenizer(name) if name else None
        except ValueError:
            _by_embedding[embedding_weight] = None
    return _by_embedding[embedding_weight]


def _checkpoint_name(weight: Tensor) -> str | None:
    # A backend gets tensors but no model, and the model may be behind any function of the user's. So ask the garbage
    # collector for the live models: instances refer to their class.
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return None
    classes = [modeling.PreTrainedModel]
    for model_class in classes:
        classes += model_class.__subclasses__()
    for model in gc.get_referrers(*classes):
        is_loaded_model = type(model) in classes and getattr(model, "name_or_path", None)
        if is_loaded_model and any(parameter is weight for parameter in model.parameters()):
            return str(model.name_or_path)
    return None
