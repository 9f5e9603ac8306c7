"""The manual's links lead somewhere, and its figures are those of the benchmark's JSON."""

import json
import re
from pathlib import Path

import pytest

from sfi_compile.evaluation import verdict

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def measured(name):
    return json.loads((ROOT / "docs" / "results" / f"{name}.json").read_text())


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


@pytest.mark.parametrize(
    ("results", "page"),
    [("smollm3-3b", "README.md"), ("smollm3-3b", "docs/results.md"), ("qwen3-4b", "docs/results.md")],
)
def test_each_preset_has_a_line_with_its_measured_time_speed_up_and_worst_kl(results, page):
    lines = (ROOT / page).read_text().splitlines()
    for row in measured(results)["presets"]["rows"]:
        for name, policy in row["policies"].items():
            figures = [f"{max(each['kl'] for each in policy['tasks'].values()):.4f}"] if "tasks" in policy else []
            if time := policy.get("milliseconds"):
                figures += f"| {time:.2f} |", f"{row['tuned_dense_milliseconds'] / time:.2f}×"
            assert any(all(figure in line for figure in figures) for line in lines), (name, figures)


@pytest.mark.parametrize(
    ("results", "score", "form"),
    [
        ("eval-questions", "difference", "{:+.1%}"),
        ("eval-web-tables", "difference", "{:+.1%}"),
        ("eval-free-running", "exact_match", "{:.0%}"),
        ("eval-128k", "kl", "{:.4f}"),
    ],
)
def test_the_accuracy_tables_have_the_measured_means(results, score, form):
    lines = (ROOT / "docs" / "results.md").read_text().replace("−", "-").replace("%", "").splitlines()
    summary = measured(results)["summary"]
    for row in (row for row in summary if row["policy"] != "dense"):
        starts = f"| {row['task']} |", f"| {row['policy']} |"
        figure = f"| {form.format(row[score]['mean'])} ".replace("%", "")
        assert any(line.startswith(starts) and figure in line for line in lines), row


def test_the_verdict_that_is_shown_is_the_one_that_was_measured():
    results = measured("eval-smollm3-3b")
    assert verdict.text(results).split("\n\n")[1] in (ROOT / "docs" / "results.md").read_text()


def has_line(*figures):
    lines = (ROOT / "docs" / "results.md").read_text().replace("−", "-").splitlines()
    return any(all(figure in line for figure in figures) for line in lines)


@pytest.mark.parametrize("results", ["prefill-smollm3-3b", "prefill-by-length"])
def test_each_prefill_has_a_line_with_its_measured_times_and_shares(results):
    for row in measured(results)["prefill"]["rows"]:
        policies = row["policies"].values()
        times = (f"| {each['seconds']:.3f} |" for each in policies)
        assert has_line(*times, *(f"{each['prefill_read_share']:.1%}" for each in list(policies)[1:])), row["context"]


@pytest.mark.parametrize("results", sorted(path.stem for path in (ROOT / "docs" / "results").glob("sampled-*.json")))
def test_the_tables_of_whole_requests_have_the_measured_means(results):
    for row in measured(results)["summary"]:
        if "difference" in row and ("f1" in row or row["task"] == "all free-running"):
            assert has_line(f"| {row['task']} |", f"| {100 * row['difference']['mean']:+.1f} ["), row
        elif "kl" in row and "f1" not in row and row["policy"] != "dense":
            assert has_line(f"{row['policy']} |", f"| {row['kl']['mean']:.4f} |"), row
