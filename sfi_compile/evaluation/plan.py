"""The documents that a run goes through."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from sfi_compile import Config
from sfi_compile.checks import check_choice
from sfi_compile.evaluation import texts
from sfi_compile.evaluation.tasks import FORCED_TASKS, FREE_TASKS, REASONING, Case, Corpus, Document, TaskWriter, Trial
from sfi_compile.instruments import budget_of, most_read_whole
from sfi_compile.models.config import position_limit

TASKS: dict[str, tuple[str, ...]] = {
    task.lower().replace(" ", "-"): (task,) for task in (*FORCED_TASKS, *FREE_TASKS, REASONING)
}
TASKS |= {"forced": FORCED_TASKS, "free": FREE_TASKS}
CONTEXT = 7680
_QUESTION_ROOM = 128
_LIST_ROOM = 384
_REASONING_BUDGETS = 3
_TEMPERATURE = 0.8


class Plan:
    """The documents and trials that the task flags ask for. It checks all input, and needs no weights."""

    def __init__(self, flags: Namespace, model_config: Any, tokenizer: Any, configs: Sequence[Config]) -> None:
        self.tokenizer = tokenizer
        budget = max(map(budget_of, configs))
        whole = max(map(most_read_whole, configs))
        for name in (names := flags.tasks.split(",")):
            check_choice("task", name, TASKS)
        tasks = {task for name in names for task in TASKS[name]}
        limit = position_limit(model_config) or 2**62
        room = max(flags.steps + _QUESTION_ROOM, _LIST_ROOM)
        self.context: int = flags.context or max(min(CONTEXT, limit - room), 1)
        self.seeds = list(range(flags.seed, flags.seed + flags.samples))

        writer = TaskWriter(tokenizer, self.context, flags.steps)
        prose = texts.read_text(flags.text) if flags.text else texts.python_reference()
        code = texts.read_text(flags.code) if flags.code else texts.python_source()
        prose_corpus = Corpus(flags.text or "The built-in text (see --text)", writer.encode(prose))
        code_corpus = Corpus(flags.code or "The built-in code (see --code)", writer.encode(code))
        self.documents = [each for seed in self.seeds for each in writer.write(tasks, prose_corpus, code_corpus, seed)]
        self.cases: list[Case] = [(document, trial) for document in self.documents for trial in document.trials]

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

        self.remark = ""
        if self.documents and whole >= self.context:
            self.remark = f"Up to {whole} positions SFI reads everything. Raise --context or lower --selected."

        self._problems = {seed: writer.problem(seed) for seed in self.seeds if REASONING in tasks}
        self._new_tokens = flags.reasoning_tokens or min(_REASONING_BUDGETS * whole, self.context)
        self._unscored = whole if self._new_tokens > whole else budget  # positions
        for problem in self._problems.values():
            if not budget + 1 < len(problem) + self._new_tokens <= limit:
                raise ValueError(
                    f"The reasoning task has {len(problem) + self._new_tokens} tokens. It must outgrow the budget "
                    f"({budget}) and fit the model: pass another --reasoning-tokens or --selected."
                )
            self.positions_needed = max(self.positions_needed, len(problem) + self._new_tokens)
        self.trial_count = len(self.cases) + len(self._problems)

    def all_documents(self, model: Any) -> Iterator[Document]:
        """The documents seed by seed, so that a run that is stopped early has whole samples."""
        for seed in self.seeds:
            yield from (document for document in self.documents if document.seed == seed)
            if seed in self._problems:
                yield self._reasoning(model, seed)

    def _reasoning(self, model: Any, seed: int) -> Document:
        """The dense model's own sampled answer, kept from ending. Steps count once SFI leaves some out."""
        problem = self._problems[seed]
        ids = torch.tensor([problem], device=model.device)
        torch.manual_seed(seed)
        length = {"min_new_tokens": self._new_tokens, "max_new_tokens": self._new_tokens}
        sampling = {"do_sample": True, "temperature": _TEMPERATURE, "pad_token_id": 0}
        # Not cuDNN, which would spend 50 ms on a plan for each new length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **length, **sampling)[0].tolist()
        start = len(problem) - 1
        trial = Trial(REASONING, [], tokens[start:], unscored_steps=max(self._unscored - start, 0))
        return Document(seed, tokens[:start], [trial])
