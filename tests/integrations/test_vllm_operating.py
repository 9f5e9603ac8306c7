"""What an operator has beside speed: dense requests, /metrics, and sleep mode."""

import contextlib

import pytest
import torch
from decoding import save_checkpoint
from kernel_rig import DEVICE
from prefilling import shrink_prefill
from safetensors.torch import load_file
from serving import (
    DENSE,
    ENGINE,
    PAPER,
    SAMPLED,
    SFI_SERVE,
    assert_same,
    client_of,
    completed,
    engine,
    flags_of,
    forced,
    gap,
    generated,
    metrics_of,
    prepare_environment,
    prompt_of,
)
from torch.utils._python_dispatch import TorchDispatchMode

import sfi_compile
from sfi_compile.bench.serving.server import running

pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
PREFILLING = SAMPLED | {"prefill": "sampled", "prefill_limit": 0.01}


@pytest.mark.parametrize("options", [PREFILLING, PAPER], ids=["default", "paper"])
def test_a_dense_request_gets_denses_logprobs_and_no_page_of_a_sampled_one(folder, monkeypatch, options):
    shrink_prefill(monkeypatch)
    prompt = prompt_of(190)
    with engine(folder, options) as served:
        sampled = served.answer(prompt, 4, salt="same")
        dense, beside = served.finish(served.add(prompt, 4, salt="same", **DENSE), served.add(prompt, 4, salt="same"))
        again = served.answer(prompt, 4, salt="same", **DENSE)
    assert (dense.cached, again.cached, beside.cached) == (0, 176, 176)
    for answer in (dense, again):
        assert_same(answer, forced(folder, prompt, answer))
    assert all(gap(each, forced(folder, prompt, each)) > 0.05 for each in (sampled, beside))


def test_no_salt_lets_a_sampled_request_write_what_a_dense_one_reads():
    prepare_environment()
    from sfi_compile.integrations.vllm.origins import Origins

    origins = Origins(["format"], sfi_compile.Config(), is_exact=False, has_connector=False)
    dense = {origins.salted(salt, is_dense=True) for salt in (None, "a")}
    assert len(dense) == 2 and not dense & {origins.salted(salt, is_dense=False) for salt in (None, "a", *dense)}
    assert origins.salted(None, is_dense=False) is None  # for routers that hash prompts themselves


def test_prefills_reads_and_the_reasons_of_dense_requests_are_counted(folder, monkeypatch):
    shrink_prefill(monkeypatch)
    with engine(folder, PREFILLING) as served, sfi_compile.report() as report:
        served.answer(prompt_of(190), 1)
        served.answer(prompt_of(170), 1, prompt_logprobs=1)
        served.answer(prompt_of(20), 2)
        served.answer(prompt_of(3), 1)  # whose step tells the worker of the last one's end
        growth = served.core.engine_core.engine_core.sfi_growth()
    assert growth["reads prefill"] / growth["dense_reads prefill"] == pytest.approx(report.prefill_read_share)
    assert report.prefill_read_share < 0.95 and growth["reads decode"] == growth["dense_reads decode"] > 0
    dense = {name: count for name, count in growth.items() if name.startswith("dense_requests")}
    assert dense.pop("dense_requests prefill short") in (1, 2)
    assert dense == {"dense_requests prefill prompt_logprobs": 1, "dense_requests decode short": 1}


def test_a_server_shows_its_shares_and_dense_requests_on_metrics(folder):
    import openai

    prepare_environment()
    with running([folder, *flags_of(ENGINE | SAMPLED)], SFI_SERVE) as server, client_of(server) as client:
        sampled, first = completed(client, prompt := prompt_of(190), 5), metrics_of(server)
        dense = completed(client, prompt, 3, vllm_xargs={"sfi": "dense"})
        with pytest.raises(openai.BadRequestError, match="must be 'dense' or 'default', not 'dens'"):
            completed(client, prompt, 3, vllm_xargs={"sfi": "dens"})
        completed(client, prompt_of(9), 2)
        last = metrics_of(server)
    expected, report = generated(folder, prompt, 5, SAMPLED)
    assert_same(sampled, expected)
    assert_same(dense, forced(folder, prompt, dense))
    share = first["sfi:reads_total", "decode"] / first["sfi:dense_reads_total", "decode"]
    assert share == pytest.approx(report.bytes_read_share) and 0.5 < first["sfi:read_share", "decode"] < 0.9
    assert {key[1:]: count for key, count in last.items() if key[0] == "sfi:dense_requests_total"} == {
        ("prefill", "off"): 2, ("prefill", "requested"): 1, ("decode", "requested"): 1, ("decode", "short"): 1,
    }  # fmt: skip
    assert last["sfi:read_share", "decode"] == 1


class Pool(TorchDispatchMode):
    """Stands in for vLLM's allocator, which a CPU lacks. It notes the memory that is allocated in it."""

    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
            self.addresses.add(result.untyped_storage().data_ptr())
        return result

    @contextlib.contextmanager
    def use_memory_pool(self, tag):
        assert tag == "runtime"  # which vLLM keeps on the host while it sleeps
        with self:
            yield


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "k6v6", "block_size": 128}], ids=["plain", "k6v6"])
def test_our_state_sleeps_and_new_weights_wake_as_in_a_new_server(tmp_path, monkeypatch, settings):
    prepare_environment()
    from sfi_compile.integrations.vllm import private
    from sfi_compile.integrations.vllm.backend import layers_in

    shrink_prefill(monkeypatch)
    old, new = (save_checkpoint(tmp_path / name, 512, "qwen3", head_dim=64) for name in ("old", "new"))
    weights = {name: each.flip(0) for name, each in load_file(f"{new}/model.safetensors").items()}
    prompt, settings = prompt_of(190), settings | {"max_num_batched_tokens": 256}
    with engine(new, PREFILLING, **settings) as served:
        served.core.apply_model(lambda model: model.load_weights(weights.items()))
        expected = served.answer(prompt, 4)
    if DEVICE.type != "cuda":
        monkeypatch.setattr(private, "get_mem_allocator_instance", lambda pool=Pool(): pool)  # noqa: B008
    with engine(old, PREFILLING, **settings, enable_sleep_mode=True, enable_cumem_allocator=True) as served:
        before, layers = served.answer(prompt, 4, salt="same"), layers_in(served.core.vllm_config)
        states = [each for state in (*layers.states, *layers.turn_states) for each in (*state.lasting, *state.scratch)]
        own = [each for each in states if each.dtype != torch.int64]  # which leaves out the process's counters
        own += layers.coded.edges.values() if layers.coded else ()
        served.core.sleep(level=2)
        pool = private.get_mem_allocator_instance()
        if DEVICE.type == "cuda":
            asleep = [range(at, at + each.handle[1]) for at, each in pool.pointer_to_data.items() if each.is_asleep]
            assert all(any(each.data_ptr() in span for span in asleep) for each in own)
        else:
            assert {each.untyped_storage().data_ptr() for each in own} <= pool.addresses
        served.core.wake_up()
        served.core.apply_model(lambda model: model.load_weights(weights.items()))
        after = served.answer(prompt, 4, salt="same")
    assert_same(after, expected, 0)
    assert len(own) > 15 and gap(before, after) > 0.05 and not after.cached
