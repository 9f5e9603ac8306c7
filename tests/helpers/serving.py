"""Real vLLM on tiny models: under CUDA graphs with a GPU, and through `cpu_platform/` without one."""

import contextlib
import functools
import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from decoding import VOCABULARY
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.bench.serving.server import MODEL

# Rows of up to 4 + 128 + 3 · 8 positions are read whole.
SAMPLED, WHOLE = {"selected": 8, "recent": 128}, 156
DENSE = {"extra_args": {"sfi": "dense"}}  # of a request
PAPER = {"preset": "paper", "sink": 2, "recent": 6, "selected": 12, "max_interval": 8, "min_interval": 2}
SFI_SERVE = [sys.executable, "-m", "sfi_compile.cli", "serve"]
ENGINE = {
    "dtype": "float32",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "block_size": 16,
    "kv_cache_memory_bytes": 2**22,
    "max_logprobs": VOCABULARY,
    "kernel_config": {"enable_jit_warmup": False},
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY" if DEVICE.type == "cuda" else "NONE"},
}


@functools.cache
def prepare_environment():
    """For this process and those that it starts, before vLLM is imported."""
    os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", VLLM_USE_FLASHINFER_SAMPLER="0")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", TRITON_F32_DEFAULT="ieee")
    os.environ.update(VLLM_NIXL_SIDE_CHANNEL_HOST="127.0.0.1", UCX_NET_DEVICES="lo")
    if DEVICE.type != "cuda":
        folders = [str(Path(__file__).parent), str(Path(__file__).parent / "cpu_platform")]
        sys.path += folders
        path = os.pathsep.join([*folders, *filter(None, [os.environ.get("PYTHONPATH")])])
        os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_CPU_OMP_THREADS_BIND="nobind", PYTHONPATH=path)


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: torch.Tensor  # [tokens, vocabulary]
    cached: int = 0
    offer: dict | None = None  # of its pages, to a decode server


class Engine:
    """`vllm.LLM`, stepped by hand."""

    def __init__(self, llm):
        self.core, self.answers, self._count = llm.llm_engine, {}, 0

    @property
    def worker(self):
        return self.core.engine_core.engine_core.model_executor.driver_worker

    def add(self, prompt, tokens, salt=None, lora=None, image=None, **sampling):
        """Only requests with the same `salt` share a prefix."""
        from vllm import SamplingParams

        self._count += 1
        name, sampling = str(self._count), {"temperature": 0, "logprobs": VOCABULARY, "detokenize": False} | sampling
        request = {"prompt_token_ids": prompt, "cache_salt": salt or name}
        request |= {"multi_modal_data": {"image": image}} if image else {}
        self.core.add_request(name, request, SamplingParams(max_tokens=tokens, **sampling), lora_request=lora)
        return name

    def step(self):
        for output in self.core.step():
            steps = output.outputs[0].logprobs
            logprobs = torch.tensor([[step[token].logprob for token in range(VOCABULARY)] for step in steps])
            self.answers[output.request_id] = Answer(
                list(output.outputs[0].token_ids), logprobs, output.num_cached_tokens, output.kv_transfer_params
            )

    def step_until(self, name, tokens):
        while name not in self.answers or len(self.answers[name].tokens) < tokens:
            self.step()

    def finish(self, *names):
        while self.core.has_unfinished_requests():
            self.step()
        return [self.answers[name] for name in names]

    def answer(self, prompt, tokens, **keywords):
        return self.finish(self.add(prompt, tokens, **keywords))[0]


def _heap_kept_frozen():
    """vLLM would thaw what conftest.py froze, and then walk all of it several times an engine."""
    if DEVICE.type == "cuda":
        return contextlib.nullcontext()
    return mock.patch.multiple(gc, freeze=mock.DEFAULT, unfreeze=mock.DEFAULT)


@contextlib.contextmanager
def engine(folder, options=None, **settings):
    """With no `options`, vLLM's own attention."""
    prepare_environment()
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that `sfi_compile.report` sees it
    try:
        from vllm import LLM

        chosen = {} if options is None else {"attention_backend": "SFI", "additional_config": {"sfi": options}}
        with _heap_kept_frozen():
            llm = LLM(folder, **ENGINE | chosen | settings)
    finally:
        del os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"]
    try:
        yield Engine(llm)
    finally:
        # vLLM's shutdown would call what only the torch of its pin has.
        with contextlib.suppress(AttributeError), _heap_kept_frozen():
            llm.llm_engine.engine_core.shutdown()
        gc.collect()


def prompt_of(length, seed=0):
    return torch.randint(VOCABULARY, (length,), generator=torch.Generator().manual_seed(seed + length)).tolist()


def generated(folder, prompt, tokens, options, cache_dtype="model"):
    """The answer of `sfi_compile.generate`, and its report."""
    model, ids = _loaded(folder), torch.tensor([prompt], device=DEVICE)
    with sfi_compile.report() as report:
        output = sfi_compile.generate(
            model, ids, torch.ones_like(ids), options=options | {"compiler": "eager", "tokenizer": folder},
            max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, cache_dtype=cache_dtype,
        )  # fmt: skip
    return Answer(output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1).cpu()), report


@functools.cache
def _loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).to(DEVICE)


def forced(folder, prompt, answer):
    """What transformers' own attention gives for the same tokens."""
    logits = _loaded(folder)(torch.tensor([prompt + answer.tokens[:-1]], device=DEVICE)).logits
    return Answer(answer.tokens, logits[0, len(prompt) - 1 :].log_softmax(-1).detach().cpu())


def gap(one, other):
    return (one.logprobs - other.logprobs).abs().max()


def assert_same(actual, expected, tolerance=5e-4):
    assert actual.tokens == expected.tokens
    torch.testing.assert_close(actual.logprobs, expected.logprobs, rtol=0, atol=tolerance)


def flags_of(settings):
    pairs = ((name.replace("_", "-"), value) for name, value in settings.items())
    return [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in pairs]


def client_of(server):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=http)


def completed(client, prompt, tokens, **extra):
    extra["return_tokens_as_token_ids"] = True
    request = {"model": MODEL, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "logprobs": VOCABULARY}
    reply = client.completions.create(**request, extra_body=extra)
    logprobs, offer = reply.choices[0].logprobs, getattr(reply, "kv_transfer_params", None)
    steps = [[step[f"token_id:{token}"] for token in range(VOCABULARY)] for step in logprobs.top_logprobs]
    return Answer([int(token.removeprefix("token_id:")) for token in logprobs.tokens], torch.tensor(steps), offer=offer)


def metrics_of(server):
    """SFI's samples on /metrics, by their name, phase and any reason."""
    from prometheus_client.parser import text_string_to_metric_families

    time.sleep(2)  # for the next of vLLM's log intervals
    samples = [each for family in text_string_to_metric_families(server.get("/metrics")) for each in family.samples]
    own = [each for each in samples if each.name.startswith("sfi:") and not each.name.endswith("_created")]
    assert all(each.labels["model_name"] == MODEL for each in own)
    return {(each.name, *filter(None, map(each.labels.get, ("phase", "reason")))): each.value for each in own}
