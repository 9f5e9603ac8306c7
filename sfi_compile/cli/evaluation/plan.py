"""From the flags to the documents that a run goes through."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile.backend.model_config import position_limit
from sfi_compile.checks import check_choice
from sfi_compile.cli import flags, inputs
from sfi_compile.cli.evaluation.tasks import FORCED_TASKS, FREE_TASKS, REASONING, Corpus, Document, TaskWriter, Trial

_TASKS: dict[str, tuple[str, ...]] = {
    task.lower().replace(" ", "-"): (task,) for task in (*FORCED_TASKS, *FREE_TASKS, REASONING)
}
_TASKS |= {"forced": FORCED_TASKS, "free": FREE_TASKS}
_CONTEXT = 7680
_QUESTION_ROOM = 128
_LIST_ROOM = 384
_REASONING_BUDGETS = 3
_TEMPERATURE = 0.8


def add_task_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name or a local folder")
    add("--text", metavar="FILE", help="long prose (default: Python's language reference)")
    add("--code", metavar="FILE", help="long source code (default: modules of Python's standard library)")
    add("--tasks", default="forced,free,reasoning", help=f"default: %(default)s. Any of {', '.join(_TASKS)}")
    add("--context", type=flags.positive, help=f"tokens in a document (default: {_CONTEXT}, or what the model allows)")
    add("--steps", type=flags.positive, default=256, help="for prose, code and the quote (default: %(default)s)")
    add("--reasoning-tokens", type=flags.positive, help="default: three times the budget, and at most the context")
    add("--samples", type=flags.positive, help="documents of each kind (default: 8; 2 on a CPU)")
    add("--seed", type=int, default=0, help="of the first sample (default: %(default)s)")


class Plan:
    """Checks all input before any weights are loaded."""

    def __init__(
        self, arguments: argparse.Namespace, model_config: Any, tokenizer: Any, budget: int, device: torch.device
    ) -> None:
        for name in (names := arguments.tasks.split(",")):
            check_choice("task", name, _TASKS)
        tasks = {task for name in names for task in _TASKS[name]}
        limit = position_limit(model_config) or 2**62
        room = max(arguments.steps + _QUESTION_ROOM, _LIST_ROOM)
        self.context: int = arguments.context or max(min(_CONTEXT, limit - room), 1)
        samples = arguments.samples or (8 if device.type == "cuda" else 2)
        self.seeds = list(range(arguments.seed, arguments.seed + samples))

        writer = TaskWriter(tokenizer, self.context, arguments.steps)
        prose = inputs.read_text(arguments.text) if arguments.text else inputs.python_reference()
        code = inputs.read_text(arguments.code) if arguments.code else inputs.python_source()
        prose_corpus = Corpus(arguments.text or "The built-in text (see --text)", writer.encode(prose))
        code_corpus = Corpus(arguments.code or "The built-in code (see --code)", writer.encode(code))
        self.documents = [
            document for seed in self.seeds for document in writer.write(tasks, prose_corpus, code_corpus, seed)
        ]

        self.positions_needed = max((document.positions_needed for document in self.documents), default=0)
        if self.positions_needed > limit:
            raise ValueError(
                f"The tasks need {self.positions_needed} positions, but the model allows at most {limit}. "
                "Pass a smaller --context or --steps."
            )
        if self.documents and budget >= self.context:
            raise ValueError(
                f"A budget of {budget} positions covers the context of {self.context}, so SFI would equal dense. "
                "Pass a smaller --selected or a longer --context."
            )

        self._budget = budget
        self._problems = {seed: writer.problem(seed) for seed in self.seeds if REASONING in tasks}
        self._new_tokens = arguments.reasoning_tokens or min(_REASONING_BUDGETS * budget, self.context)
        for problem in self._problems.values():
            if not budget + 1 < len(problem) + self._new_tokens <= limit:
                raise ValueError(
                    f"The reasoning task has {len(problem) + self._new_tokens} tokens. It must outgrow the budget "
                    f"({budget}) and fit the model: pass another --reasoning-tokens or --selected."
                )
            self.positions_needed = max(self.positions_needed, len(problem) + self._new_tokens)

    @property
    def steps(self) -> int:
        """Of one policy, if it makes no slip."""
        written = sum(len(trial.reply) - 1 for document in self.documents for trial in document.trials)
        return written + len(self._problems) * self._new_tokens

    def all_documents(self, model: Any) -> Iterator[Document]:
        """Seed by seed, so that a run that is stopped early has whole samples."""
        for seed in self.seeds:
            yield from (document for document in self.documents if document.seed == seed)
            if seed in self._problems:
                yield self._reasoning(model, seed)

    def _reasoning(self, model: Any, seed: int) -> Document:
        """The dense model's own sampled answer, kept from ending. Steps count once it has outgrown the budget."""
        problem = self._problems[seed]
        ids = torch.tensor([problem], device=model.device)
        torch.manual_seed(seed)
        length = {"min_new_tokens": self._new_tokens, "max_new_tokens": self._new_tokens}
        sampling = {"do_sample": True, "temperature": _TEMPERATURE, "pad_token_id": 0}
        # Not cuDNN, which would spend 50 ms on a plan for each new length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **length, **sampling)[0].tolist()
        start = len(problem) - 1
        trial = Trial(REASONING, [], tokens[start:], unscored_steps=max(self._budget - start, 0))
        return Document(seed, tokens[:start], [trial])
