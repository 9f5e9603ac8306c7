"""What exact mode drafts: the look-up, and the choice from acceptance and costs."""

import pytest

from sfi_compile.decode.exact.costs import DENSE, DRAFT, SELECT, Costs
from sfi_compile.decode.exact.lookup import LookUp, Proposal
from sfi_compile.decode.exact.planner import WIDTHS, Planner

NOTHING, SURE = Proposal([], []), Proposal(list(range(15)), [0.99] * 15)


def planner_at(context, rows=4, **seconds):
    """Qwen3-4B on a GPU. `seconds` are what the clock has said of each part."""
    costs = Costs(8 * 10**9, 147456, 2308, on_gpu=True, trusts_clock=True)
    costs.set_lengths([context] * rows)
    for part in (DENSE, DRAFT, SELECT, *WIDTHS) * 2 if seconds else ():
        costs.note(
            part, seconds.get(part, seconds["verify"]) if isinstance(part, str) else seconds["verify"] + part / 99
        )
    return Planner(costs, 15)


def plan_of(planner, proposals=(NOTHING,) * 4, left=(500,) * 4, has_evidence=True):
    return planner.plan(list(left), list(proposals), has_evidence)


def steps_at(acceptance, **seconds):
    planner = planner_at(65536, **{"dense": 16, "draft": 4, "select": 1, "verify": 18, **seconds})
    planner.acceptance.note(round(1000 * acceptance), round(1000 * (1 - acceptance)))
    plan = plan_of(planner)
    return plan.draft_steps if plan else 0


def test_drafts_grow_with_acceptance_and_shrink_with_their_cost():
    assert [steps_at(rate) for rate in (0.3, 0.6, 0.8, 0.9, 0.99)] == [0, 2, 4, 6, 15]
    assert [steps_at(0.9, draft=cost) for cost in (1, 4, 8, 14)] == [13, 6, 4, 0]
    assert steps_at(0.9, verify=100) == 0


@pytest.mark.parametrize(("context", "drafts"), [(256, False), (2048, False), (4096, False), (65536, True)])
def test_before_any_timing_only_a_long_context_drafts(context, drafts):
    assert (plan_of(planner_at(context)) is not None) == drafts


def test_drafting_that_stopped_gets_another_try():
    planner = planner_at(65536)
    planner.acceptance.note(0, 20)
    assert plan_of(planner) is None
    planner.acceptance.fade(1000)
    assert plan_of(planner).draft_steps > 0


def test_one_slow_timing_rules_nothing_out():
    costs = Costs(100, 1, 10, on_gpu=True, trusts_clock=True)
    costs.set_lengths([1000])
    for part, seconds in ((DENSE, 1), (DENSE, 1), (DRAFT, 1000), (DRAFT, 0.2)):
        costs.note(part, seconds)
    assert costs.of((DENSE, DRAFT), 1) == pytest.approx({DENSE: 1, DRAFT: 0.2})


def test_each_row_gets_its_better_draft_within_its_limit():
    plan = plan_of(planner_at(65536), [SURE, NOTHING, NOTHING, NOTHING], [500, 500, 3, 0])
    assert plan.by_model == [False, True, True, False] and plan.looked_up[0] == SURE.tokens[: plan.width - 1]
    assert plan.counts == [plan.width - 1, plan.draft_steps, 2, 0]
    assert plan_of(planner_at(65536), [SURE] * 4).draft_steps == 0
    assert plan_of(planner_at(65536), has_evidence=False).counts == [0] * 4
    assert plan_of(planner_at(2048), [SURE] * 4).counts == [15] * 4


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
    assert LookUp([[9], tokens]).propose(1, 3).tokens == proposed


def test_look_up_learns_from_proposals_that_were_never_verified():
    def chance_after(written):
        lookup = LookUp([[1, 2, 3, 0, 1, 2]])
        for step in range(20):
            lookup.propose(0, 1)
            lookup.extend(0, [written(step), 100 + step, 300 + step, 1, 2])
        return lookup.propose(0, 1).chances[0]

    assert chance_after(lambda step: 3) > 0.45 and chance_after(lambda step: 200 + step) < 0.1
