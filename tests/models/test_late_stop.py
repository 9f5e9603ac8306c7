"""The one-liner learns of its end a step late, and gives what it would have given on time."""

import pytest
import torch
import transformers
from decoding import PROMPT, SMALL, assert_differs, compile_sfi, random_tokens, tiny_model
from generating import FULL, Recorder
from kernel_rig import DEVICE
from naive.following import slow

import sfi_compile
from sfi_compile.models.config import cache_argument
from sfi_compile.models.hf_generate import late_stop


@pytest.fixture(autouse=True)
def on_any_device(monkeypatch):
    monkeypatch.setattr(late_stop, "DEVICES", (DEVICE.type,))
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch, "Event", Done)


class Done(dict):
    record = synchronize = staticmethod(lambda: None)


@pytest.mark.parametrize("options", [slow({}), SMALL], ids=["read whole", "cut"])
def test_the_extra_step_shows_in_neither_the_result_nor_the_stream_nor_the_cache(options):
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    compiled, on_time = compile_sfi(model, **options), {"logits_processor": [lambda ids, scores: scores]}
    end = int(compiled.generate(prompt, max_new_tokens=5, **on_time)[0, -1])

    def turns(generator, **settings):
        cache, streamer = {cache_argument(model): transformers.StaticCache(model.config, 2 * PROMPT + 48)}, Recorder()
        with sfi_compile.report() as report:
            first = generator.generate(
                prompt, max_new_tokens=12, eos_token_id=end, streamer=streamer, **cache, **FULL, **settings
            )
        longer = torch.cat([first.sequences, prompt], 1)
        second = generator.generate(longer, max_new_tokens=5, **cache, **FULL, **settings)
        return torch.stack(first.logits + second.logits), streamer.calls, report.steps - (len(first.logits) - 1)

    late, punctual, dense = turns(compiled), turns(compiled, **on_time), turns(model)
    expected = punctual if options else dense
    torch.testing.assert_close(late[0], expected[0], rtol=0, atol=1e-4)
    assert late[1] == expected[1] and (late[2], punctual[2]) == (1, 0)
    if options:
        assert_differs(late[0][:5], dense[0][:5])
