"""The one-liner's shortcut for a decode step's mask."""

import pytest
import torch
from decoding import compile_sfi, left_padding, random_tokens, tiny_model
from transformers import masking_utils

from sfi_compile import SFIWarning


def masks_seen(generate, model):
    seen = []

    def note(module, args, keywords):
        masks = keywords["attention_mask"]
        seen.append(dict(masks) if isinstance(masks, dict) else {"only": masks})

    prompt = random_tokens(2, 12)
    with model.register_forward_pre_hook(note, with_kwargs=True), torch.compiler.set_stance("force_eager"):
        generate(prompt, attention_mask=left_padding(prompt, 0, 5), max_new_tokens=9, cache_implementation="static")
    return seen[1:]


@pytest.mark.parametrize(
    ("family", "overrides", "built"),
    [
        ("llama", {}, 2),
        ("qwen3", {}, 2),
        # The window is still wider than the sequence at the first step, and binds later.
        ("mistral", {"sliding_window": 15}, 0),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 15, "max_window_layers": 1}, 0),
    ],
)
def test_every_step_gets_the_mask_that_transformers_would_make(family, overrides, built, monkeypatch):
    model, calls, create = tiny_model(family, **overrides), [], masking_utils.create_masks_for_generate
    expected = masks_seen(model.generate, model)
    monkeypatch.setattr(masking_utils, "create_masks_for_generate", lambda **each: calls.append(0) or create(**each))
    with pytest.warns(SFIWarning, match="no compiled graph"):  # masks_seen turns compiling off
        torch.testing.assert_close(masks_seen(compile_sfi(model).generate, model), expected)
    assert len(expected) == 8 and len(calls) == built
    assert not hasattr(model, "create_masks_for_generate")
