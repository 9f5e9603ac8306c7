"""Every type of model either gives transformers' logits in `sfi_compile.generate`, or is refused."""

import json

import pytest
import screen
import transformers

RECORDED = json.loads(screen.RESULTS.read_text())
_SAMPLED = 24  # for time, .ci/run takes one type in so many


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.by_hand] * (i % _SAMPLED > 0)) for i, name in enumerate(screen.NAMES)],
)
def test_a_type_runs_or_is_refused(name):
    outcome, note = screen.screen(name)
    assert outcome not in (screen.DIFFERS, screen.FAILS), note
    if RECORDED["transformers"] == transformers.__version__:
        assert [outcome, note] == RECORDED["types"][name]


def test_the_docs_show_the_screen_in_which_most_run():
    outcomes = [outcome for outcome, _ in RECORDED["types"].values()]
    assert outcomes.count(screen.RUNS) >= 0.85 * (outcomes.count(screen.RUNS) + outcomes.count(screen.REFUSED))
    assert not {screen.DIFFERS, screen.FAILS} & set(outcomes)
    page = " ".join((screen.DOCS / "support.md").read_text().split())
    assert f"**{outcomes.count(screen.RUNS)} run" in page and f"{outcomes.count(screen.REFUSED)} are refused" in page
