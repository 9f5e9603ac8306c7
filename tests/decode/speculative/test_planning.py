"""What is drafted: the choice from acceptance and costs."""

import pytest

from sfi_compile import Config
from sfi_compile.decode.engine.transcript import Taken
from sfi_compile.decode.speculative.costs import DRAFTS, GPU, PLAIN, Costs, Draft, Reads, Verification, draft_configs
from sfi_compile.decode.speculative.gains import Facts
from sfi_compile.decode.speculative.planner import WIDTHS, Planner
from sfi_compile.runtime.state import budget_of

BUDGETS = {draft: budget_of(config, draft.width) for draft, config in draft_configs(Config()).items()}
QWEN3_4B = Reads(8 * 10**9, 0, [4096] * 36, BUDGETS)
CHOICES = [*map(Verification, WIDTHS)]
TIMES = {"plain": 16, "draft": 4, "wide": 99, "verify": 18}


def planner_at(context, tokens=10000, reads=QWEN3_4B, **seconds):
    """On a GPU. `seconds` are what the clock has said of each phase."""
    costs = Costs(reads, GPU)
    costs.set_lengths([context] * 4, 4 * context)
    for _ in range(2 * bool(seconds)):
        costs.note(PLAIN, seconds["plain"])
        for draft in DRAFTS:
            costs.note(draft, seconds["draft" if draft.width == 1 else "wide"])
        for choice in CHOICES:
            costs.note(choice, seconds["verify"] + choice.width / 20)
    planner = Planner(costs)
    planner.begin_call([tokens] * 4, list(DRAFTS) if context > 8000 else [], 63)
    return planner


def plan_of(planner, matched=(0,) * 4, left=(500,) * 4):
    planner.costs.set_lengths(lengths := [max(planner.costs.lengths) * bool(each) for each in left], sum(lengths))
    return planner.plan(list(left), list(matched), CHOICES)


def learn(planner, plan, accepted):
    facts = [Facts(0, plan.width - 1, *[min(quota, plan.draft_steps)] * 2) for quota in plan.quotas or [0] * 4]
    planner.learn(plan, [Taken(each + 1, each, []) for each in accepted], facts, [500] * 4)


def plan_at(acceptance, **seconds):
    planner = planner_at(65536, **TIMES | seconds)
    planner.gains.acceptance.note(10000 * acceptance, 10000 * (1 - acceptance))
    return plan_of(planner)


def steps_at(acceptance, **seconds):
    return plan.draft_steps if (plan := plan_at(acceptance, **seconds)) else 0


def test_drafts_grow_with_acceptance_and_shrink_with_their_cost():
    by_rate = [steps_at(rate) for rate in (0.3, 0.9, 0.97, 0.99, 0.999)]
    by_cost = [steps_at(0.95, draft=cost) for cost in (14, 5, 3, 1)]
    assert all(steps[0] == 0 and steps == sorted(set(steps)) for steps in (by_rate, by_cost)) and by_rate[-1] == 63
    assert plan_at(0.9, verify=100) is None


def test_a_draft_step_guesses_ahead_where_that_costs_less_than_it_gives():
    assert [plan_at(0.97, wide=cost).draft for cost in (5, 7)] == [Draft(4), Draft(1)]


def test_a_short_context_verifies_trees_without_waiting_unless_each_token_reads_other_experts():
    plan = plan_of(planner_at(2048))
    assert plan.width >= 4 and not plan.waits and plan_of(planner_at(65536)).waits
    assert plan_of(planner_at(2048, reads=QWEN3_4B._replace(routed=4 * 10**9, experts=64 * 10**9))) is None


def test_trees_that_fail_stop_and_get_another_try():
    planner = planner_at(2048)
    for rounds in range(99):
        if (plan := plan_of(planner)) is None:
            break
        learn(planner, plan, [0] * 4)
        assert rounds < 20
    assert plan_of(planner, matched=[32] * 4).width >= 32
    planner.gains.fade(1000)
    assert plan_of(planner) is not None


def test_a_short_call_starts_with_short_drafts_and_a_loss_is_repaid_before_the_next_try():
    winner, loser = (planner_at(65536, 200, **TIMES) for _ in range(2))
    first = plan_of(winner)
    learn(winner, first, [first.draft_steps] * 4)
    assert 0 < first.draft_steps < plan_of(winner).draft_steps

    for _ in range(8):
        learn(loser, first, [0] * 4)
    loser.gains.fade(10000)
    tries = [(loser.begin_call([200] * 4, list(DRAFTS), 63), plan_of(loser) is not None)[1] for _ in range(4)]
    assert not tries[0] and tries[-1]


def test_one_slow_timing_rules_nothing_out():
    costs = Costs(QWEN3_4B, GPU)
    costs.set_lengths([1000], 1000)
    for phase, seconds in ((PLAIN, 1), (PLAIN, 1), (Draft(1), 1000), (Draft(1), 0.2)):
        costs.note(phase, seconds)
    assert [each.total for each in costs.of((PLAIN, Draft(1))).values()] == pytest.approx([1, 0.2])


def test_each_row_gets_its_own_length_of_draft():
    planner = planner_at(65536, **TIMES | {"draft": 0.5})
    plan = plan_of(planner, left=[500, 500, 3, 0])
    assert plan.quotas[2:] == (2, 0) and min(plan.quotas[:2]) >= plan.draft_steps > 4
    quotas = plan_of(planner, matched=[0, 0, 0, 32], left=[500, 500, 500, 200]).quotas
    assert min(quotas[:3]) > 0 == quotas[3], "the last row copies"


def test_rows_that_copy_do_not_wait_for_the_draft_steps_of_one_that_strays():
    plan = plan_of(planner_at(65536), [32, 32, 32, 0])
    assert plan.width >= 32 and plan.draft_steps == 0
