"""transformers' own logits processors and stopping criteria, which run between the loop's steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sfi_compile.config import PROCESSOR_SETTINGS
from sfi_compile.models.hf_generate.generation import is_off

_WARPERS = ("top_k", "top_p", "min_p")


class Rules:
    """One call's processors and criteria. As in transformers, they see the padded ids, and each new column once."""

    def __init__(self, model: Any, values: Mapping[str, Any], ids: Tensor, mask: Tensor, settings: Any) -> None:
        """Builds them from `values`, the settings as given, and from `settings`, the loop's reading of those."""
        self._model, self._values, self._settings = model, values, settings
        self._processors: Any = None
        self.scores: tuple[Tensor, ...] | None = () if settings.output_scores else None
        self.processes = settings.output_scores or any(
            not is_off(name, values.get(name)) for name in PROCESSOR_SETTINGS
        )
        given = _listed("stopping_criteria", values.get("stopping_criteria"))
        self._criteria = self._stopping_criteria(given) if given or values.get("stop_strings") else None
        self._ids, self._mask = ids.to(model.device if given else "cpu"), mask
        if self.processes:
            self.prepare_to_process()

    def prepare_to_process(self) -> None:
        from transformers import LogitsProcessorList

        if self._processors is not None:
            return
        settings, values, device, width = self._settings, self._values, self._model.device, self._ids.shape[1]
        allowed = values.get("prefix_allowed_tokens_fn")
        if allowed is not None and not callable(allowed):
            raise ValueError(f"prefix_allowed_tokens_fn must be a function, not {allowed!r}.")
        named = {name: values[name] for name in PROCESSOR_SETTINGS if not is_off(name, values.get(name))}
        named |= {name: getattr(settings, name) for name in ("repetition_penalty", "min_new_tokens")}
        config = _config(**named, max_length=width + settings.max_new_tokens, num_return_sequences=settings.copies)
        config._eos_token_tensor = (
            torch.tensor(settings.eos_token_ids, device=device) if settings.eos_token_ids else None
        )
        self._ids, self.processes = self._ids.to(device), True
        self._processors = self._model._get_logits_processor(
            config,
            input_ids_seq_length=width,
            encoder_input_ids=self._ids,
            prefix_allowed_tokens_fn=allowed,
            logits_processor=LogitsProcessorList(_listed("logits_processor", values.get("logits_processor"))),
            device=device,
            model_kwargs={"attention_mask": self._mask.to(device)} if width else {},
        )
        warping = _config(do_sample=settings.do_sample, **{name: getattr(settings, name) or None for name in _WARPERS})
        warping.top_p, warping.renormalize_logits = settings.top_p, values.get("renormalize_logits")
        self._warpers = self._model._get_logits_processor(
            warping, logits_processor=LogitsProcessorList(), device=device
        )
        self._temperature = torch.tensor(settings.temperature, dtype=torch.float32, device=device).reshape(-1, 1)

    def scores_of(self, logits: Tensor) -> Tensor:
        """What the next column is chosen from, by `logits` [B, V]."""
        scores = self._processors(self._ids, logits.to(torch.float32, copy=True))
        scores = self._warpers(self._ids, scores / self._temperature)
        if self.scores is not None:
            self.scores += (scores,)
        return scores

    def stopped_by(self, column: Tensor) -> list[int]:
        """Adds the next column [B], and returns the rows that end with it."""
        if self._criteria is None and not self.processes:
            return []
        self._ids = torch.cat([self._ids, column.to(self._ids.device)[:, None]], 1)
        return [] if self._criteria is None else self._criteria(self._ids, self.scores).nonzero()[:, 0].tolist()

    def _stopping_criteria(self, given: list[Any]) -> Any:
        from transformers import StoppingCriteriaList

        strings, tokenizer = self._values.get("stop_strings") or None, self._values.get("tokenizer")
        if strings is not None:
            listed = strings if isinstance(strings, list | tuple) else [strings]
            if not all(isinstance(each, str) and each for each in listed):
                raise ValueError(f"stop_strings must be a string or a list of strings, none empty, not {strings!r}.")
            if not hasattr(tokenizer, "get_vocab"):
                raise ValueError("stop_strings needs the model's tokenizer. Pass it as tokenizer=tokenizer.")
        return self._model._get_stopping_criteria(_config(stop_strings=strings), StoppingCriteriaList(given), tokenizer)


def _config(**values: Any) -> Any:
    from transformers import GenerationConfig

    config = GenerationConfig()
    vars(config).update(num_beams=1, _eos_token_tensor=None, **values)
    return config


def _listed(name: str, value: Any) -> list[Any]:
    if value is not None and not (isinstance(value, list | tuple) and all(map(callable, value))):
        raise ValueError(f"{name} must be a list of callables, not {value!r}.")
    return list(value or ())
