"""Pages that leave the GPU: offloaded to the host, or sent from a prefill server to a decode server."""

import socket

import pytest
import torch
from decoding import save_checkpoint
from kernel_rig import DEVICE
from serving import (
    DENSE,
    ENGINE,
    SAMPLED,
    SFI_SERVE,
    assert_same,
    client_of,
    completed,
    engine,
    flags_of,
    forced,
    gap,
    prepare_environment,
    prompt_of,
)

import sfi_compile
from sfi_compile.bench.serving.server import running
from sfi_compile.integrations.vllm import EXACT
from sfi_compile.integrations.vllm.requests import Requests

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
FORMATS = {
    "plain": {},
    "fp8": {"kv_cache_dtype": "fp8", "dtype": "bfloat16" if DEVICE.type == "cuda" else "float16"},
    "k6v6": {"kv_cache_dtype": "k6v6", "block_size": 128},
    "k8v6": {"kv_cache_dtype": "k8v6", "block_size": 128},
}
COVERING = {"selected": 100, "recent": 128}  # which reads all of up to 432 positions
PROMPT = prompt_of(257)  # whole pages, and the token that a hit leaves


@pytest.fixture(scope="module")
def soft(tmp_path_factory):
    torch.manual_seed(0)
    return save_checkpoint(tmp_path_factory.mktemp("soft"), 512, "qwen3", head_dim=64, initializer_range=0.06)


def offloading(**extra):
    prepare_environment()
    if DEVICE.type != "cuda":
        pytest.importorskip("vllm_cpu_copies", reason="needs a GPU, or vLLM 0.36")
    extra = {"cpu_bytes_to_use": 2**24} | extra
    connector = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return {"kv_transfer_config": connector, "max_num_batched_tokens": 384}


def evict(served):
    """Empties the GPU's prefix cache, and spoils its pages."""
    served.answer(prompt_of(3), 3)  # by which the stores have ended
    assert served.core.reset_prefix_cache()
    with torch.inference_mode():
        for pages in served.worker.model_runner.kv_caches:
            pages.view(torch.uint8).fill_(0x3A)


@pytest.mark.parametrize("form", FORMATS)
def test_offloaded_pages_give_what_resident_ones_do_and_a_dense_request_gets_none_of_them(soft, form):
    with engine(soft, SAMPLED, **offloading(), **FORMATS[form]) as served, sfi_compile.report() as report:
        served.answer(PROMPT, 1, salt="same")
        resident = served.answer(PROMPT, 4, salt="same")
        evict(served)
        dense, loaded = served.answer(PROMPT, 1, salt="same", **DENSE), served.answer(PROMPT, 4, salt="same")
    assert (resident.cached, loaded.cached, dense.cached) == (256, 256, 0)
    assert_same(loaded, resident, 0)
    assert report.kv_read_share < 0.8 and gap(loaded, forced(soft, PROMPT, loaded)) > 0.05


@pytest.mark.parametrize("is_exact", [False, True], ids=["covering, in a MultiConnector", "exact"])
def test_under_a_covering_budget_or_in_exact_mode_offloaded_pages_give_denses_logprobs(soft, is_exact):
    settings = offloading()
    several = {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [settings["kv_transfer_config"]]},
    }
    settings |= {"speculative_config": EXACT} if is_exact else {"kv_transfer_config": several | {"kv_role": "kv_both"}}
    with engine(soft, SAMPLED if is_exact else COVERING, **settings) as served:
        served.answer(PROMPT, 1, salt="same")
        evict(served)
        loaded = served.answer(PROMPT, 3, salt="same")
    assert_same(loaded, forced(soft, PROMPT, loaded))
    assert loaded.cached == 256


def test_a_store_on_disk_gives_a_server_only_pages_of_its_own_format_and_options(soft, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    tiers = {"spec_name": "TieringOffloadingSpec", "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path)}]}
    fast, choose, hits = SAMPLED | {"preset": "fast"}, sfi_compile.Config.cache_dtype_on, []
    servers = [(fast, "cuda"), (fast, "cpu"), (fast | {"prefill": "sampled"}, "cuda"), (fast, "cuda")]
    for options, device_type in servers:  # vLLM sees the dtype "auto" in each
        monkeypatch.setattr(
            sfi_compile.Config, "cache_dtype_on", lambda config, _, own=device_type: choose(config, own)
        )
        with engine(soft, options, **offloading(**tiers), block_size=128) as served:
            hits.append(served.answer(PROMPT, 1, salt="same").cached)
            served.answer(prompt_of(3), 4)
    assert hits == [0, 0, 0, 256]


def test_with_a_connector_codes_keep_their_balance_and_refuse_dummy_weights(soft, monkeypatch):
    settings = offloading() | FORMATS["k6v6"]
    with engine(soft, SAMPLED, **settings) as served:
        served.answer(PROMPT, 1, salt="same")
        resident = served.answer(PROMPT, 2, salt="same")
        evict(served)
        other = 4.0 ** (torch.arange(2 * 64, device=DEVICE).view(2, 64) % 2)
        monkeypatch.setattr("sfi_compile.integrations.vllm.layers.balance_of", lambda query, keys: other)
        served.core.collective_rpc("reload_weights")
        loaded = served.answer(PROMPT, 2, salt="same")
    assert_same(loaded, resident, 0)
    assert loaded.cached == 256
    with pytest.raises(ValueError, match="load-format dummy"), engine(soft, SAMPLED, **settings, load_format="dummy"):
        pass


def use_a_free_port(monkeypatch):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", str(probe.getsockname()[1]))


@pytest.mark.parametrize(
    "form", ["plain", "k6v6", *(pytest.param(each, marks=pytest.mark.by_hand) for each in ("fp8", "k8v6"))]
)
def test_transferred_pages_give_what_resident_ones_do_and_others_are_computed_again(soft, monkeypatch, logged, form):
    prepare_environment()
    pytest.importorskip("nixl")
    monkeypatch.setenv("UCX_TLS", "tcp,self" + ",cuda_copy" * (DEVICE.type == "cuda"))
    nixl = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": DEVICE.type}
    settings = ENGINE | FORMATS[form] | {"kv_transfer_config": nixl, "max_num_batched_tokens": 384}
    starts, advance = [], Requests.advance  # of each request's own prefill

    def noting(requests, slots, is_prefilling, firsts, ends):
        starts.extend(firsts[is_prefilling & (ends == len(PROMPT))].tolist())
        return advance(requests, slots, is_prefilling, firsts, ends)

    monkeypatch.setattr(Requests, "advance", noting)
    use_a_free_port(monkeypatch)
    with running([soft, *flags_of(settings | SAMPLED)], SFI_SERVE) as server, client_of(server) as client:
        use_a_free_port(monkeypatch)

        def handed_over(salt, asked="default", given="default"):
            sending = {"kv_transfer_params": {"do_remote_decode": True}, "vllm_xargs": {"sfi": given}}
            offer = completed(client, PROMPT, 1, **sending).offer
            return served.answer(PROMPT, 4, salt=salt, extra_args={"kv_transfer_params": offer, "sfi": asked})

        with engine(soft, SAMPLED, **settings) as served:
            served.answer(PROMPT, 1, salt="same")
            resident, sent = served.answer(PROMPT, 4, salt="same"), handed_over("a")
            dense, refused = handed_over("b", "dense", "dense"), handed_over("c", "dense")
    assert starts == [0, 256, 256, 256, 0]
    assert_same(refused, dense, 0.1)
    assert_same(sent, resident, 1e-6)
    noise = {"plain": 5e-4, "fp8": 0.3}.get(form, 0.1)  # of rounding: `forced` keeps the cache in full
    assert gap(dense, forced(soft, PROMPT, dense)) < noise < gap(sent, forced(soft, PROMPT, sent))
    assert sum("another format or other options" in line for line in logged) == 1
