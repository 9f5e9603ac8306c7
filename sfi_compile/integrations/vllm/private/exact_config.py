"""Tells vLLM what exact mode needs. Every one of its processes imports this."""

import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from sfi_compile.integrations.vllm.private import Engine


class ExactConfig(SpeculatorConfig):
    speculator_class = "sfi_compile.integrations.vllm.private.speculator.Speculator"

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return spec.custom_method

    @property
    def num_lookahead_tokens(self) -> int:
        return self.num_speculative_tokens


@functools.wraps(_usual := VllmConfig.get_decode_cudagraph_query_lens)
def _query_lens(config: Any, widest: int) -> dict[int, int]:
    """Drafting takes the graphs of one token a row, and verifying takes the narrowest that holds the round's drafts."""
    if not Engine(config).is_exact:
        return _usual(config, widest)
    widths = {1, widest, *(2**power + 1 for power in range(1, widest.bit_length()) if 2**power < widest)}
    return dict.fromkeys(sorted(widths), config.scheduler_config.max_num_seqs)


VllmConfig.get_decode_cudagraph_query_lens = _query_lens
