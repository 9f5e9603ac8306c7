"""`sfi_compile.generate` as transformers' `custom_generate`, and so in a pipeline."""

import copy
import functools
import inspect
import pickle
import threading
import warnings

import pytest
import torch
import transformers
from decoding import (
    PROMPT,
    SMALL,
    assert_close,
    assert_differs,
    assert_sampled,
    character_tokenizer,
    left_padding,
    random_tokens,
    sfi_options,
    tiny_model,
)
from generating import FULL, SAMPLED, Recorder, generate, lora
from kernel_rig import DEVICE
from shrinking import tiny

import sfi_compile
from sfi_compile.decode.engine import drivers

OURS = {"custom_generate": sfi_compile.generate, "options": sfi_options(**SMALL)}


def through_transformers(model, ids, mask=None, new=6, **settings):
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=new, **OURS | FULL | settings)


def assert_same(ours, direct):
    assert torch.equal(ours.sequences, direct.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(direct.logits))


@pytest.fixture
def overlapped(monkeypatch):
    """Fails a call that takes the synchronous loop."""
    monkeypatch.setattr(drivers, "run_synchronously", lambda *_: pytest.fail("The host chose the tokens."))


@pytest.mark.usefixtures("rows_apart")
def test_a_usual_call_is_the_direct_one_in_the_overlapped_loop(overlapped, fed_in_prefill):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    mask = left_padding(prompt, 0, 9)
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=5, pad_token_id=0)
    for settings in [
        {},
        {"repetition_penalty": None, "min_new_tokens": 3, "max_time": 600.0},
        SAMPLED | {"temperature": 0.7, "top_k": 20, "num_return_sequences": 2},
        SAMPLED | {"seed": [1, 2], "temperature": [0.5, 2.0], "prefill_chunk_size": 100, "progress": False},
        {"generation_config": transformers.GenerationConfig(do_sample=True, temperature=3.0), "seed": 1},
    ]:
        direct, chunks = generate(model, prompt, mask, 6, SMALL, **settings), list(fed_in_prefill)
        with sfi_compile.report() as report, warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert_same(through_transformers(model, prompt, mask, **settings), direct)
        assert_sampled(report)
        assert fed_in_prefill == chunks * 2, "each prompt is fed once, however many sequences it gives"
        fed_in_prefill.clear()


def test_every_way_to_give_the_prompt_and_the_length():
    model, prompt = tiny_model(bos_token_id=3), random_tokens(2, 20)
    for args, settings in [
        ((prompt,), {}),
        ((prompt, transformers.GenerationConfig(max_new_tokens=3)), {}),
        ((), {"inputs": prompt, "max_length": 24}),
        ((), {"inputs_embeds": model.get_input_embeddings()(prompt), "max_new_tokens": 3}),
        ((), {"max_new_tokens": 3}),
    ]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Using the model-agnostic default")
            ours, theirs = (model.generate(*args, **settings, **FULL, **more) for more in (OURS, {}))
        assert torch.equal(ours.sequences, theirs.sequences)
        assert_close(ours.logits, theirs.logits)
    assert torch.equal(model.generate(prompt, max_new_tokens=3, **OURS), model.generate(prompt, max_new_tokens=3))


def test_the_users_processors_criteria_stop_strings_and_streamer_act_once():
    model, prompt, tokenizer = tiny_model(), random_tokens(2, 30), character_tokenizer()

    def run(**settings):
        seen, streamer = [], Recorder()

        def process(ids, scores):
            seen.append(("processor", ids.tolist()))
            return scores + torch.arange(scores.shape[1], device=DEVICE).sin()

        def stops(ids, scores, **others):
            seen.append(("criterion", ids.tolist()))
            return torch.tensor([False, ids.shape[1] >= 39], device=DEVICE)

        own = {"logits_processor": [process], "stopping_criteria": [stops], "streamer": streamer}
        usual = {"max_new_tokens": 12, "repetition_penalty": 1.3, "eos_token_id": 999, "pad_token_id": 95}
        return model.generate(prompt, **own, **usual, **FULL, output_scores=True, **settings), seen, streamer.calls

    free = run()[0].sequences
    strings = {"stop_strings": [tokenizer.decode(free[0, 33:35])]}
    for settings in (strings, {"generation_config": transformers.GenerationConfig(**strings)}):
        (ours, *ours_saw), (theirs, *theirs_saw) = (run(tokenizer=tokenizer, **settings, **each) for each in (OURS, {}))
        assert ours_saw == theirs_saw and ours.sequences.shape[1] == 39 and ours.sequences[0, -1] == 95
        assert_close(ours.scores[:5], theirs.scores[:5])


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_our_own_keywords_and_our_cache(name):
    model, prompt = tiny_model(), random_tokens(2, PROMPT)
    cache = through_transformers(model, prompt, new=0, cache_dtype="k8v6").cache
    direct = generate(model, prompt, None, [3, 2], SMALL, cache=copy.copy(cache), pad_token_id=96)
    with sfi_compile.report() as report:
        ours = through_transformers(model, prompt, new=[3, 2], pad_token_id=96, **{name: cache})
    assert_sampled(report)
    assert_same(ours, direct)
    assert ours.cache is cache and cache.dtype == "k8v6" and min(ours.reused_tokens) == PROMPT - 1
    (cancel := threading.Event()).set()
    assert through_transformers(model, prompt, cancel=cancel).cancelled


def test_exact_mode_by_keyword_and_by_a_partial():
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    dense = model.generate(prompt, max_new_tokens=6, **FULL)
    for settings in ({"exact": True}, {"custom_generate": functools.partial(sfi_compile.generate, exact=True)}):
        with sfi_compile.report() as report:
            assert_close(through_transformers(model, prompt, **settings).logits, dense.logits)
        assert report.method == "exact"
    assert_differs(through_transformers(model, prompt).logits[1], dense.logits[1])


def test_a_compiled_model_supplies_its_options():
    model, prompt = tiny_model(), random_tokens(1, PROMPT)
    compiled = torch.compile(model, backend="sfi", options=OURS["options"])
    with sfi_compile.report() as report:
        ours = compiled.generate(prompt, max_new_tokens=6, custom_generate=sfi_compile.generate, **FULL)
    assert_sampled(report)
    assert_same(ours, generate(model, prompt, None, 6, SMALL))


@pytest.mark.parametrize("kind", ["lora", "prompt", "prefix"])
def test_an_adapter_is_not_lost(kind):
    import peft

    tuning = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
    configs = {"lora": lora(), "prompt": peft.PromptTuningConfig(**tuning), "prefix": peft.PrefixTuningConfig(**tuning)}
    model, prompt = peft.get_peft_model(tiny_model(head_dim=16), configs[kind]).eval(), random_tokens(2, PROMPT)
    mask = torch.ones_like(prompt)
    with sfi_compile.report() as report:
        ours = through_transformers(model, prompt, mask)
    assert_sampled(report)
    assert_same(ours, generate(model, prompt, mask, 6, SMALL))
    if kind == "lora":
        with pytest.raises(ValueError, match="adapter_names"):
            through_transformers(model, prompt, mask, adapter_names=["default", "__base__"])


def test_images_are_encoded_once():
    model, ids = tiny("llava", vision={"image_size": 32, "patch_size": 16}), random_tokens(1, PROMPT).clamp(3, 50)
    ids[0, 4:8], pixels, passes = model.config.image_token_id, torch.randn(1, 3, 32, 32).to(DEVICE), []
    direct = generate(model, ids, None, 6, SMALL, pixel_values=pixels)
    model.model.multi_modal_projector.register_forward_hook(lambda *_: passes.append(None))
    with sfi_compile.report() as report:
        assert_same(through_transformers(model, ids, pixel_values=pixels), direct)
    assert_sampled(report)
    assert len(passes) == 1


def test_transformers_holds_no_cache_while_we_run():
    model, prompt, held = tiny_model(), random_tokens(1, 20), []
    model.generation_config.update(cache_implementation="static", prefill_chunk_size=8)

    class Watcher(Recorder):
        def end(self):
            frame = next(each.frame for each in inspect.stack(0) if "model_kwargs" in each.frame.f_locals)
            caches = [each for each in frame.f_locals["model_kwargs"].values() if isinstance(each, transformers.Cache)]
            held.append([layer.keys.nbytes for layer in caches[0].layers if layer.keys is not None])

    ours, theirs = (model.generate(prompt, max_new_tokens=3, streamer=Watcher(), **FULL, **each) for each in (OURS, {}))
    assert_close(ours.logits, theirs.logits)
    assert not held[0] and sum(held[1]) > 0


def test_other_modes_are_refused_and_end_the_streamer():
    model, prompt = tiny_model(), random_tokens(1, 20)
    filled = transformers.DynamicCache(config=model.config)
    model(prompt[:, :10], past_key_values=filled)
    for settings, message in [
        ({"num_beams": 2}, "'num_beams'"),
        ({"assistant_model": tiny_model()}, "'assistant_model'"),
        ({"prompt_lookup_num_tokens": 2}, "'prompt_lookup_num_tokens'"),
        ({"synced_gpus": True}, "'synced_gpus'"),
        ({"position_ids": torch.arange(20, device=DEVICE)[None] + 3}, "'position_ids'"),
        ({"past_key_values": filled}, "not a DynamicCache"),
        ({"preset": "fast"}, "belongs in options"),
        ({"cache_dtyp": "k6v6"}, "Did you mean 'cache_dtype'"),
        ({"custom_generate": lambda *args, options, **named: sfi_compile.generate(*args, **named)}, "partial"),
    ]:
        with pytest.raises(ValueError, match=message):
            through_transformers(model, prompt, streamer=(streamer := Recorder()), **settings)
        assert streamer.calls[1:] == ["end"]
    assert filled.get_seq_length() == 10 and len(filled.layers) == 2


def test_a_direct_call_from_inside_transformers_is_its_own(monkeypatch):
    model, prompt, inner = tiny_model(), random_tokens(1, 20), []
    config = transformers.GenerationConfig(max_new_tokens=2)

    def process(ids, scores):
        inner.append(sfi_compile.generate(model, ids[:, :5], options=sfi_options(), generation_config=config))
        return scores

    model.generate(prompt, max_new_tokens=1, logits_processor=[process])
    assert torch.equal(inner[0], model.generate(prompt[:, :5], max_new_tokens=2))

    def from_a_repository(model, inputs, generation_config, **others):
        return sfi_compile.generate(model, inputs, options=sfi_options(), generation_config=generation_config)

    monkeypatch.setattr(type(model), "load_custom_generate", lambda *_, **__: from_a_repository)
    assert torch.equal(inner[0], model.generate(prompt[:, :5], config, custom_generate="a/name"))
    assert pickle.loads(pickle.dumps(sfi_compile.generate)) is sfi_compile.generate


@pytest.mark.usefixtures("rows_apart")
def test_a_pipeline_takes_strings_chats_and_padded_batches(overlapped):
    model, tokenizer = tiny_model(), character_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "~", "left"
    tokenizer.chat_template = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    texts = [tokenizer.decode(random_tokens(1, length)[0] % 60 + 33) for length in (PROMPT, PROMPT - 9)]
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device=DEVICE, **OURS)

    def direct(inputs, **settings):
        output = generate(model, inputs["input_ids"], inputs["attention_mask"], 6, SMALL, **settings)
        return output, tokenizer.batch_decode(output.sequences[:, -6:], skip_special_tokens=True)

    greedy = {"max_new_tokens": 6, "do_sample": False}
    expected, (answer,) = direct(tokenizer(texts[:1], return_tensors="pt"))
    with sfi_compile.report() as report:
        (record,) = pipe(texts[0], **greedy, **FULL)
    assert_sampled(report)
    assert record["generated_text"] == texts[0] + answer
    assert torch.equal(torch.tensor(record["logits"]), torch.cat(expected.logits).cpu())

    stopped = pipe(texts[0], **greedy, stop_strings=answer[:3], tokenizer=tokenizer, return_full_text=False)
    assert stopped == [{"generated_text": answer[:3]}]

    chat = [{"role": "user", "content": texts[0]}]
    _, (answer,) = direct(tokenizer.apply_chat_template(chat, return_tensors="pt"))
    assert pipe(chat, **greedy)[0]["generated_text"] == [*chat, {"role": "assistant", "content": answer}]

    sampling = {"do_sample": True, "temperature": 2.0, "seed": 3, "num_return_sequences": 2}
    _, answers = direct(tokenizer(texts, padding=True, return_tensors="pt"), **sampling)
    with sfi_compile.report() as report:
        records = pipe(texts, batch_size=2, max_new_tokens=6, return_full_text=False, **sampling)
    assert_sampled(report)
    assert [each["generated_text"] for row in records for each in row] == answers and len(set(answers)) == 4
