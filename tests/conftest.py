import gc
import importlib.util
import itertools
import logging
import os

import pytest
import torch
from interpreting import use_the_interpreter

if not torch.cuda.is_available():
    use_the_interpreter()

# The test processes, and those that they start, share the cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# A log handler that outlives its test's stderr would print the call stack, where a later test finds its own words.
logging.raiseExceptions = False

pytest.register_assert_rewrite("own_decoder", "kernel_rig", "generating")


def pytest_configure(config):
    # A test that runs dense by accident must fail. In pyproject.toml this would import Triton too early.
    config.addinivalue_line("filterwarnings", "error::sfi_compile.SFIWarning")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Starts the long tests first. A worker always holds its next test, so a short one follows each."""
    long = [item for item in items if item.get_closest_marker("compiles_long")]
    pairs = itertools.zip_longest(long, [item for item in items if item not in long])
    items[:] = [item for pair in pairs for item in pair if item]


def pytest_collection_finish():
    gc.freeze()  # or every collection walks all of torch and transformers
    gc.set_threshold(100_000)  # tracing makes many objects, and little garbage


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report what is frozen as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM")


@pytest.fixture(autouse=True)
def clean_slate():
    torch.compiler.reset()
    # Each compile ends in a collection, which would walk all that earlier tests left. A frozen cycle is never freed,
    # which a GPU's memory cannot afford.
    if not torch.cuda.is_available():
        gc.collect()
        gc.freeze()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def checkpoint(tmp_path):
    """A tiny model with one token a character."""
    from decoding import save_checkpoint

    return save_checkpoint(tmp_path / "model", positions=1000)


@pytest.fixture
def replays(monkeypatch):
    """Grows by one at each replay of any CUDA graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (seen.append(None), replay(graph))[1])
    return seen


@pytest.fixture
def fed_in_prefill(monkeypatch):
    """The shape of each chunk."""
    from sfi_compile.decode.prefill import feed

    shapes, original = [], feed.Prefill._pass

    def note(prefill, prompts, rows, start, stops, *how):
        shapes.append((len(stops), max(stops) - start))
        return original(prefill, prompts, rows, start, stops, *how)

    monkeypatch.setattr(feed.Prefill, "_pass", note)
    return shapes


@pytest.fixture
def changed_objects(monkeypatch):
    """For each graph that the loop compiles, the Python objects that it changes."""
    from sfi_compile.decode.engine import forward

    seen, find = [], forward.changed_objects
    monkeypatch.setattr(forward, "changed_objects", lambda: (seen.append(find()), seen[-1])[1])
    return seen


@pytest.fixture
def rounds(monkeypatch):
    from drafting import record_rounds

    return record_rounds(monkeypatch)


@pytest.fixture
def costs_of_a_gpu(monkeypatch):
    """For shared prefixes, but for a sampled layer's latency, beside which all of a tiny model's reads are small."""
    from sfi_compile.decode.speculative.costs import GPU

    monkeypatch.setattr("sfi_compile.decode.engine.prefixes.machine_of", lambda device: GPU._replace(latency=0))


@pytest.fixture
def rows_apart(monkeypatch):
    """Each row runs its method, where a GPU would read a shared prefix densely."""
    monkeypatch.setattr("sfi_compile.decode.engine.prefixes.Prefixes.pay", lambda *_: False)
