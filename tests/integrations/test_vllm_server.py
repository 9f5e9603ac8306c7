"""`sfi serve` as a user starts it. Without a GPU, its model is split over two processes."""

import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from decoding import VOCABULARY, character_tokenizer, save_checkpoint
from kernel_rig import DEVICE
from serving import (
    ENGINE,
    SAMPLED,
    SFI_SERVE,
    Answer,
    assert_same,
    client_of,
    completed,
    engine,
    flags_of,
    generated,
    metrics_of,
    prepare_environment,
    prompt_of,
)

from sfi_compile.bench.job import Size
from sfi_compile.bench.serving.loads import REPLAY_FLAGS, replay, time_load
from sfi_compile.bench.serving.server import MODEL, Server, running, stop
from sfi_compile.cli import main
from sfi_compile.evaluation.inputs.tasks import Document, Trial

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.mark.by_hand
def test_a_server_answers_the_openai_client_and_the_benchmark(folder):
    prepare_environment()
    settings = ENGINE | SAMPLED | {"tensor_parallel_size": 2 - (DEVICE.type == "cuda")}
    flags = [*flags_of(settings), *REPLAY_FLAGS, "--chat-template", "{{ messages[0].content }}"]
    short, long = prompt_of(30), prompt_of(170)
    with running([folder, *flags], SFI_SERVE) as server, client_of(server) as client:
        covered = completed(client, short, 5)
        server.shares()
        sparse, shares = completed(client, long, 6), server.shares()
        turn = [{"role": "user", "content": character_tokenizer().decode(long)}]
        stream = client.chat.completions.create(model=MODEL, messages=turn, max_tokens=6, temperature=0, stream=True)
        pieces = [chunk.choices[0].delta.content for chunk in stream]
        cases = [(Document(0, long, []), Trial("prose", [], sparse.tokens))]
        (forced,), row = replay(server, cases, VOCABULARY), time_load(server, Size(2, 16), long, 3)
        assert "SFI is on in 2 of 2 attention layers" in server.log and "selected=8" in server.log
        assert ("Worker_TP1" in server.log) == (DEVICE.type != "cuda")

    with engine(folder) as dense:
        assert_same(covered, dense.answer(short, 5))
    assert_same(sparse, generated(folder, long, 6, SAMPLED)[0])
    assert shares["slow_share"] < 0.5 and shares["bytes_read_share"] < 0.95
    assert "".join(pieces) == character_tokenizer().decode(sparse.tokens) and len(pieces) > 2
    assert_same(
        Answer(sparse.tokens, torch.tensor([[x[token] for token in range(VOCABULARY)] for x in forced])), sparse
    )
    assert row["requests"] == 2 and row["decode"]["median_token_milliseconds"] > 0


@pytest.mark.by_hand
def test_the_benchmark_compares_servers(folder, tmp_path, capsys):
    prepare_environment()
    settings = {name: ENGINE[name] for name in ("kv_cache_memory_bytes", "gpu_memory_utilization", "block_size")}
    flags = " ".join([*flags_of(settings), "--enforce-eager"])
    command = ["bench", folder, "--only", "serving", "--servers", "sfi,floor", "--sizes", "2x200", "--steps", "4"]
    command += ["--dtype", "float32", "--tasks", "table", *flags_of(SAMPLED), f"--vllm-flags={flags}"]
    assert main([*command, "--json", str(tmp_path / "results.json")]) == 0
    dense, ours, floor = json.loads((tmp_path / "results.json").read_text())["serving"]["servers"].values()
    assert floor["fidelity"]["tasks"]["table"]["kl"] < ours["fidelity"]["tasks"]["table"]["kl"] / 10
    assert ours["capacity"] < dense["capacity"] and ours["rows"][0]["bytes_read_share"] < 0.95
    assert dense["fidelity"]["tasks"]["table"]["kl"] == 0 < ours["fidelity"]["tasks"]["table"]["kl"]
    assert "over dense" in capsys.readouterr().out


@pytest.mark.by_hand
def test_the_benchmark_gives_both_servers_the_same_quotes_and_so_the_same_rounds(folder, tmp_path):
    prepare_environment()
    settings = {name: ENGINE[name] for name in ("kv_cache_memory_bytes", "gpu_memory_utilization", "block_size")}
    flags = " ".join([*flags_of(settings), "--enforce-eager", "-sc.method=ngram", "-sc.num_speculative_tokens=3"])
    command = [
        "bench",
        folder,
        "--only",
        "serving",
        "--servers",
        "sfi",
        "--sizes",
        "2x250",
        "--steps",
        "13",
        "--quoting",
    ]
    command += ["--dtype", "float32", "--tasks", "none", *flags_of(SAMPLED), f"--vllm-flags={flags}"]
    assert main([*command, "--json", str(tmp_path / "results.json")]) == 0
    servers = json.loads((tmp_path / "results.json").read_text())["serving"]["servers"].values()
    dense, ours = (each["rows"][0] for each in servers)
    assert ours["decode"]["tokens_per_round"] == dense["decode"]["tokens_per_round"] > 2.5
    assert ours["bytes_read_share"] < 0.8


@pytest.mark.gpu
@pytest.mark.by_hand
def test_a_soak_with_cancellations_has_no_error_and_flat_memory(tmp_path):
    """With a sampled prefill, codes, offloading and drafts. The cache is small enough for preemptions.

    Requests share prefixes. A fifth of them are cancelled, and a seventh ask for dense attention.
    """
    import pynvml

    prepare_environment()
    folder = save_checkpoint(tmp_path, 32768, "qwen3", head_dim=128, num_hidden_layers=4, initializer_range=0.05)
    settings = {"dtype": "bfloat16", "max_num_seqs": 64, "num_gpu_blocks_override": 750}
    settings |= {"kv_cache_memory_bytes": 2**29, "gpu_memory_utilization": 0.02, "max_logprobs": VOCABULARY}
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    settings |= {"preset": "fast", "speculative_config": drafts, "kv_offloading_size": 1}
    documents = [prompt_of(24000, seed) for seed in range(12)]

    def send(number):
        rng = random.Random(number)
        length = rng.choice([rng.randint(1, 2000), rng.randint(7000, 8000), rng.randint(8000, 24000)])
        request = {"prompt": rng.choice(documents)[:length], "max_tokens": rng.randint(2, 160), "logprobs": 1}
        request["extra_body"] = {"vllm_xargs": {"sfi": "default" if number % 7 else "dense"}}
        cut, count = rng.randint(1, 40) if number % 5 == 0 else None, 0
        with client.completions.create(model=MODEL, stream=True, **request) as stream:
            for chunk in stream:
                values = chunk.choices[0].logprobs.token_logprobs
                assert all(-50 < value <= 0 for value in values)
                if cut is not None and (count := count + len(values)) >= cut:
                    return
                count += len(values) * (cut is None)
        assert count == request["max_tokens"]

    def memory():
        processes = [server.process, *server.process.children(True)]
        used = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        own = [each.usedGpuMemory for each in used if each.pid in {process.pid for process in processes}]
        return sum(each.memory_info().rss for each in processes) >> 20, sum(own) >> 20

    pynvml.nvmlInit()
    with running([folder, *flags_of(settings)], SFI_SERVE) as server, client_of(server) as client:
        before, sizes, start_up = completed(client, prompt_of(9000), 8, cache_salt="before"), [], len(server.log)
        with ThreadPoolExecutor(48) as pool:
            for start in range(0, 2000, 400):
                list(pool.map(send, range(start, start + 400)))
                sizes.append(memory())
        time.sleep(1)
        shares, after, log = server.shares(), completed(client, prompt_of(9000), 8), server.log[start_up:]
        loaded = re.search(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", server.get("/metrics"), re.M)[1]
        metrics, is_coded = metrics_of(server), server.low_bit_dtype == "k6v6"
    errors = [line for line in log.splitlines() if " ERROR " in line]
    print("MiB on the host and the device:", sizes, shares, metrics, loaded)
    (host, device), (last_host, last_device) = sizes[1], sizes[-1]
    assert not errors, "\n".join(errors[:60])
    assert shares["bytes_read_share"] < 0.8 and "Preemptions:" in log
    assert shares["prefill_read_share"] < 0.95 and is_coded and float(loaded) > 0
    assert metrics["sfi:dense_requests_total", "prefill", "requested"] > 250
    assert_same(after, before, 1e-6)
    # A rare mix of rows can raise the allocator's peak once, but a leak would raise it again and again.
    assert 0 < last_device <= device + 64 and len({each for _, each in sizes[1:]}) <= 2 and last_host <= 1.02 * host


@pytest.mark.gpu
@pytest.mark.by_hand
@pytest.mark.network
def test_the_manuals_command_with_no_other_flag(tmp_path):
    """It takes the whole card and port 8000. vLLM then binds its cache again after it has captured its graphs."""
    prepare_environment()
    model, log = "HuggingFaceTB/SmolLM3-3B", tmp_path / "log"
    filler = "".join(f"Entry {number} of the log says that the weather was mild. " for number in range(900))
    prompt = f"{filler}The code of the safe is 731942. {filler}As noted above, the code of the safe is"
    process = psutil.Popen(
        [*SFI_SERVE, model], env=os.environ | {"VLLM_LOG_STATS_INTERVAL": "0.5"}, stdout=log.open("w")
    )
    try:
        (server := Server(process, 8000, log)).wait()
        server.shares()  # of vLLM's warm-up
        with client_of(server) as client:
            request = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
            replies = [client.completions.create(**request).choices[0].text for _ in range(2)]
        shares = server.shares()
    finally:
        stop(process)
    print(server.log)
    assert all("731942" in each for each in replies), replies
    assert shares["bytes_read_share"] < 0.4 and shares["prefill_read_share"] < 0.9
