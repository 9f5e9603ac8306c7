"""Rows that share a prefix read it together, wherever that is cheaper."""

import itertools
import random

import pytest
import torch
from decoding import PAPER, SMALL, assert_close, random_tokens, tiny_model
from generating import assert_as_transformers, forced_logits, generate
from shrinking import tiny

import sfi_compile
from sfi_compile.decode.engine import prefixes
from sfi_compile.decode.kv_cache.page_table import PAGE, PageTable
from sfi_compile.instruments import OwnLoop

pytestmark = pytest.mark.usefixtures("costs_of_a_gpu")


def questions(*counts, length=520):
    """So many questions on each of some documents."""
    documents = torch.cat([random_tokens(1, length).expand(count, -1) for count in counts])
    return torch.cat([documents, random_tokens(len(documents), 9)], 1).clamp(min=3)


@pytest.mark.parametrize("options", [SMALL, {"preset": "dense"}, SMALL | {"dense_layers": [0]}], ids=str)
def test_many_questions_get_the_dense_logits_from_one_reading_of_their_document(options):
    model = tiny_model()
    for counts in ((7, 1, 4), (4, 7, 1)):  # the second on the first one's graphs
        with sfi_compile.report() as report:
            assert_as_transformers(model, questions(*counts), None, 12, options)
        assert (report.method, report.steps, report.slow_share) == (options.get("preset", "shared-prefix"), 11, 1)
        assert report.bytes_read_share == pytest.approx(1 - 9 * 512 / (12 * 535))


def test_windows_are_read_row_by_row_beside_the_shared_layers():
    with sfi_compile.report() as report:
        assert_as_transformers(tiny("gpt_oss", attention="eager", sliding_window=40), questions(6), None, 8, SMALL)
    assert report.method == "shared-prefix" and report.skipped


def test_rows_go_back_to_sampling_once_few_are_left():
    model, prompt = tiny_model(initializer_range=0.1), questions(1, length=1500)
    settings = {"do_sample": True, "seed": 0, "num_return_sequences": 8, "pad_token_id": 0}
    with sfi_compile.report() as report:
        output = generate(model, prompt, None, [5] * 7 + [40], SMALL | {"selected": 400}, **settings)
    assert report.method == "sampled, shared-prefix" and report.steps == 39
    ours, dense = (
        torch.stack(output.logits, 1)[7],
        forced_logits(model, output.sequences[7:], torch.ones_like(prompt))[0],
    )
    assert_close(ours[:5], dense[:5])
    assert 1e-3 < (ours[-9:] - dense[-9:]).norm() / dense[-9:].norm() < 0.35


@pytest.mark.parametrize(
    ("count", "options", "settings", "method"),
    [(2, SMALL, {}, "sampled"), (8, PAPER, {}, "slow-fast"), (8, SMALL, {"cache_dtype": "k8v6"}, "sampled")],
)
def test_few_rows_the_papers_method_and_codes_read_row_by_row(count, options, settings, method):
    with sfi_compile.report() as report:
        generate(tiny_model(), questions(count, length=900), None, 4, options, **settings)
    assert report.method == method


def test_exact_mode_shares_in_its_plain_steps(monkeypatch):
    steps, share = [], prefixes.Prefixes.pay
    monkeypatch.setattr(prefixes.Prefixes, "pay", lambda *given: (steps.append(share(*given)), steps[-1])[1])
    assert_as_transformers(tiny_model(), questions(8), None, 12, exact=True)
    assert steps and all(steps)


def test_an_evaluation_scores_the_sample_however_many_rows_share():
    loop = OwnLoop(tiny_model(), "eager")
    loop.resume(questions(8).tolist(), 4)
    with sfi_compile.report() as report, loop.steps(sfi_compile.Config(compiler="eager", **SMALL)) as step:
        step([5] * 8)
    assert report.method == "sampled" and report.slow_share == 0


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_only_what_their_rows_share(seed):
    rng, numbers = random.Random(seed), {}
    paths = [[rng.randrange(2) for _ in range(rng.randrange(5))] for _ in range(9)]
    entries = [[numbers.setdefault(tuple(path[: end + 1]), len(numbers)) for end in range(len(path))] for path in paths]
    # A row's last page is its own, and entries past it are 0.
    table = torch.tensor([(each + [100 + row] + [0] * 5)[:6] for row, each in enumerate(entries)])
    lengths = [len(each) * PAGE + rng.randrange(PAGE) for each in paths]
    groups = prefixes.groups_of(PageTable(table, 0, True), lengths, 4)
    grouped = [row for each in groups for row in each.rows]
    assert len(set(grouped)) == len(grouped)
    for rows, length in groups:
        assert 2 <= len(rows) <= 4 and 0 < length <= min(lengths[row] for row in rows)
        assert len({tuple(entries[row][: length // PAGE]) for row in rows}) == 1
    alone = [each for row, each in enumerate(entries) if row not in grouped and each]
    assert bool(groups) or all(one[0] != other[0] for one, other in itertools.combinations(alone, 2))
