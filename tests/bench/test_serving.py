"""The serving benchmark, with stand-ins for vLLM."""

import contextlib
import io
import json
import math
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest

from sfi_compile.bench import serving
from sfi_compile.bench.serving import loads
from sfi_compile.cli import main
from sfi_compile.evaluation.inputs.tasks import Blank, Document, Trial
from sfi_compile.evaluation.served import served_scores


@pytest.fixture
def started(monkeypatch):
    """The flags of each server. Those with SFI are twice as fast, and less sure of the reply."""
    servers = []
    real_version = metadata.version

    def post(path, body):
        chance = 0.25 if "SFI" in servers[-1] else 0.5
        reply = body["sampling_params"]["trace_decode_token_ids"]
        steps = [
            {"token_id": each, "top_logprobs": [{"token_id": each, "logprob": math.log(chance)}]} for each in reply
        ]
        return io.StringIO(json.dumps({"choices": [{"logprobs": {"content": steps}}]}))

    def running(flags):
        servers.append(flags)
        shares = {"slow_share": 0.0, "bytes_read_share": 0.5} if "SFI" in flags else {}
        calls = {"shares": lambda: shares, "rounds": lambda: np.zeros(2), "post": post}
        return contextlib.nullcontext(SimpleNamespace(url="", capacity=1000, low_bit_dtype=None, **calls))

    def generate_load(url, model, prompts, new_tokens, body):
        step = 0.01 if "SFI" in servers[-1] else 0.02
        times = {"ttfts": [1], "latencies": [1 + step * (new_tokens - 1)], "itls": [[step]], "duration": 2}
        return {"total_output_tokens": len(prompts) * new_tokens, **times}

    monkeypatch.setattr(metadata, "version", lambda name: "0.35.0" if name == "vllm" else real_version(name))
    monkeypatch.setattr(serving, "running", running)
    monkeypatch.setattr(loads, "generate_load", generate_load)
    return servers


def test_each_server_gets_the_named_options_and_is_compared_with_dense(started, checkpoint, tmp_path, capsys):
    flags = "--only serving --sizes 9x300,1x8+4 --steps 4 --tasks table,one-needle --selected 12 --recent 6"
    assert main(["bench", checkpoint, *flags.split(), "--compiler", "eager", "--json", str(tmp_path / "out")]) == 0
    assert [("SFI" in each, "fp8" in each) for each in started] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert started[2][-1] == '--additional-config.sfi={"selected": 12, "recent": 6}'
    ours = json.loads((tmp_path / "out").read_text())["serving"]["servers"]["sfi"]
    assert [(row["requests"], "decode" in row) for row in ours["rows"]] == [(2, True), (1, False)]
    assert ours["fidelity"]["tasks"]["table"]["kl"] == pytest.approx(math.log(4 / 3) / 2)
    printed = capsys.readouterr().out
    assert "2.00×" in printed and "1 of 1" in printed and "Nothing was skipped" not in printed


def test_the_floor_has_other_chunks_than_the_users_and_is_only_scored(started, checkpoint, tmp_path, capsys):
    text = "--only serving --servers floor --sizes 1x300 --steps 4 --selected 12 --recent 6 --tasks"
    flags = ["bench", checkpoint, *text.split()]
    assert main([*flags, "none"]) == 2 and "only scored" in capsys.readouterr().err
    assert main([*flags, "table", "--vllm-flags=--max-num-batched-tokens 512", "--json", str(tmp_path / "out")]) == 0
    assert [each[-2:] for each in started] == [["--max-num-batched-tokens", each] for each in ("512", "100")]
    floor = json.loads((tmp_path / "out").read_text())["serving"]["servers"]["floor"]
    assert not floor["rows"] and floor["fidelity"]["tasks"]["table"]["trials"] == 1


@pytest.mark.parametrize(("named", "passed"), [("k8v6", "k8v6"), ("model", "float32")])
def test_a_cache_dtype_goes_to_sfis_server_alone(started, named, passed):
    flags = [
        "--only",
        "serving",
        "--servers",
        "dense-turboquant,sfi",
        "--sizes",
        "1x1",
        "--steps",
        "2",
        "--dtype",
        "float32",
    ]
    assert main(["bench", "smollm2-135m", *flags, "--cache-dtype", named]) == 0
    dtypes = [each[each.index("--kv-cache-dtype") + 1] if "--kv-cache-dtype" in each else None for each in started]
    assert dtypes == [None, "turboquant_4bit_nc", passed]


def test_the_smallest_run_has_room_for_its_warm_up(started):
    assert (
        main(["bench", "smollm2-135m", "--only", "serving", "--servers", "none", "--sizes", "1x1", "--steps", "2"]) == 0
    )
    (flags,) = started
    assert flags[flags.index("--max-model-len") + 1] == "9"


@pytest.mark.parametrize(("merged", "status"), [(8, 0), (3, 2)], ids=["the warm-up's", "the timed ones"])
def test_replies_that_come_in_one_piece_matter_only_when_timed(started, monkeypatch, capsys, merged, status):
    streamed = loads.generate_load

    def generate_load(url, model, prompts, new_tokens, body):
        whole = {"latencies": [1], "itls": [[]]} if new_tokens == merged else {}
        return streamed(url, model, prompts, new_tokens, body) | whole

    monkeypatch.setattr(loads, "generate_load", generate_load)
    assert main(["bench", "smollm2-135m", "--only", "serving", "--servers", "none", "--sizes", "1x9+3"]) == status
    assert ("Replies of 3 tokens came in one piece" in capsys.readouterr().err) == bool(status)


def test_served_fidelity_merges_the_tokens_that_either_side_leaves_out():
    def steps(*chances):
        return [{token: math.log(chance) for token, chance in step.items()} for step in chances]

    trials = [Trial("prose", [], [1, 1]), Trial("one needle", [], [5, 2], (Blank("2", 1, 2),))]
    dense = [steps({9: 1}, {1: 0.5, 2: 0.25, 3: 0.2}), steps({1: 1}, {2: 0.9})]
    ours = [steps({8: 1}, {1: 0.25, 2: 0.5, 4: 0.1}), steps({5: 1}, {2: 0.4, 3: 0.5})]
    cases = [(Document(0, [], []), trial) for trial in trials]
    scores = served_scores(cases, ours, dense)
    assert scores["prose"] == pytest.approx({"trials": 1, "kl": math.log(2) / 4, "top1": 0, "merged_mass": 0.25})
    assert (scores["one needle"]["recall"], served_scores(cases, dense, dense)["one needle"]["recall"]) == (0, 1)
