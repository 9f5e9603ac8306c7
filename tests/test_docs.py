"""The manual's links lead somewhere, it stays short, and its figures are those of the benchmark's JSON."""

import json
import re
import statistics
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]


def measured(name):
    return json.loads((ROOT / "docs" / "results" / f"{name}.json").read_text())


def named(*patterns):
    return sorted(path.stem for each in patterns for path in (ROOT / "docs" / "results").glob(f"{each}.json"))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())


def text_of(page):
    return (ROOT / page).read_text().replace("−", "-")


def has_line(*figures, page="docs/results.md"):
    return any(all(figure in line for figure in figures) for line in text_of(page).splitlines())


def is_said(name, *figures):
    """Whether a paragraph or a list's item that links to those results has all the figures."""
    passages = re.split(r"\n\n|\n- ", text_of("docs/results.md"))
    return any(all(each in passage for each in (f"/{name}.json)", *figures)) for passage in passages)


def row_of(name, **wanted):
    (row,) = (row for row in measured(name)["summary"] if wanted.items() <= row.items())
    return row


def served(name):
    return measured(name)["serving"]["servers"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_every_result_and_image_is_linked():
    linked = {page.parent / link for page in MANUAL for link in links_of(page)}
    assert not {*(ROOT / "docs" / "results").iterdir(), *(ROOT / "docs" / "images").iterdir()} - linked


def test_the_manual_stays_under_16000_words():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 16_000


def test_the_readme_leads_with_one_runs_times_memory_and_kl():
    results = measured("sampled-64k")
    kls = ["", *(f"| {each['kl_above_floor']['mean']:.4f} |" for each in results["verdict"]["policies"])]
    for row, kl in zip(results["timing"]["policies"], kls, strict=True):
        times = f"| {row['first_token_seconds']:.2f} | {row['milliseconds'][0]:.2f} "
        figures = row["policy"], times, f"| {row['cache_bytes'] / 1e6:,.0f} |"
        assert has_line(*figures) and (row["policy"] == "paper" or has_line(*figures, kl, page="README.md"))


@pytest.mark.parametrize("results", ["sampled-64k", "sampled-granite", "sampled-128k"])
def test_the_table_of_whole_requests_has_the_measured_kls(results):
    for row in measured(results)["summary"]:
        if row["policy"] != "dense":
            assert has_line(f"{row['policy']} |", f"| {row['kl']['mean']:.4f} |"), row


def points_of(row):
    mean, (low, high) = row["difference"]["mean"], row["difference"]["interval"]
    return f"{100 * mean:+.1f} [{100 * low:+.1f}, {100 * high:+.1f}]"


def test_a_dense_prefill_at_128k_has_the_measured_kls():
    for row in measured("dense-prefill-128k")["verdict"]["policies"]:
        assert is_said("dense-prefill-128k", f"{row['kl_above_floor']['mean']:.4f}")


@pytest.mark.parametrize("results", ["sampled-questions", "web-tables"])
def test_the_table_of_answers_has_the_measured_differences(results):
    for task in {row["task"] for row in measured(results)["summary"]}:
        dense, *others = (
            row_of(results, task=task, policy=each) for each in ("dense", "rounding floor", "default", "fast", "paper")
        )
        assert has_line(f"| {task} |", f"| {100 * dense['f1']['mean']:.1f} | {' | '.join(map(points_of, others))} |")


def test_the_free_running_tasks_have_the_measured_differences():
    dense, *others = (
        row_of("free-running", task="all free-running", policy=each) for each in ("dense", "default", "fast", "paper")
    )
    assert is_said("free-running", f"{dense['exact_match']['mean']:.1%}", *map(points_of, others))


def test_the_losses_on_web_tables_are_the_measured_ones():
    trials = measured("web-tables")["trials"]
    fast, floor, default = (
        [row for row in trials if row["policy"] == policy and row["difference"] < -0.2]
        for policy in ("fast", "rounding floor", "default")
    )
    assert has_line(
        f"over 20 points on {len(fast)}, the rounding floor on {len(floor)}, and the default on {len(default)}."
    )
    sampled = [row for row in trials if row["policy"] == "fast" and row["prefill_read_share"] < 1]
    assert has_line(f"{sum(row in sampled for row in fast)} are among the {len(sampled)} longest prompts")
    lost = -100 * row_of("web-tables", policy="fast")["difference"]["mean"]
    assert has_line(f"{lost:.1f} points lower", page="README.md")


def test_each_size_has_a_line_with_its_measured_time_and_speed_up():
    for row in measured("qwen3-4b")["presets"]["rows"]:
        dense = row["tuned_dense_milliseconds"]
        times = (
            f"{each['milliseconds']:.2f} ({dense / each['milliseconds']:.2f}×)" for each in row["policies"].values()
        )
        assert has_line(f"| {row['transformers_milliseconds']:.1f} | {dense:.2f} | {' | '.join(times)} |")


def test_each_sampled_prefill_of_prose_has_a_line_with_its_measured_times():
    for row in measured("prefill-by-length")["prefill"]["rows"]:
        dense, *sampled = (each["seconds"] for each in row["policies"].values())
        times = (f"| {each:.3f} ({dense / each:.2f}×) |" for each in sampled)
        assert has_line(f"| {row['context']:,}", f"| {dense:.3f} |", *times), row["context"]
    for row in measured("prefill-worst-case")["prefill"]["rows"]:
        dense, *_, worst = (each["seconds"] for each in row["policies"].values())
        assert is_said("prefill-worst-case", f"{worst / dense:.2f}×")


def test_the_low_bit_cache_has_the_measured_figures():
    for row in measured("planted-outliers")["verdict"]["policies"]:
        assert is_said("planted-outliers", f"{row['kl_above_floor']['mean']:.4f}")
    for name in named("edges-*"):
        assert is_said(name, f"{row_of(name, task='table', policy='custom')['kl']['mean']:.4f}")


@pytest.mark.parametrize("results", named("full-card*"))
def test_the_table_of_a_full_card_has_each_servers_capacity_and_speeds(results):
    for own in served(results).values():
        assert has_line("cache, in tokens", f"| {own['capacity']:,} |")
        for row in own["rows"]:
            for run, rate in (("whole", "tokens_per_second"), ("decode", "decode_tokens_per_second")):
                assert has_line(f"{row['context']:,}", f"| {row[run][rate]:,.0f} ({row['requests']}) |")


@pytest.mark.parametrize("results", ["full-card", "served-smollm3-3b"])
def test_the_readme_has_the_served_speed_ups(results):
    plain, *ours = (
        [row["decode"]["decode_tokens_per_second"] for row in server["rows"]] for server in served(results).values()
    )
    for own in ours:
        for rate, baseline in zip(own, plain, strict=True):
            assert has_line(f"{rate / baseline:.2f}×", page="README.md")


def test_the_tables_of_served_caches_and_drafts_have_the_measured_figures():
    for server in ("dense-fp8", "dense-turboquant", "sfi"):
        tasks = served(f"served-kl-{server}")[server]["fidelity"]["tasks"]
        assert has_line(f"served-kl-{server}.json", " | ".join(f"{each['kl']:.4f}" for each in tasks.values()))
    for name in ("served-smollm3-3b", "served-drafts"):
        for server in served(name).values():
            rates = [f"| {row['decode']['decode_tokens_per_second']:,.0f} " for row in server["rows"]]
            rates += [f"| {row['whole']['tokens_per_second']:,.0f} " for row in server["rows"]]
            kls = server["fidelity"]["tasks"].values()
            assert has_line(*rates, *(f"| {each['kl']:.4f} |" for each in kls if each["kl"]))
    trials = [row for row in measured("sampled-64k")["trials"] if (row["policy"], row["task"]) == ("default", "table")]
    for samples in (2, 4):
        assert has_line("`generate`", f"{statistics.mean(row['kl'] for row in trials if row['seed'] < samples):.4f}")


def test_the_other_served_loads_have_the_measured_figures():
    servers = served("full-card-dense-fp8")["dense-fp8"], served("full-card")["sfi"]
    fp8, ours = (each["rows"][-1]["whole"]["tokens_per_second"] for each in servers)
    assert has_line("over vLLM's FP8 cache", f"{ours / fp8:.2f}×")
    for server in served("served-experts").values():
        assert is_said(
            "served-experts", f"{server['rows'][0]['whole']['median_first_token_milliseconds'] / 1000:.2f} s"
        )
        assert is_said("served-experts", f"{server['rows'][0]['decode']['median_token_milliseconds']:.2f} ms")
    for pair in (("dense", "sfi"), ("dense-fp8", "sfi-fp8")):
        plain, ours = ([row["whole"] for row in served("served-short")[name]["rows"]] for name in pair)
        first_token = ours[1]["median_first_token_milliseconds"] / plain[1]["median_first_token_milliseconds"]
        assert is_said("served-short", f"{ours[0]['seconds'] / plain[0]['seconds']:.3f}×", f"{first_token:.2f}×")


@pytest.mark.parametrize("policy", ["rounding floor", "default", "fast", "paper"])
def test_the_table_of_log_probabilities_has_the_measured_gaps(policy):
    trials, figures = measured("sampled-64k")["trials"], []
    for task in ("prose", "table"):
        own = [row for row in trials if (row["policy"], row["task"]) == (policy, task)]
        mean = sum(row["log_prob_gap"] for row in own) / len(own)
        figures += f"{mean:.3f}", f"{max(row['largest_log_prob_gap'] for row in own):.2f}"
    assert has_line(f"| {policy} | {' | '.join(figures)} |"), figures


def test_the_papers_selection_holds_the_measured_shares():
    series = measured("retention")["retention"]
    assert is_said("retention", *(f"{statistics.mean(series[name]):.0%}" for name in ("mean", "worst_tenth")))


def test_the_tables_of_exact_mode_and_drafts_have_the_measured_figures():
    for row in (row for name in named("replies-*") for row in measured(name)["replies"]["rows"]):
        dense = row["tuned_dense_milliseconds"]
        for mode in row["modes"].values():
            times = f"| {dense:.2f} | {mode['milliseconds']:.2f} | {dense / mode['milliseconds']:.2f}× |"
            assert has_line(row["task"], f"{times} {mode['tokens_per_round'] or 1:.2f} | {mode['kl']:.4f} |")
        assert has_line(f"{dense / row['modes']['exact']['milliseconds']:.2f}×", page="README.md")
    for row in measured("exact-smollm3-3b")["exact"]["rows"]:
        dense, own = row["tuned_dense_milliseconds"], row["milliseconds"]
        assert has_line(f"| {dense:.2f} | {own:.2f} | {dense / own:.2f}× |")


def test_shared_documents_and_experts_have_their_measured_times():
    for row in measured("questions-qwen3-4b")["questions"]["rows"]:
        assert is_said("questions-qwen3-4b", f"{row['milliseconds']:.2f}", f"{row['tuned_dense_milliseconds']:.2f}")
    (row,) = measured("qwen3-30b-a3b")["presets"]["rows"]
    own = row["policies"]["default"]
    times = own["milliseconds"], own["floor_milliseconds"], row["tuned_dense_milliseconds"]
    assert is_said("qwen3-30b-a3b", *(f"{each:.2f} ms" for each in times))
