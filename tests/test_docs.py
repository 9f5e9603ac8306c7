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


def named(*patterns):
    return sorted(path.stem for each in patterns for path in (ROOT / "docs" / "results").glob(f"{each}.json"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


@pytest.mark.parametrize("results", ["smollm3-3b", "qwen3-4b"])
def test_each_preset_has_a_line_with_its_measured_time_speed_up_and_worst_kl(results):
    lines = (ROOT / "docs" / "results.md").read_text().splitlines()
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
    for row in results["verdict"]["policies"]:
        row["cache_dtype"] = "model"  # this report doesn't name it
    assert verdict.text(results).split("\n\n")[1] in (ROOT / "docs" / "results.md").read_text()


def has_line(*figures, page="docs/results.md"):
    lines = (ROOT / page).read_text().replace("−", "-").splitlines()
    return any(all(figure in line for figure in figures) for line in lines)


@pytest.mark.parametrize("results", ["prefill-smollm3-3b", "prefill-by-length"])
def test_each_prefill_has_a_line_with_its_measured_times_and_shares(results):
    for row in measured(results)["prefill"]["rows"]:
        policies = row["policies"].values()
        times = (f"| {each['seconds']:.3f} |" for each in policies)
        assert has_line(*times, *(f"{each['prefill_read_share']:.1%}" for each in list(policies)[1:])), row["context"]


@pytest.mark.parametrize("results", named("sampled-*", "fast-*", "planted-*"))
def test_the_tables_of_whole_requests_have_the_measured_means(results):
    for row in measured(results)["summary"]:
        if "difference" in row and ("f1" in row or row["task"] == "all free-running"):
            assert has_line(f"| {row['task']} |", f"| {100 * row['difference']['mean']:+.1f} ["), row
        elif "kl" in row and "f1" not in row and row["policy"] != "dense":
            assert has_line(f"{row['policy']} |", f"| {row['kl']['mean']:.4f} |"), row


def test_the_readme_leads_with_one_runs_times_memory_and_kl():
    results = measured("sampled-64k")
    kls = ["", *(f"| {each['kl_above_floor']['mean']:.4f} |" for each in results["verdict"]["policies"])]
    for row, kl in zip(results["timing"]["policies"], kls, strict=True):
        times = f"| {row['first_token_seconds']:.2f} | {row['milliseconds'][0]:.2f} "
        figures = row["policy"], times, f"| {row['cache_bytes'] / 1e6:,.0f} |"
        assert has_line(*figures) and has_line(*figures, kl, page="README.md")


@pytest.mark.parametrize("results", named("full-card-*"))
def test_the_table_of_a_full_card_has_each_servers_capacity_and_speeds(results):
    (own,) = measured(results)["serving"]["servers"].values()
    assert has_line("cache, in tokens", f"| {own['capacity']:,} |")
    for row in own["rows"]:
        assert has_line("from end to end", f"| {row['whole']['tokens_per_second']:,.0f} ({row['requests']}) |")
        if "decode" in row:
            rate = row["decode"]["decode_tokens_per_second"]
            assert has_line(f"decoding at {row['context']:,}", f"| {rate:,.0f} ({row['requests']}) |")


def test_the_other_tables_of_the_low_bit_cache_have_the_measured_figures():
    for server in ("dense-fp8", "dense-turboquant", "sfi"):
        tasks = measured(f"served-kl-{server}")["serving"]["servers"][server]["fidelity"]["tasks"]
        assert has_line(" | ".join(f"{each['kl']:.4f}" for each in tasks.values()))
    for row in measured("low-bit-steps")["presets"]["rows"]:
        assert has_line(" | ".join(f"{each['milliseconds']:.2f}" for each in row["policies"].values()))
    for name in named("edges-*"):
        rows = (row for row in measured(name)["summary"] if row["policy"] == "custom")
        assert has_line(f"{name}.json", " | ".join(f"{row['kl']['mean']:.4f}" for row in rows))


def test_the_tables_of_served_drafts_experts_and_short_requests_have_the_measured_figures():
    for name in ("served-exact", "served-drafts"):
        for server in measured(name)["serving"]["servers"].values():
            runs, kls = [row["decode"] for row in server["rows"]], server["fidelity"]["tasks"].values()
            times = [f"| {run['median_token_milliseconds']:.2f} " for run in runs]
            rates = [f"| {run['decode_tokens_per_second']:,.0f} " for run in runs]
            assert has_line(*times, *rates, " | ".join(f"{each['kl']:.4f}" for each in kls if each["kl"]))
    for server in measured("served-experts")["serving"]["servers"].values():
        (row,) = server["rows"]
        first, step = row["whole"]["median_first_token_milliseconds"], row["decode"]["median_token_milliseconds"]
        assert has_line(f"| {first / 1000:.2f} ", f"| {step:.2f} ")
    servers = measured("served-short")["serving"]["servers"]
    for pair in (("dense", "sfi"), ("dense-fp8", "sfi-fp8")):
        for run, figure in (("decode", "median_token_milliseconds"), ("whole", "seconds")):
            plain, ours = (servers[name]["rows"][0][run][figure] for name in pair)
            assert has_line(f"| {plain:.2f} | {ours:.2f} | {ours / plain:.3f}× |")
