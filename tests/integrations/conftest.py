import logging

import pytest
import torch
from decoding import save_checkpoint


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return save_checkpoint(tmp_path_factory.mktemp("model"), 512, "qwen3")


@pytest.fixture
def logged():
    """SFI's lines in vLLM's log."""
    lines = []

    def keep(record):
        lines.append(record.getMessage())
        return True

    logging.getLogger("vllm.sfi").addFilter(keep)  # vLLM would reset a handler
    yield lines
    logging.getLogger("vllm.sfi").removeFilter(keep)
