"""Those of transformers' loops that have no step for SFI must say so, the same way at any load."""

import copy

import pytest
import torch
import transformers
from decoding import PAPER, assert_close, random_tokens, sfi_options, tiny_model
from ways_in import GREEDY, compile_config, compiled_forward, in_place, wrapper

import sfi_compile
from sfi_compile import SFIWarning

# These prompts are short, so it takes the paper's small budget for a step on SFI to show in the logits.


def batching(**more):
    return transformers.ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=128, use_cuda_graph=False, return_logprobs=True, **more
    )


def generate_batch(model, prompts, **more):
    if torch.__version__ < "2.14" and not torch.cuda.is_available():
        pytest.skip("without a GPU, this torch crashes once a thread that has compiled ends")
    config = transformers.GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1, pad_token_id=0)
    outputs = model.generate_batch(prompts, config, batching(**more), progress_bar=False).values()
    # Older transformers fail each request instead of raising.
    for error in filter(None, (each.error for each in outputs)):
        raise RuntimeError(error)
    return torch.tensor([each.logprobs for each in sorted(outputs, key=lambda each: each.prompt_ids)])


def batch_on_wrapper(model, prompts, options):
    return generate_batch(torch.compile(model, backend="sfi", options=options), prompts)


def batch_in_place(model, prompts, options):
    model.compile(backend="sfi", options=options)
    return generate_batch(model, prompts)


def batch_through_compile_config(model, prompts, options):
    config = compile_config(backend="sfi", mode=None, options=options)
    return generate_batch(model, prompts, varlen_compile_config=config)


WAYS_TO_BATCH = [batch_on_wrapper, batch_in_place, batch_through_compile_config]


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("way_in", WAYS_TO_BATCH)
@pytest.mark.slow
def test_continuous_batching_is_dense_with_a_warning(way_in, requests):
    model, prompts = tiny_model(), random_tokens(requests, 40).tolist()
    dense = generate_batch(copy.deepcopy(model), prompts)
    with pytest.warns(SFIWarning, match="Continuous batching"), sfi_compile.report() as report:
        assert_close(way_in(model, prompts, sfi_options(**PAPER)), dense)
    assert dense.shape == (requests, 8)
    assert report.steps == 0 and "Continuous batching" in str(report.skipped)


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize("way_in", WAYS_TO_BATCH)
def test_continuous_batching_raises_under_strict(way_in, requests):
    with pytest.raises(RuntimeError, match="Continuous batching"):
        way_in(tiny_model(), random_tokens(requests, 40).tolist(), sfi_options(strict=True))


@pytest.mark.parametrize("way_in", [wrapper, in_place, compiled_forward])
@pytest.mark.parametrize(
    ("keywords", "reason"), [({"use_cache": False}, "use_cache=False"), ({"prompt_lookup_num_tokens": 3}, "Assisted")]
)
@pytest.mark.slow
def test_a_generate_without_one_token_steps_warns_or_raises(way_in, keywords, reason):
    model, prompt, keywords = tiny_model(), random_tokens(1, 10).repeat(1, 4), GREEDY | keywords | {"max_new_tokens": 4}
    dense = torch.stack(model.generate(prompt, **keywords).logits)
    with pytest.raises(RuntimeError, match=reason):
        way_in(copy.deepcopy(model), sfi_options(strict=True))(prompt, **keywords)
    with pytest.warns(SFIWarning, match=reason), sfi_compile.report() as report:
        assert_close(torch.stack(way_in(model, sfi_options(**PAPER))(prompt, **keywords).logits), dense)
    assert reason in report.skipped["model"] and report.kv_read_share == 1
