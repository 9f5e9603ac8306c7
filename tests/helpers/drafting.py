"""Makes exact mode draft on tiny models, where by the clock it would never pay."""

import math

from sfi_compile.decode.engine import forward, loop
from sfi_compile.decode.speculative import costs, drafter, planner, rates

TINY = {"sink": 1, "recent": 1, "selected": 1, "max_interval": 16}  # most drafts fail
ROOMY = {**TINY, "sink": 2, "recent": 12, "selected": 30}  # most drafts stand


def set_costs(monkeypatch, draft=0.01, verification=1.0, lean_draft=99, sampled=0.5):
    """In plain steps."""
    prices = {costs.DRAFT: draft, costs.LEAN_DRAFT: lean_draft}
    for is_sampled, price in ((False, verification), (True, sampled)):
        prices |= {costs.Verification(width, is_sampled): price + width / 100 for width in planner.WIDTHS}
    monkeypatch.setattr(costs.Costs, "of", lambda self, phases: prices)
    monkeypatch.setattr(costs.Costs, "of_starting", lambda self, phase: 0)
    monkeypatch.setattr(costs.Costs, "row_shares", lambda self, draft: [0] * len(self._lengths))


def record_rounds(monkeypatch):
    """Each verified round's plan and results. Drafts are cheap, and the planner never learns that they fail."""
    set_costs(monkeypatch)
    monkeypatch.setattr(rates, "_PRIOR_WEIGHT", 1e6)
    monkeypatch.setattr(planner, "_OWN_WEIGHT", 1e6)
    monkeypatch.setattr(planner, "_BUDGET_SHARE", 1e6)
    seen, count = [], drafter.Drafter.count

    def note(self, plan, results, *others):
        seen.extend([(plan, results)] * bool(plan))
        count(self, plan, results, *others)

    monkeypatch.setattr(drafter.Drafter, "count", note)
    _draft_in_short_rows(monkeypatch)
    return seen


def _draft_in_short_rows(monkeypatch):
    """A draft step reads those whole, and could not fail. So its logits are spoilt there, more so on a small budget."""
    config_for, step = drafter.drafting_config, forward.Forward.__call__

    def spoilt(self, tokens, batch, depths=None):
        logits, layers = step(self, tokens, batch, depths), self._layers
        if not layers.selecting or all(layers.states is not layers._by_phase.get(each) for each in costs.DRAFTS):
            return logits
        budget = layers.selecting[0].budget
        is_short = (batch.lengths <= budget.most_read_whole)[:, None, None]
        return logits + (997 * logits).sin() * is_short * (10 / max(budget.selected, 0.5))

    def config(asked, decoder, longest):
        has_full = any(store.window is None for store in decoder.spec.stores)
        return config_for(asked, decoder, math.inf if has_full and asked.selected < 100 else longest)

    monkeypatch.setattr(loop, "drafting_config", config)
    monkeypatch.setattr(forward.Forward, "__call__", spoilt)


def drafts_of(rounds, by_model=True):
    """(drafted, accepted, taken) of the drafts that had draft steps, or of those that had none."""
    return [
        (count, accepted, taken)
        for plan, results in rounds
        for count, steps, (taken, accepted, *_) in zip(plan.counts, plan.steps, results, strict=True)
        if count and bool(steps) == by_model
    ]
