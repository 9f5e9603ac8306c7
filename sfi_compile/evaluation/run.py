"""One run of the evaluation, from its request to its results."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sfi_compile import Config
from sfi_compile.checks import check_choice
from sfi_compile.evaluation import comparison, retention, summary
from sfi_compile.evaluation.plan import Plan, Request
from sfi_compile.evaluation.readers import Readers
from sfi_compile.evaluation.results import options_of, setting_of
from sfi_compile.models.boundaries import boundary_flags
from sfi_compile.models.loading import load_config, load_model
from sfi_compile.models.tokenizers import load_tokenizer

FORMAT_VERSION = 1


class Evaluation:
    """Checks all input. Call `load`, and then `run`."""

    def __init__(
        self, request: Request, configs: list[Config], baselines: list[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        for name in baselines:
            check_choice("baseline", name, comparison.BASELINES)
        self._baselines = baselines
        self._model_config, self._tokenizer = load_config(request.model), load_tokenizer(request.model)
        self._configs, self._placement = [replace(each, tokenizer=self._tokenizer) for each in configs], (device, dtype)
        self._plan = plan = Plan(request, self._model_config, self._tokenizer, configs, device)
        self.steps = plan.steps * comparison.runs_per_trial(len(configs), baselines)
        self.remark = plan.remark
        self.results: dict[str, Any] = {
            "version": FORMAT_VERSION,
            **setting_of(device, dtype),
            "model": request.model,
            "text": request.text,
            "code": request.code,
            "context": plan.context,
            "seeds": plan.seeds,
            "options": options_of(configs[0]),
            "summary": [],
            "trials": [],
        }

    def load(self) -> None:
        self._model = load_model(self.results["model"], self._model_config, *self._placement)
        self._readers = Readers(self._model, self._plan.positions_needed, self._configs[0])

    @torch.no_grad()
    def run(self, bar: Any, traces_retention: bool) -> Iterator[None]:
        """Adds to `results`, and yields after each document. `bar` is a tqdm progress bar."""
        results = self.results
        for document in self._plan.all_documents(self._model):
            bar.set_description(f"seed {document.seed}, prefill")
            self._readers.load(document.tokens)
            for trial in document.trials:
                bar.set_description(f"seed {document.seed}, {trial.task}")
                records = comparison.compare(
                    self._readers, trial, self._configs, self._baselines, self._tokenizer, bar.update
                )
                results["trials"] += [{"seed": document.seed, **record} for record in records]
                if traces_retention and trial.task == "prose" and "retention" not in results:
                    results["retention"] = self._retention(trial.reply[:-1][: retention.STEPS + 1])
            results["summary"] = summary.summarise(results["trials"])
            yield

    def _retention(self, tokens: list[int]) -> dict[str, Any]:
        config = self._configs[0]
        configs = {comparison.name_of(config): config, "paper": comparison.with_preset(config, "paper")}
        return {
            "boundaries": boundary_flags(self._tokenizer, tokens)[1:],
            "policies": {name: retention.trace(self._readers, each, tokens) for name, each in configs.items()},
        }
