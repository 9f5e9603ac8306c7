"""A server's speed under vLLM's own load generator. All requests of a run are sent at once."""

import uuid
from typing import Any

import numpy as np

from sfi_compile.bench.job import Size, text_rows
from sfi_compile.bench.serving.server import MODEL, Server
from sfi_compile.bench.steps import SAMPLING
from sfi_compile.instruments import generate_load

_ROUNDING = 32  # tokens of the cache that a request may hold but not use


def measure(server: Server, size: Size, ids: list[int], steps: int) -> dict[str, Any]:
    """A row of results, for as many of the size's requests as fit in the cache together."""
    new_tokens = size.new_tokens or steps
    if not (batch := min(size.batch, server.capacity // (size.context + new_tokens + _ROUNDING))):
        raise ValueError(f"No request of {size} fits in a cache of {server.capacity:,} tokens.")
    prompts = text_rows(ids, batch, size.context).tolist()
    salt = uuid.uuid4().hex
    server.shares()
    row = {"requests": batch, "new_tokens": new_tokens, "whole": _run(server, prompts, new_tokens, salt)}
    if not size.new_tokens:
        # Now the prompts are in the prefix cache, so all requests decode together from the start.
        server.shares()
        row["decode"] = _run(server, prompts, new_tokens, salt)
    return row | server.shares()


def _run(server: Server, prompts: list[list[int]], new_tokens: int, salt: str) -> dict[str, float]:
    body = {name: value for name, value in SAMPLING.items() if name != "do_sample"} | {"cache_salt": salt}
    result = generate_load(server.url, MODEL, prompts, new_tokens, body)
    if result["total_output_tokens"] != len(prompts) * new_tokens:
        raise server.failure(f"failed {result['failed']} of {len(prompts)} requests")
    decoding = np.subtract(result["latencies"], result["ttfts"]) / (new_tokens - 1)
    median, slow = np.percentile(np.concatenate(result["itls"]), [50, 99]) * 1000
    figures = {
        "seconds": result["duration"],
        "tokens_per_second": result["output_throughput"],
        "decode_tokens_per_second": len(prompts) / np.median(decoding),
        "median_first_token_milliseconds": np.median(result["ttfts"]) * 1000,
        "median_token_milliseconds": median,
        "p99_token_milliseconds": slow,
    }
    return {name: float(value) for name, value in figures.items()}
