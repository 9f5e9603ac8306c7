"""How the decode loop turns a model away, and what it advises instead."""

from collections.abc import Iterator
from contextlib import contextmanager


class Unsupported(ValueError):
    """What the loop cannot do, but transformers' own may."""

    def __init__(self, reason: str, advice: str = "Use") -> None:
        way_out = f"{advice} torch.compile(model, backend='sfi').generate."
        super().__init__(f"sfi_compile.generate cannot run this model: {reason}. {way_out}")
        self.reason, self.advice = reason, advice


class NoRollback(Unsupported):
    """Its state is more than a cache whose last positions can be written again."""


@contextmanager
def refusals_for(exact: bool) -> Iterator[None]:
    """In exact mode the one-liner is no way out, since it is approximate."""
    try:
        yield
    except Unsupported as refusal:
        if not exact:
            raise
        why = ", so its state cannot be rolled back after a rejected draft" if isinstance(refusal, NoRollback) else ""
        way_out = f"{refusal.advice} the uncompiled model.generate."
        raise ValueError(f"Exact mode cannot run this model: {refusal.reason}{why}. {way_out}") from refusal.__cause__
