import os

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


# The test processes share the cores.
torch.set_num_threads(1)


def pytest_configure(config):
    # A test that runs dense by accident must fail. In pyproject.toml this would import Triton too early.
    config.addinivalue_line("filterwarnings", "error::sfi_compile.SFIWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def clean_slate():
    torch.compiler.reset()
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
