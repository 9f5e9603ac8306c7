"""The one-liner learns of its end a step late, and gives what it would have given on time."""

import pytest
import torch
import transformers
from decoding import compile_sfi, random_tokens, tiny_model
from generating import FULL, Recorder
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.models import late_stop
from sfi_compile.models.config import cache_argument


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(late_stop, "DEVICES", (DEVICE.type,))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "Event", Done)


class Done(dict):
    record = synchronize = staticmethod(lambda: None)


def test_the_extra_step_shows_in_neither_the_result_nor_the_stream_nor_the_cache():
    model, prompt = tiny_model(), random_tokens(1, 20)
    compiled, end = compile_sfi(model), int(model.generate(prompt, max_new_tokens=5)[0, -1])

    def turns(generator, **settings):
        cache, streamer = {cache_argument(model): transformers.StaticCache(model.config, 64)}, Recorder()
        with sfi_compile.report() as report:
            first = generator.generate(
                prompt, max_new_tokens=12, eos_token_id=end, streamer=streamer, **cache, **FULL, **settings
            )
        second = generator.generate(torch.cat([first.sequences, prompt], 1), max_new_tokens=3, **cache, **FULL)
        return torch.stack(first.logits + second.logits), streamer.calls, report.steps - (len(first.logits) - 1)

    ours, theirs = turns(compiled), turns(model)
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=1e-4)
    assert ours[1] == theirs[1] and ours[2] == 1
    assert turns(compiled, logits_processor=[lambda ids, scores: scores])[2] == 0
