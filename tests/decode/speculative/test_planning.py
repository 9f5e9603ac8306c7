"""What is drafted: the look-up, the tree, and the choice from acceptance and costs."""

import pytest
import torch

from sfi_compile import Config
from sfi_compile.decode.speculative.costs import (
    DRAFT,
    GPU,
    LEAN_DRAFT,
    PLAIN,
    Costs,
    Reads,
    Verification,
    draft_configs,
)
from sfi_compile.decode.speculative.lookup import NOTHING, LookUp, Proposal
from sfi_compile.decode.speculative.planner import WIDTHS, Planner
from sfi_compile.decode.speculative.recycled import Recycled, likely_tokens
from sfi_compile.decode.speculative.tree import Tree
from sfi_compile.runtime.state import budget_of

SURE = Proposal(list(range(63)), [0.99] * 63)
QWEN3_4B = Reads(8 * 10**9, 0, 147456, {name: budget_of(each) for name, each in draft_configs(Config()).items()})
CHOICES = [*map(Verification, WIDTHS)]


def planner_at(context, tokens=10000, reads=QWEN3_4B, **seconds):
    """On a GPU. `seconds` are what the clock has said of each phase."""
    costs = Costs(reads, GPU)
    costs.set_lengths([context] * 4, 4 * context)
    for phase in (PLAIN, DRAFT, LEAN_DRAFT, *CHOICES) * 2 if seconds else ():
        costs.note(phase, seconds["verify"] + phase.width / 99 if phase in CHOICES else seconds[phase.split()[0]])
    planner = Planner(costs)
    planner.begin_call([tokens] * 4, 63)
    return planner


def tree_of(proposal=NOTHING, recycled=None, room=500, branches=True, chain=()):
    return Tree((7,), chain, room, branches).sprout(proposal, recycled or Recycled())


def plan_of(planner, proposals=(NOTHING,) * 4, left=(500,) * 4, coldness=0):
    trees = [tree_of(each, room=room) for each, room in zip(proposals, left, strict=True)]
    return planner.plan(list(left), trees, CHOICES, coldness)


def plan_at(acceptance, **seconds):
    planner = planner_at(65536, **{"plain": 16, "draft": 4, "lean": 4, "verify": 18, **seconds})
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
    winner, loser = (planner_at(65536, 100, plain=16, draft=4, lean=4, verify=18) for _ in range(2))
    first = plan_of(winner)
    winner.learn(first, first.steps, [first.draft_steps + 1] * 4, [500] * 4)
    assert 0 < first.draft_steps < plan_of(winner).draft_steps

    for _ in range(8):
        loser.learn(first, [0] * 4, [1] * 4, [500] * 4)
    loser.acceptance.fade(10000)
    tries = [(loser.begin_call([100] * 4, 63), plan_of(loser) is not None)[1] for _ in range(4)]
    assert not tries[0] and tries[-1]


def test_one_slow_timing_rules_nothing_out():
    costs = Costs(QWEN3_4B, GPU)
    costs.set_lengths([1000], 1000)
    for phase, seconds in ((PLAIN, 1), (PLAIN, 1), (DRAFT, 1000), (DRAFT, 0.2)):
        costs.note(phase, seconds)
    assert costs.of((PLAIN, DRAFT)) == pytest.approx({PLAIN: 1, DRAFT: 0.2})


def test_each_row_gets_its_own_draft_within_its_limit():
    planner = planner_at(65536, plain=16, draft=2, lean=2, verify=18)
    planner.acceptance.note(900, 100)
    plan = plan_of(planner, [Proposal(SURE.tokens[:7], SURE.chances), NOTHING, NOTHING, NOTHING], [500, 500, 500, 3])
    assert plan.steps == [0, plan.draft_steps, plan.draft_steps, 2] and plan.draft_steps > 2
    # A row whose drafts fail more often gets shorter ones.
    for _ in range(30):
        planner.learn(plan, [0, plan.draft_steps, 0, 2], [1] * 4, [500] * 4)
        planner._budget = 100
    steps = plan_of(planner).steps
    assert steps[1] > steps[2]
    assert plan_of(planner_at(65536), [SURE] * 4).draft_steps == 0
    assert plan_of(planner_at(2048), [SURE] * 4).counts == [63] * 4


def test_rows_that_copy_do_not_wait_for_the_draft_steps_of_one_that_strays():
    plan = plan_of(planner_at(65536), [SURE, SURE, SURE, NOTHING])
    assert min(plan.counts[:3]) >= 31 and plan.draft_steps == 0


def test_a_short_context_verifies_to_learn_unless_each_token_reads_other_experts():
    assert plan_of(planner_at(2048), coldness=1) is not None
    with_experts = QWEN3_4B._replace(routed=4 * 10**9, experts=64 * 10**9)
    assert plan_of(planner_at(2048, reads=with_experts), coldness=1) is None


def test_a_tree_grows_by_its_likeliest_node_and_joins_both_kinds_of_draft():
    recycled = Recycled()
    recycled.learn([((7,), [1, 2], [0.6, 0.4]), ((2,), [3], [1.0]), ((5,), [6], [1.0])])
    tree = tree_of(Proposal([5, 9], [0.3, 0.9]), recycled)
    tree.grow(64)
    paths = [tuple(token for node, token in enumerate(tree.tokens) if bits >> node & 1) for bits in tree.ancestors]
    assert paths[:5] == [(7,), (7, 1), (7, 5), (7, 5, 9), (7, 2)] and {(7, 2, 3), (7, 5, 6)} < set(paths)
    assert len(set(paths)) == 64 and tree.depths == [len(each) - 1 for each in paths]
    assert tree.child_of(2, 9, 64) == 3 and tree.child_of(2, 9, 3) is None
    assert tree.gain(4) - tree.gain(3) == pytest.approx(0.9 * (tree.gain(3) - tree.gain(2)))

    chain = tree_of(Proposal([5, 9], [0.9, 0.9]), recycled, room=7, branches=False, chain=[4, 4])
    chain.grow(64)
    assert chain.tokens[:5] == [7, 4, 4, 5, 9] and chain.parents == [0, *range(6)]


def test_likely_tokens_are_the_best_but_for_a_rare_pair_in_one_group():
    logits = 3 * torch.randn(4, 16, 51200)
    logits[0, 0] = torch.nan
    (tokens, chances), best = likely_tokens(logits), logits.topk(8).indices
    assert (tokens[1:] == best[1:, :, :1]).any(2).all() and (tokens[..., None] == best[:, :, None]).any(
        3
    ).float().mean() > 0.95
    assert torch.equal(chances[1:].argsort(), logits.gather(2, tokens)[1:].argsort()) and not chances[0, 0].any()


def test_recycled_chances_follow_the_newest_logits_and_stay_bounded(monkeypatch):
    monkeypatch.setattr("sfi_compile.decode.speculative.recycled._MOST_CONTEXTS", 50)
    recycled, chances = Recycled(), {}
    for step in range(2000):
        recycled.learn([((step, 0, 1), [step], [1.0])])
    recycled.add_chances((1999, 0, 1), chances, 1.0)
    assert max(chances, key=chances.get) == 1999 and sum(chances.values()) < 1
    assert len(chances) < 50 and len(recycled._means) < 60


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
        return lookup.propose(0).chances[0]

    assert chance_after(lambda step: 3) > 0.45 and chance_after(lambda step: 200 + step) < 0.1
