"""A run of `sfi eval`: every policy on every trial, from its own prefill."""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

from sfi_compile import Config, report
from sfi_compile.config import LOW_BIT_DTYPES
from sfi_compile.evaluation.batches import Batch, Group, groups_of
from sfi_compile.evaluation.inputs.trials import Document
from sfi_compile.evaluation.policies import CACHES, DENSE, FLOOR, Policy, Prefill, Window, preset_config, sizes_of
from sfi_compile.evaluation.readers import Reader, Readers, free_memory, spare_bytes
from sfi_compile.evaluation.results import PREFILL_SHARE, SHARES
from sfi_compile.evaluation.scoring import Record, Scorer
from sfi_compile.instruments import OwnLoop, TakeStep, budget_of, most_read_whole, sampled_prefill
from sfi_compile.models.config import end_tokens

BASELINES = (*CACHES, "paper", "window")
_EQUAL_READ = ", equal read"


class Comparison:
    """The policies of a run. The baselines `paper` and `window` follow those in `matched`."""

    def __init__(
        self,
        readers: Readers,
        tokenizer: Any,
        ours: Sequence[Policy],
        matched: Sequence[Policy],
        baselines: Collection[str],
        cache_dtype: str | None = None,
    ) -> None:
        self._readers = readers
        self._tokenizer = tokenizer
        self._matched = matched
        self._baselines = baselines
        self._policies = [Policy(DENSE), Policy(FLOOR, prefill=Prefill(is_rechunked=True))]
        self._policies += [Policy(name, prefill=Prefill(each)) for each, name in CACHES.items() if each in baselines]
        self._cache_dtype = cache_dtype
        self._policies += ours
        self.rewritten = 0  # layers
        self.dense_layers: dict[str, str] = {}  # why SFI left each other dense

    @property
    def refusal(self) -> str | None:
        return self._readers.refusal

    def groups(self, documents: Sequence[Document]) -> list[Group]:
        deal = partial(groups_of, documents, self._bytes_of, spare_bytes(self._readers.model.device))
        self._readers.try_step(len(deal(self._readers.most_rows)[0].batches[0].prompts))
        for each in {self._cache_dtype, *self._baselines}.intersection(LOW_BIT_DTYPES):  # which raises before any work
            self._readers.cache_dtype_for(Config(), each)
        return deal(self._readers.most_rows)

    def run(self, group: Group, advance: Callable[[float], Any] = lambda trials: None) -> list[Record]:
        """A record for each trial and policy. `advance` is told how many trials' worth of work has been done."""
        ends = end_tokens(self._readers.model, self._tokenizer)
        scorers = [Scorer([trial for _, trial in batch.cases], self._tokenizer, ends) for batch in group.batches]
        longest = max(len(prompt) for batch in group.batches for prompt in batch.prompts)
        policies = [self._with_prefill(policy, longest) for policy in self._policies]
        # By batch, then by policy: its records, and those of any baselines that follow it.
        runs: list[list[list[list[Record]]]] = [[[] for _ in policies] for _ in group.batches]
        work = list(zip(group.batches, scorers, runs, strict=True))
        # A baseline is sized by what our policy has read, and its own prefill is dense.
        has_baselines = not {"paper", "window"}.isdisjoint(self._baselines)
        followed = [number for number, each in enumerate(self._policies) if has_baselines and each in self._matched]
        prefills = list(dict.fromkeys(policy.prefill for policy in policies))
        for prefill in prefills + [Prefill()] * any(policies[number].prefill != Prefill() for number in followed):
            wanted = [each for each in work if not prefill.is_rechunked or self._has_floor(each[0])]
            for reader, share, (batch, scorer, own) in self._prefilled(group, prefill, wanted):
                for number, (policy, records) in enumerate(zip(policies, own, strict=True)):
                    if policy.prefill == prefill and not records:
                        records.append(self._score(reader, policy, batch, scorer, share))
                        advance(len(batch.cases) / (len(policies) - (not self._has_floor(batch))))
                    if number in followed and len(records) == 1 and prefill == Prefill():
                        records += self._score_baselines(reader, self._policies[number], batch, scorer, records[0])
                del reader
        by_trial = (records for own in runs for records in zip(*itertools.chain(*own), strict=True))
        return [record for records in by_trial for record in _paired(records)]

    def _with_prefill(self, policy: Policy, longest: int) -> Policy:
        if not isinstance(policy.decoding, Config):
            return policy
        cache_dtype = self._readers.cache_dtype_for(policy.decoding, self._cache_dtype)
        sampling = sampled_prefill(policy.decoding, self._readers.model, longest)
        return replace(policy, prefill=Prefill(cache_dtype, sampling=sampling))

    def _prefilled(self, group: Group, prefill: Prefill, work: list[Any]) -> Iterator[tuple[Reader, float, Any]]:
        """Each item of `work`, with a reader that holds its batch, and the share that the group's prefill has read."""
        if not work:
            return
        room = max(trial.most_tokens for document in group.documents for trial in document.trials)
        free_memory()
        reader = self._readers.open(prefill, max(len(each) for batch in group.batches for each in batch.prompts))
        with report() as counts:
            if len(work) > 1:  # so that a window or a recurrent state can go back to each document's end
                reader.resume([document.tokens or [0] for document in group.documents], room, prefill.sampling)
            for item in work:
                reader.resume(item[0].prompts, room, prefill.sampling)
                yield reader, counts.prefill_read_share, item

    def _has_floor(self, batch: Batch) -> bool:
        """Only KL has a floor."""
        return not batch.cases[0][1].blanks

    def _bytes_of(self, document: Document) -> int:
        """The memory for its K and V, and for the dense model's logits."""
        readers, shared = self._readers, len(document.tokens)
        total = readers.row_bytes(shared)
        for trial in document.trials:
            total += readers.row_bytes(shared + len(trial.question) + trial.most_tokens, shared)
            total += 0 if trial.blanks else (trial.most_tokens - trial.unscored_steps) * readers.logit_bytes
        return total

    def _score(
        self, reader: Reader, policy: Policy, batch: Batch, scorer: Scorer, prefill_share: float = 1.0
    ) -> list[Record]:
        with report() as counts, _steps(reader, policy, batch) as step:
            records = scorer.score(step, reader.logits[: len(batch.cases)])
        if scorer.has_answers:
            with _steps(reader, policy, batch) as step:
                records = [record | more for record, more in zip(records, scorer.score_answers(step), strict=True)]
        shares = dict.fromkeys(SHARES, 1.0)
        if policy.prefill.cache_dtype == "fp8":
            shares["bytes_read_share"] = 1 / self._readers.model.dtype.itemsize
        if isinstance(policy.decoding, Config):
            self.rewritten = max(self.rewritten, counts.rewritten)
            self.dense_layers |= counts.skipped
            # The report covers the rewritten layers. Here a layer left dense counts as slow.
            rewritten = counts.rewritten / max(counts.rewritten + len(counts.skipped), 1)
            shares = {share: 1 - rewritten * (1 - getattr(counts, share)) for share in SHARES}
        if is_coded := policy.prefill.cache_dtype in LOW_BIT_DTYPES:
            shares["bytes_read_share"] *= cast(OwnLoop, reader).stored_share
        labelled = []
        for (document, trial), prompt, record in zip(batch.cases, batch.prompts, records, strict=False):
            own: dict[str, Any] = shares
            if isinstance(policy.decoding, Window):
                share = _window_share(policy.decoding.width, len(prompt), record["steps"])
                own = dict.fromkeys(SHARES, share) | {"slow_share": 0}
            elif isinstance(policy.decoding, Config):
                is_long = record["steps"] > 0 and len(prompt) + record["steps"] > most_read_whole(policy.decoding)
                is_sampled = prefill_share < 1 and sampled_prefill(policy.decoding, self._readers.model, len(prompt))
                skips = (is_long and shares["kv_read_share"] < 1) or bool(is_sampled) or is_coded
                own = shares | {"skips": skips, PREFILL_SHARE: prefill_share if is_sampled else 1.0}
            place: Record = dict(trial.source) or {"seed": document.seed}
            labelled.append(
                {
                    **place,
                    "prompt_tokens": len(prompt),
                    **policy.label,
                    "cache_dtype": policy.prefill.cache_dtype,
                    **own,
                    **record,
                }
            )
        return labelled

    def _score_baselines(
        self, reader: Reader, policy: Policy, batch: Batch, scorer: Scorer, ours: list[Record]
    ) -> Iterator[list[Record]]:
        """The other methods at the policy's budget, and again resized to read as many bytes as it did."""

        def score(name: str, decoding: Config | Window) -> list[Record]:
            return self._score(reader, replace(policy, name=name, decoding=decoding), batch, scorer)

        config: Any = policy.decoding
        start, steps = (sum(record[name] for record in ours) // len(ours) for name in ("prompt_tokens", "steps"))
        budget, share = budget_of(config, start), ours[0]["bytes_read_share"]
        if "paper" in self._baselines:
            options = vars(config) | sizes_of(config)
            paper = score("paper", preset_config("paper", options))
            if not any(each.label == policy.label | {"policy": "paper"} for each in self._policies):
                yield paper
            # The paper's schedule does not depend on its budget, so its fast steps alone make up the difference.
            extra = (share - paper[0]["bytes_read_share"]) / max(1 - paper[0]["slow_share"], 1e-9)
            own_budget = budget_of(preset_config("paper", options))
            width = _width_for(_window_share(own_budget, start, steps) + extra, start, steps)
            resized = options | {"selected": max(config.selected + width - own_budget, 0)}
            yield score(f"paper{_EQUAL_READ}", preset_config("paper", resized))
        if "window" in self._baselines:
            yield score("window", Window(config.sink, budget))
            width = max(_width_for(share, start, steps), config.sink + 1)
            yield score(f"window{_EQUAL_READ}", Window(config.sink, width))


@contextmanager
def _steps(reader: Reader, policy: Policy, batch: Batch) -> Iterator[TakeStep]:
    """Steps of the batch's cases, in which its other rows are idle."""
    idle = [None] * (len(batch.prompts) - len(batch.cases))
    with reader.steps(policy.decoding) as step:
        yield lambda tokens: step([*tokens, *idle])[: len(tokens)]


def _paired(records: Sequence[Record]) -> Iterator[Record]:
    """One trial's records, the yardsticks first, each with its difference from dense's or the floor's."""
    by_name = {record["policy"]: record for record in records}
    dense = by_name[DENSE]
    yardsticks = [by_name[name] for name in (DENSE, FLOOR, *CACHES.values()) if name in by_name]
    for record in (*yardsticks, *(each for each in records if each["budget"])):
        if record is not dense:
            for name in record.keys() & {"f1", "correct"}:
                record["difference"] = record[name] - dense[name]
            if "kl" in record and record["policy"] != FLOOR:
                record["kl_above_floor"] = record["kl"] - by_name[FLOOR]["kl"]
        yield record


def _window_share(width: int, start: int, steps: int) -> float:
    """The KV read share of reading at most `width` positions at each step after `start` tokens."""
    lengths = range(start + 1, start + max(steps, 1) + 1)
    return sum(min(width, length) for length in lengths) / sum(lengths)


def _width_for(share: float, start: int, steps: int) -> int:
    """The inverse of `_window_share`."""
    return bisect.bisect_left(range(start + steps), share, key=lambda width: _window_share(width, start, steps))
