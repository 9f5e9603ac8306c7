"""vLLM with SFI beside vLLM without it. On a checkpoint, each server is also scored against vLLM's default."""

import shlex
import tempfile
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from sfi_compile.bench.job import Job, Size, short
from sfi_compile.bench.serving.loads import REPLAY_FLAGS, load_of, replay, time_load, time_replies
from sfi_compile.bench.serving.server import running
from sfi_compile.bench.timing import progress
from sfi_compile.checks import check_choice
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.inputs.plan import Plan
from sfi_compile.evaluation.results import fidelity_cells, share_cells, tabulate
from sfi_compile.evaluation.served import LogProbs, served_scores
from sfi_compile.instruments import check_vllm, choosing_flags, exact_flags, most_read_whole
from sfi_compile.models.loading import save_for_random_weights

# Each one's --kv-cache-dtype, if it names one.
SERVERS = {"dense": None, "dense-fp8": "fp8", "dense-turboquant": "turboquant_4bit_nc", "sfi": None, "sfi-fp8": "fp8"}
SERVERS |= {"sfi-exact": None, "floor": None}
_FLOOR_CHUNK = 3000  # the rounding floor is plain vLLM with such other chunks of prefill. It is scored, and not timed.
_SIZES = "32x64000,128x1K,16x8K+4K"
_STEPS = 512
_FORCED_STEPS = 256
_WARM_UP_STEPS = 8
_NOT_PASSED_ON = ("compiler", "layout", "tokenizer")  # vLLM has its own of each
_RUNS = {"decode": ("decoding alone", "decode_tokens_per_second"), "whole": ("with prefill", "tokens_per_second")}


def measure(job: Job) -> Iterator[dict[str, Any]]:
    check_vllm()
    for name in job.flags.servers:
        check_choice("server", name, SERVERS)
    if job.flags.layers and not job.is_random:
        raise ValueError("vLLM loads a checkpoint whole, so --layers needs built-in shapes.")
    sizes = job.sizes(_SIZES, _SIZES)
    steps = job.flags.steps or _STEPS
    if min(size.new_tokens or steps for size in sizes) < 2:
        raise ValueError("A time a token needs at least 2 new tokens.")
    length = max(_WARM_UP_STEPS + 1, *(size.context + (size.new_tokens or steps) for size in sizes))
    cases = []
    if not job.is_random and job.flags.tasks != "none":
        if "reasoning" in job.flags.tasks:
            raise ValueError("The reasoning task is not served. Leave it out of --tasks.")
        plan = job.plan([job.config], context=sizes[0].context, steps=min(steps, _FORCED_STEPS))
        length = max(length, plan.positions_needed + 1)
        cases = plan.cases
    if "floor" in job.flags.servers and not cases:
        raise ValueError("The floor needs a checkpoint and --tasks, since it is only scored.")
    if job.flags.quoting and job.is_random:
        raise ValueError("--quoting needs a checkpoint, for its tokenizer.")
    quotes = [_quotes_for(job, size, size.new_tokens or steps) for size in sizes if job.flags.quoting]
    length = max([length, *(each.positions_needed + 1 for each in quotes)])
    job.check_size(1, length)
    choosing = choosing_flags({name: each for name, each in job.options.items() if name not in _NOT_PASSED_ON})
    warm_up = Size(2, min(most_read_whole(job.config) + 1, length - _WARM_UP_STEPS), _WARM_UP_STEPS)
    user_flags = shlex.split(job.flags.vllm_flags or "")
    result: dict[str, Any] = {"vllm": metadata.version("vllm"), "vllm_flags": user_flags, "servers": {}}
    result["quoting"] = job.flags.quoting
    dense: list[LogProbs] = []
    with tempfile.TemporaryDirectory() as folder:
        shared = [job.name, *REPLAY_FLAGS * bool(cases or quotes)]
        if job.is_random:
            save_for_random_weights(job.model_config, length, folder)
            shared = [folder, "--load-format", "dummy", "--skip-tokenizer-init"]
        dtype = str(job.dtype).removeprefix("torch.")
        cache_dtypes = SERVERS | {"sfi": dtype if job.flags.cache_dtype == MODEL_DTYPE else job.flags.cache_dtype}
        shared += ["--dtype", dtype, "--max-model-len", str(length)]
        shared += ["--max-num-seqs", str(requests := max(size.batch for size in (warm_up, *sizes)))]
        chunks = ["--max-num-batched-tokens", str(max(min(sizes[0].context // 3, _FLOOR_CHUNK), requests))]
        for name in (name for name in SERVERS if name in ("dense", *job.flags.servers)):
            progress(f"vLLM, {name}")
            flags = shared + choosing * name.startswith("sfi") + exact_flags() * (name == "sfi-exact")
            flags += ["--kv-cache-dtype", cache_dtype] if (cache_dtype := cache_dtypes[name]) else []
            with running(flags + user_flags + chunks * (name == "floor")) as server:
                own = result["servers"].setdefault(name, {"capacity": server.capacity, "rows": []})
                own["cache_dtype"] = server.low_bit_dtype or cache_dtype or dtype
                load_of(server, job.ids, *warm_up)()
                for at, size in enumerate(sizes if name != "floor" else ()):
                    row = (
                        time_replies(server, size, quotes[at].cases)
                        if quotes
                        else time_load(server, size, job.ids, steps)
                    )
                    own["rows"].append({"context": size.context, **row})
                    yield result
                if cases:
                    replayed = replay(server, cases, job.model_config.get_text_config().vocab_size)
                    dense = dense or replayed
                    own["fidelity"] = {"tasks": served_scores(cases, replayed, dense), **server.shares()}
                    yield result


def _quotes_for(job: Job, size: Size, new_tokens: int) -> Plan:
    return job.plan([job.config], tasks="quote", context=size.context, steps=new_tokens, samples=size.batch)


def table(result: dict[str, Any]) -> str:
    servers = result["servers"]
    parts = ["Cache, in tokens: " + ", ".join(f"{name} {each['capacity']:,}" for name, each in servers.items())]
    for index, first in enumerate(servers["dense"]["rows"]):
        rows = {name: each["rows"][index] for name, each in servers.items() if each["rows"]}
        title = f"{short(first['context'])} + {short(first['new_tokens'])} tokens"
        for run, (what, rate) in _RUNS.items():
            if run in first:
                parts.append(tabulate(f"{title}, {what}", [_speed_cells(rows, name, run, rate) for name in rows]))
    if "fidelity" in servers["dense"]:
        parts.append(tabulate("Fidelity", [_fidelity_cells(name, each["fidelity"]) for name, each in servers.items()]))
        ours = [name for name in servers if name.startswith("sfi") and name != "sfi-exact"]
        if whole := [name for name in ours if servers[name]["fidelity"].get("bytes_read_share", 1) == 1]:
            parts[-1] += f"\nNothing was skipped by: {', '.join(whole)}. So this does not show SFI's fidelity."
    return "\n\n".join(parts)


def _speed_cells(rows: dict[str, Any], name: str, run: str, rate: str) -> dict[str, str]:
    own = rows[name][run]
    cells = {"": name, "requests": str(rows[name]["requests"]), "tokens a second": f"{own[rate]:,.0f}"}
    cells |= {f"over {each}": f"{own[rate] / rows[each][run][rate]:.2f}×" for each in rows if each.startswith("dense")}
    cells["first token, s"] = f"{own['median_first_token_milliseconds'] / 1000:.2f}"
    cells["ms a step"] = f"{own['median_token_milliseconds']:.2f}"
    if any("tokens_per_round" in each[run] for each in rows.values()):
        cells["tokens a round"] = f"{own.get('tokens_per_round', 1):.2f}"
    cells["99th percentile"] = f"{own['p99_token_milliseconds']:.2f}"
    return cells | share_cells(rows[name])


def _fidelity_cells(name: str, scores: dict[str, Any]) -> dict[str, str]:
    free = [each for each in scores["tasks"].values() if "recall" in each]
    right = sum(each["recall"] * each["trials"] for each in free)
    recalled = f"{right:.0f} of {sum(each['trials'] for each in free)}"
    return {"": name, **fidelity_cells(scores["tasks"]), "recalled": recalled}
