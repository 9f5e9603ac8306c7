"""Makes exact mode draft on tiny models, where by the clock it would never pay."""

import math
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

from sfi_compile.decode.engine import forward, loop, replays
from sfi_compile.decode.speculative import costs, drafter, gains, phases, planner, rates

TINY = {"sink": 1, "recent": 1, "selected": 1, "max_interval": 16}  # most drafts fail
ROOMY = {**TINY, "sink": 2, "recent": 12, "selected": 30}  # most drafts stand


class Result(NamedTuple):
    """A row's, of one round."""

    number: int
    accepted: int
    drafted: int
    by_model: int
    steps: int


def set_costs(monkeypatch, draft=0.01, verification=1.0, wide_draft=99, sampled=0.5):
    """In plain steps."""
    prices = {each: draft if each.width == 1 else wide_draft for each in costs.DRAFTS}
    for is_sampled, price in ((False, verification), (True, sampled)):
        prices |= {costs.Verification(width, is_sampled): price + width / 100 for width in planner.WIDTHS}
    prices = {phase: costs.Cost(price / 4, price * 3 / 4) for phase, price in (prices | {costs.PLAIN: 1}).items()}
    monkeypatch.setattr(costs.Costs, "of", lambda self, phases: prices)
    monkeypatch.setattr(costs.Costs, "of_starting", lambda self, phase: 0)


def record_rounds(monkeypatch):
    """Each verified round's plan and results. Drafts are cheap, and the planner never learns that they fail."""
    set_costs(monkeypatch)
    monkeypatch.setattr(rates, "_PRIOR_WEIGHT", 1e6)
    monkeypatch.setattr(planner, "_BUDGET_SHARE", 1e6)
    seen, count = [], drafter.Drafter.count

    def note(self, plan, taken, facts, *others):
        results = [Result(each.number, each.accepted, *own) for each, _, *own in zip(taken, *facts, strict=True)]
        seen.extend([(plan, results)] * bool(plan and any(each.number for each in taken)))
        count(self, plan, taken, facts, *others)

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
    rows = (each for _, results in rounds for each in results if each.number and each.drafted)
    return [(each.drafted, each.accepted, each.number) for each in rows if bool(each.steps) == by_model]


def without_trees(monkeypatch):
    """Only draft steps draft."""
    score = phases.Phases._score

    def chain_only(self, forward, phase, roots, chains, rooms):
        return score(self, forward, phase, roots, chains, rooms.minimum(chains + 1))

    monkeypatch.setattr(phases.Phases, "_score", chain_only)
    monkeypatch.setattr(gains, "_prior", lambda *_: 0)


@contextmanager
def with_foresight(new_tokens):
    """Every round verifies. Its tree holds the next two of `new_tokens` [B, N], each behind a wrong sibling."""
    score = phases.Phases._score

    def plan(self, left, matched, choices):
        return planner.RoundPlan([each for each in choices if each.width <= 8][-1], matched)

    def foreseeing(self, *given):
        kernels = self._kernels

        def grow(memory, matches, roots, chains, rooms, width, branches):
            trees = kernels.grow(memory, matches, roots, chains, rooms, width, branches)
            for row, made in enumerate(self._rounds.made[:, 0].tolist()):
                if branches and width >= 5 and roots[row] and rooms[row] >= 5:
                    first, second = new_tokens[row, made : made + 2].tolist()
                    nodes = [[first ^ 1, first, second ^ 1, second], [0, 0, 2, 2], [1, 1, 2, 2], [3, 5, 13, 21]]
                    for by_node, own in zip((trees.tokens, *trees[2:5]), nodes, strict=True):
                        by_node[row, 1:5], by_node[row, 5:] = by_node.new_tensor(own), by_node[row, 0]
                    trees.sizes[row], trees.lengths[row] = 5, roots[row] + 4
            return trees

        with patch.object(self, "_kernels", kernels.replacing(grow=grow)):
            return score(self, *given)

    with (
        patch.object(planner.Planner, "plan", plan),
        patch.object(phases.Phases, "_score", foreseeing),
        patch.object(replays.Replays, "run", lambda self, phase, work: work()),
    ):
        yield
