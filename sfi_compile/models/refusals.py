"""How the decode loop turns a model away, and what it advises instead."""

from collections.abc import Iterator
from contextlib import contextmanager

from sfi_compile.checks import first_line


class Unsupported(ValueError):
    """What the loop cannot do, but transformers' own may."""

    def __init__(self, reason: str, advice: str = "Use") -> None:
        way_out = f"{advice} torch.compile(model, backend='sfi').generate."
        super().__init__(f"sfi_compile.generate cannot run this model: {reason}. {way_out}")
        self.reason, self.advice = reason, advice


class NeedsLength(Unsupported):
    def __init__(self) -> None:
        super().__init__("it asks the cache for its length only in some passes")


def misfit(error: Exception) -> Unsupported:
    return Unsupported(f"its forward fails on the cache and inputs of the loop ({first_line(error)})")


@contextmanager
def refusals_for(exact: bool) -> Iterator[None]:
    """Rewords refusals for exact mode, where the one-liner is no way out, since it is approximate."""
    try:
        yield
    except Unsupported as refusal:
        if not exact:
            raise
        way_out = f"{refusal.advice} the uncompiled model.generate."
        raise ValueError(f"Exact mode cannot run this model: {refusal.reason}. {way_out}") from refusal.__cause__
