"""lm-evaluation-harness's model `sfi`: its Hugging Face model, generating through `sfi_compile.generate`."""

import sys
from typing import Any

import torch
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor

from sfi_compile import Config, generate
from sfi_compile.config import OPTION_NAMES

_KEYWORDS = ("exact", "drafts", "cache_dtype", "draft_weights")  # of `generate`


@register_model("sfi")
class SFIModel(HFLM):
    """The harness's `hf` model, which also takes SFI's options and those keywords."""

    def __init__(self, pretrained: Any, **arguments: Any) -> None:
        options = {name: arguments.pop(name) for name in OPTION_NAMES if name in arguments and name != "tokenizer"}
        self._keywords = {name: arguments.pop(name) for name in _KEYWORDS if name in arguments}
        Config(**options)  # which is checked before the weights are loaded
        super().__init__(pretrained, **arguments)
        self._options = Config(**options, tokenizer=self.tokenizer)

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        return super().generate_until(requests, disable_tqdm or not sys.stderr.isatty())

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **settings: Any) -> Tensor:
        if settings.setdefault("temperature", 0.0) == 0:  # the harness's word for greedy
            del settings["temperature"]
            settings["do_sample"] = bool(settings.get("do_sample"))
        criteria = stop_sequences_criteria(self.tokenizer, stop, context.shape[1], context.shape[0])
        settings |= {
            "max_length": max_length,
            "stopping_criteria": criteria,
            "pad_token_id": self.tokenizer.pad_token_id,
        }
        dtype = self.mixed_precision_dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            return generate(self.model, context, options=self._options, progress=False, **self._keywords, **settings)

    def loglikelihood(self, requests: Any, disable_tqdm: bool = False) -> Any:
        raise ValueError(
            f"{requests[0].task_name} is scored by log-likelihood, in one prefill, which SFI leaves dense. "
            "Use a variant that generates, such as mmlu_generative or gpqa_diamond_cot_zeroshot."
        )

    loglikelihood_rolling = loglikelihood
