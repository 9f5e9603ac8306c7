"""Makes exact mode draft on tiny models, where by the clock it would never pay."""

from decoding import SMALL

from sfi_compile.decode.exact import costs, drafter, planner, rates

TINY = {**SMALL, "sink": 1, "recent": 1, "selected": 1, "max_interval": 64}  # most drafts fail


def set_costs(monkeypatch, draft=0.01, verification=1.0):
    """In dense steps."""
    prices = {costs.DENSE: 1.0, costs.DRAFT: draft, costs.SELECT: 0.0}
    prices |= {width: verification + width / 100 for width in planner.WIDTHS}
    monkeypatch.setattr(costs.Costs, "of", lambda self, parts, uses: prices)


def record_rounds(monkeypatch):
    """Each verified round's plan and results. Drafts are cheap, and the planner never learns that they fail."""
    set_costs(monkeypatch)
    monkeypatch.setattr(rates, "_PRIOR_WEIGHT", 1e6)
    seen, count = [], drafter.Drafter.count

    def note(self, plan, results, *others):
        seen.extend([(plan, results)] * bool(plan))
        count(self, plan, results, *others)

    monkeypatch.setattr(drafter.Drafter, "count", note)
    return seen


def drafts_of(rounds, by_model=True):
    """(drafted, accepted, taken) of each row's drafts from one source."""
    return [
        (count, accepted, taken)
        for plan, results in rounds
        for count, flag, (taken, accepted, *_) in zip(plan.counts, plan.by_model, results, strict=True)
        if count and flag == by_model
    ]


ROOMY = {**TINY, "sink": 2, "recent": 12, "selected": 30}  # most drafts stand
