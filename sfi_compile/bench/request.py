"""A request's costs under each policy, for the verdict of `sfi eval`: its first token, later ones, and its memory."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from sfi_compile import Config
from sfi_compile.bench import timing
from sfi_compile.bench.job import text_rows
from sfi_compile.config import MODEL_DTYPE
from sfi_compile.evaluation.policies import DENSE, Policy
from sfi_compile.evaluation.readers import BackendReader, Readers, spare_bytes
from sfi_compile.evaluation.verdict import PAYS
from sfi_compile.instruments import Hooks, OwnLoop, Settings, check_memory, most_read_whole, sampled_prefill
from sfi_compile.models.config import position_limit

_GPU_BATCH = 4
_GPU_STEPS, _CPU_STEPS = 128, 32
_GPU_REQUESTS = 3
_Reader = OwnLoop | BackendReader


def check_batch(readers: Readers, context: int, batch: int) -> None:
    """Raises before the scoring, so that a batch that can never fit does not cost a whole run."""
    size = batch * readers.row_bytes(context) + sum(each.nbytes for each in readers.model.parameters())
    check_memory(f"The model with a --batch of {batch:,} × {context:,} positions", size, readers.model.device)


def measure(
    readers: Readers,
    policies: Sequence[Policy],
    ids: list[int],
    context: int,
    batch: int | None,
    cache_dtype: str | None = None,
) -> dict[str, Any]:
    """Times steps on the text `ids`, at the context and then at half of it, for as long as any policy pays."""
    model = readers.model
    on_gpu = model.device.type == "cuda"
    steps = _GPU_STEPS if on_gpu else _CPU_STEPS
    room = steps + timing.SPARE_POSITIONS
    context = max(min(context, (position_limit(model.config) or 2**62) - room), 1)
    fitting = max(spare_bytes(model.device) // max(readers.row_bytes(context + room), 1), 1)
    batch = 1 if readers.refusal else batch or min(_GPU_BATCH if on_gpu else 1, fitting)
    tokens = text_rows(ids, batch, context + room)

    configs: list[Any] = [None, *(policy.decoding for policy in policies)]
    rows: list[dict[str, Any]] = [policy.label | {"milliseconds": []} for policy in (Policy(DENSE), *policies)]
    contexts, by_dtype = [context], defaultdict(list)
    for row, config in zip(rows, configs, strict=True):
        by_dtype[readers.cache_dtype_for(config, cache_dtype) if config else MODEL_DTYPE].append((row, config))
    while True:
        text = tokens[:, contexts[-1] :].to(model.device)
        for dtype, own in by_dtype.items():
            reader = readers.plain(dtype)
            reader.resume(tokens[:, : contexts[-1]].tolist(), room)
            for row, config in own:
                row["milliseconds"].append(_time_steps(reader, text, config, steps, readers.compiler))
                row.setdefault("cache_bytes", _cache_bytes(reader, config, batch))
        dense, *others = (row["milliseconds"][-1] for row in rows)
        if dense < PAYS * min(others) or contexts[-1] // 2 <= min(map(most_read_whole, configs[1:])):
            break
        contexts.append(contexts[-1] // 2)

    for dtype, row, config in ((dtype, *each) for dtype, own in by_dtype.items() for each in own):
        reader = readers.plain(dtype)
        request = partial(_first_token, reader, tokens[0, :context].tolist(), config, model)
        seconds = [timing.wall_seconds(request, model.device) for _ in range(_GPU_REQUESTS if on_gpu else 1)]
        row["first_token_seconds"] = statistics.median(seconds)
    baseline = "the dense preset" if readers.refusal else "tuned dense"
    return {"batch": batch, "contexts": contexts, "timed_steps": steps, "baseline": baseline, "policies": rows}


def _time_steps(reader: _Reader, text: Tensor, config: Config | None, steps: int, compiler: str) -> float:
    if isinstance(reader, OwnLoop):
        if config is None:
            return timing.time_tuned_dense(reader, text, min(steps, timing.DENSE_STEPS))["milliseconds"]
        return timing.time_own_loop(reader, text, config, steps)["milliseconds"]
    pacer = timing.Pacer(steps, text.device)
    with reader.steps(config or Config(preset="dense", compiler=compiler)) as step:
        for token in text[0, : steps + timing.SPARE_POSITIONS - 1].tolist():
            pacer.before_step()
            step([token])
    return pacer.timing["milliseconds"]


def _cache_bytes(reader: _Reader, config: Config | None, batch: int) -> int | None:
    """A row's K and V, with the sketch and state of the last run. The backend's state cannot be seen from here."""
    if not isinstance(reader, OwnLoop):
        return None
    return round(reader.kv_bytes * (1 + (reader.state_share if config else 0)) / batch)


def _first_token(reader: _Reader, prompt: list[int], config: Config | None, model: Any) -> None:
    reader.prefill([prompt], 1, config and sampled_prefill(config, model, len(prompt)))
    if isinstance(reader, OwnLoop):  # which makes the sketch before the first token
        list(reader.decode(config or reader.dense, Settings(max_new_tokens=1), Hooks()))
