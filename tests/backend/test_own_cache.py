"""The cache of `sfi_compile.generate`, given to a model."""

import pytest
import torch
from decoding import PROMPT, SMALL, assert_close, assert_sampled, compile_sfi, random_tokens, sfi_options, tiny_model
from generating import Recorder, generate

import sfi_compile


def test_it_is_refused_with_advice_and_left_whole():
    model, prompt, streamer = tiny_model(), random_tokens(1, PROMPT), Recorder()
    cache, token = generate(model, prompt, None, 0, SMALL).cache, prompt[:, -1:].clone()
    compiled, in_place, before = compile_sfi(model, **SMALL), tiny_model(), dict(vars(cache))
    in_place.compile(backend="sfi", options=sfi_options())
    compiled.generate(prompt[:, :9], max_new_tokens=2)  # so that there is a graph to mistake
    for call in [
        lambda: compiled.generate(prompt, max_new_tokens=2, past_key_values=cache, streamer=streamer),
        lambda: compiled.generate(prompt, max_new_tokens=2, cache=cache),
        lambda: compiled(token, past_key_values=cache),
        lambda: compiled(token, None, None, cache),
        lambda: compile_sfi(model.forward)(token, past_key_values=cache),
        lambda: in_place(token, past_key_values=cache),
        lambda: model.generate(prompt, max_new_tokens=2, past_key_values=cache),
        lambda: model(token, past_key_values=cache),
    ]:
        with pytest.raises(ValueError, match=r"Go on with sfi_compile.generate\(model, ids, cache=cache\)"):
            call()
    assert streamer.calls == ["end"]
    assert vars(cache).keys() - {"_is_user_defined"} == before.keys()  # transformers' own mark
    assert all(vars(cache)[name] is each for name, each in before.items())
    with sfi_compile.report() as report:
        output = generate(compiled, prompt, None, 4, SMALL, cache=cache)
    assert_sampled(report)
    assert output.reused_tokens == (PROMPT - 1,)
    assert_close(output.logits[0], model(prompt).logits[:, -1])
    assert torch.equal(
        compiled.generate(prompt[:, :9], max_new_tokens=2), model.generate(prompt[:, :9], max_new_tokens=2)
    )
