"""What SFI did during a `with` block."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sfi_compile.runtime import counters
from sfi_compile.runtime.prefill import tally


class Report:
    """Counts for the whole process. Reading one inside its block waits for the GPU; the steps themselves never do."""

    def __init__(self) -> None:
        self._start = counters.snapshot()
        self._end: counters.Snapshot | None = None
        self._prefill_start = tally.snapshot()
        self._prefill_end: tally.Tally | None = None

    def _activity(self) -> list[tuple[counters.Coverage, counters.Counts]]:
        return counters.between(self._start, counters.snapshot() if self._end is None else self._end)

    def _prefill(self) -> tally.Tally:
        return (self._prefill_end or tally.snapshot()).since(self._prefill_start)

    @property
    def method(self) -> str | None:
        """The method that ran: "sampled", "slow-fast", "dense", "shared-prefix" or "exact", or several with commas."""
        return ", ".join(sorted({coverage.method for coverage, _ in self._activity() if coverage.layers})) or None

    @property
    def rewritten(self) -> int:
        """The number of attention layers that ran SFI."""
        return len({layer for coverage, _ in self._activity() for layer in coverage.layers})

    @property
    def skipped(self) -> dict[str, str]:
        """Each dense layer's reason, by its name."""
        return {layer: reason for coverage, _ in self._activity() for layer, reason in coverage.skipped}

    @property
    def steps(self) -> int:
        """Decode steps that ran SFI. A batch's step counts once."""
        by_layer: Counter[str] = Counter()
        for coverage, counts in self._activity():
            by_layer.update(dict.fromkeys(coverage.layers, counts.steps))
        return max(by_layer.values(), default=0)

    @property
    def slow_share(self) -> float:
        """The share of head-steps that read everything, in the rewritten layers; 1 if there were none."""
        return self._share("slow_head_steps", "head_steps")

    @property
    def kv_read_share(self) -> float:
        """KV positions read ÷ what dense attention would read, in the rewritten layers; 1 if there were none."""
        return self._share("positions_read", "dense_positions")

    @property
    def bytes_read_share(self) -> float:
        """Bytes of K, V and the sketch read ÷ what dense attention would read, in the same layers."""
        return self.kv_read_share + (self._ratio("sketch_read", "dense_positions") or 0)

    @property
    def prefill_read_share(self) -> float:
        """Prefill's products of a query and a key ÷ dense attention's, without the probes; 1 if none were spared."""
        counts = self._prefill()
        return 1 - counts.spared / max(counts.products, counts.spared, 1)

    @property
    def dense_prefill(self) -> dict[str, str]:
        """Why any prompt was prefilled densely, by the layer's name, or under "model" for all of them."""
        return {layer: reason for layer, reason in self._prefill().passes if reason}

    @property
    def acceptance_rate(self) -> float | None:
        """Accepted ÷ drafted tokens, of which a tree has many that cannot all stand; None if there were no drafts."""
        return self._ratio("accepted", "drafted")

    @property
    def tokens_per_round(self) -> float | None:
        """With `exact` or `drafts`, the new tokens that a row got from one pass that is no draft step; else None."""
        return self._ratio("round_tokens", "rounds")

    def _share(self, part: str, whole: str) -> float:
        return 1.0 if (ratio := self._ratio(part, whole)) is None else ratio

    def _ratio(self, part: str, whole: str) -> float | None:
        counts = [counts for coverage, counts in self._activity() if coverage.layers]
        total = sum(getattr(count, whole) for count in counts)
        return sum(getattr(count, part) for count in counts) / total if total else None

    def __repr__(self) -> str:
        skipped = self.skipped
        table = {
            "method": self.method or "none",
            "layers rewritten": self.rewritten,
            "layers skipped": len(skipped),
            "decode steps": self.steps,
            "slow share": f"{self.slow_share:.1%}",
            "KV read share": f"{self.kv_read_share:.1%}",
            "bytes read share": f"{self.bytes_read_share:.1%}",
        }
        if self._prefill().passes:
            table["prefill read share"] = f"{self.prefill_read_share:.1%}"
        if self.tokens_per_round is not None:
            rate = self.acceptance_rate
            table["acceptance rate"] = "none" if rate is None else f"{rate:.1%}"
            table["tokens a round"] = f"{self.tokens_per_round:.2f}"
        lines = ["SFI report", *(f"  {name:<18}{value:>8}" for name, value in table.items())]
        lines += [f"  dense: {layers}: {reason}" for layers, reason in counters.by_reason(skipped.items())]
        reasons = counters.by_reason(self.dense_prefill.items())
        lines += [f"  dense prefill: {layers}: {reason}" for layers, reason in reasons]
        if not self.steps and not skipped:
            lines.append("  No decode step reached the sfi backend.")
        return "\n".join(lines)


@contextmanager
def report() -> Iterator[Report]:
    result = Report()
    try:
        yield result
    finally:
        result._end, result._prefill_end = counters.snapshot(), tally.snapshot()
