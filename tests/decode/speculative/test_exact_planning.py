"""What exact mode drafts: the look-up, and the choice from acceptance and costs."""

import numpy as np
import pytest

from sfi_compile.decode.speculative.costs import DENSE, DRAFT, LEAN_DRAFT, Costs, Reads
from sfi_compile.decode.speculative.lookup import NOTHING, LookUp, Proposal
from sfi_compile.decode.speculative.planner import WIDTHS, Planner

SURE = Proposal(list(range(63)), 0.99 ** np.arange(1, 64))
QWEN3_4B = Reads(8 * 10**9, 0, 147456, {DRAFT: 3332, LEAN_DRAFT: 1796})


def planner_at(context, tokens=10000, **seconds):
    """On a GPU. `seconds` are what the clock has said of each phase."""
    costs = Costs(QWEN3_4B, on_gpu=True)
    costs.set_lengths([context] * 4)
    for phase in (DENSE, DRAFT, LEAN_DRAFT, *WIDTHS) * 2 if seconds else ():
        costs.note(phase, seconds["verify"] + phase / 99 if phase in WIDTHS else seconds[phase.split()[0]])
    planner = Planner(costs)
    planner.begin_call(tokens, 63)
    return planner


def plan_of(planner, proposals=(NOTHING,) * 4, left=(500,) * 4):
    return planner.plan(list(left), list(proposals))


def plan_at(acceptance, **seconds):
    planner = planner_at(65536, **{"dense": 16, "draft": 4, "lean": 4, "verify": 18, **seconds})
    planner.acceptance.note(10000 * acceptance, 10000 * (1 - acceptance))
    return plan_of(planner)


def steps_at(acceptance, **seconds):
    return plan.draft_steps if (plan := plan_at(acceptance, **seconds)) else 0


def test_drafts_grow_with_acceptance_and_shrink_with_their_cost():
    assert [steps_at(rate) for rate in (0.3, 0.6, 0.8, 0.9, 0.99, 0.999)] == [0, 2, 4, 6, 25, 63]
    assert [steps_at(0.9, draft=cost, lean=cost) for cost in (1, 4, 8, 14)] == [13, 6, 3, 0]
    assert steps_at(0.9, verify=100) == 0


def test_the_smaller_budget_is_taken_where_it_saves_more_than_it_fails():
    assert [plan_at(rate, lean=3.6).draft for rate in (0.8, 0.995)] == [DRAFT, LEAN_DRAFT]


@pytest.mark.parametrize(("context", "drafts"), [(256, False), (2048, False), (4096, False), (65536, True)])
def test_before_any_timing_only_a_long_context_drafts(context, drafts):
    assert (plan_of(planner_at(context)) is not None) == drafts


def test_drafting_that_stopped_gets_another_try():
    planner = planner_at(65536)
    planner.acceptance.note(0, 50)
    assert plan_of(planner) is None
    planner.acceptance.fade(1000)
    assert plan_of(planner).draft_steps > 0


def test_a_short_call_starts_with_short_drafts_and_a_loss_is_repaid_before_the_next_try():
    winner, loser = (planner_at(65536, 100, dense=16, draft=4, lean=4, verify=18) for _ in range(2))
    first = plan_of(winner)
    winner.learn(first, first.counts, first.draft_steps + 1)
    assert 0 < first.draft_steps < plan_of(winner).draft_steps

    for _ in range(8):
        loser.learn(first, [0, *first.counts[1:]], 1)
    tries = [(loser.begin_call(100, 63), plan_of(loser) is not None)[1] for _ in range(4)]
    assert not tries[0] and tries[-1]


def test_one_slow_timing_rules_nothing_out():
    costs = Costs(QWEN3_4B, on_gpu=True)
    costs.set_lengths([1000])
    for phase, seconds in ((DENSE, 1), (DENSE, 1), (DRAFT, 1000), (DRAFT, 0.2)):
        costs.note(phase, seconds)
    assert costs.of((DENSE, DRAFT)) == pytest.approx({DENSE: 1, DRAFT: 0.2})


def test_each_row_gets_its_better_draft_within_its_limit():
    plan = plan_of(planner_at(65536), [SURE, NOTHING, NOTHING, NOTHING], [400, 500, 3, 0])
    assert plan.by_model == [0, plan.draft_steps, 2, 0] and plan.looked_up[0] == SURE.tokens[: plan.width - 1]
    assert plan.counts == [plan.width - 1, plan.draft_steps, 2, 0]
    assert plan_of(planner_at(65536), [SURE] * 4).draft_steps == 0
    assert plan_of(planner_at(2048), [SURE] * 4).counts == [63] * 4


def test_a_doubtful_look_up_goes_on_where_the_draft_steps_end():
    plan = plan_of(planner_at(65536), [Proposal(SURE.tokens, 0.06 * (np.arange(63) < 15))] * 4)
    assert 0 < plan.draft_steps < plan.counts[0] == len(plan.looked_up[0])


@pytest.mark.parametrize(
    ("tokens", "proposed"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 0, 0, 1, 2, 4, 0, 0, 9, 1, 2], [4, 0, 0]),  # the most recent
        ([7, 8, 1, 2, 3, 0, 0, 1, 2, 4, 7, 8, 1, 2], [3, 0, 0]),  # unless another is longer
        ([5, 6, 5, 6], [5, 6, 5]),
        ([0xD800, 2**21, 3, 4, 5, 0xD800, 2**21], [3, 4, 5]),
    ],
)
def test_look_up_continues_the_best_earlier_occurrence(tokens, proposed):
    assert LookUp([[9], tokens]).propose(1).tokens[:3] == proposed


def test_look_up_learns_from_proposals_that_were_never_verified():
    def chance_after(written):
        lookup = LookUp([[1, 2, 3, 0, 1, 2]])
        for step in range(20):
            lookup.propose(0)
            lookup.extend(0, [written(step), 100 + step, 300 + step, 1, 2])
        return lookup.propose(0).reach[0]

    assert chance_after(lambda step: 3) > 0.45 and chance_after(lambda step: 200 + step) < 0.1
