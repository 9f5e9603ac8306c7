"""Tiny models, and a teacher-forced decode loop that returns every step's logits."""

import tokenizers
import torch
import transformers
from kernel_rig import DEVICE
from naive.paper import NaiveSFI

import sfi_compile

VOCABULARY, LAYERS, KV_HEADS = 96, 2, 2
BOUNDARIES = (1, 2, 3, 4, 5, 6, 7, 8)
FAMILIES = ["llama", "qwen3", "qwen3_moe", "gpt2"]
CACHES = ["static", "dynamic"]
SMALL = {"sink": 2, "recent": 128, "selected": 12}  # the default method, whose recent is at least 128
WHOLE = 2 + 128 + 3 * 12  # positions up to which it reads all of a row
PROMPT = 250  # well past that, and the seventh step crosses the edge of a block of the sketch
PAPER = {"preset": "paper", "sink": 2, "recent": 6, "selected": 12, "max_interval": 8, "min_interval": 2}
STEADY = PAPER | {"max_interval": 100, "trigger": "interval"}  # only a new sequence takes a slow step
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiny_model(family="llama", dtype=torch.float32, **overrides):
    sizes = {"hidden_size": 64, "num_hidden_layers": LAYERS, "num_attention_heads": 4, "max_position_embeddings": 4096}
    if family != "gpt2":
        sizes |= {"num_key_value_heads": KV_HEADS, "head_dim": 32, "intermediate_size": 64}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    # Larger weights than usual make attention peaked, so that a wrong selection shows in the logits.
    common = {"vocab_size": VOCABULARY, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(family, **{**common, **sizes, **overrides})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(DEVICE).eval()


def unrounded_model():
    """Its Q and K are the same to the last bit in whatever order a product is summed, and so are its draws."""
    model = tiny_model(num_hidden_layers=1, rms_norm_eps=0.0)
    model.model.embed_tokens.weight.sign_()
    attention = model.model.layers[0].self_attn
    for projection in (attention.q_proj, attention.k_proj):
        projection.weight.mul_(64).round_().div_(64)
    return model


def character_tokenizer():
    characters = ["\n", *map(chr, range(32, 31 + VOCABULARY))]
    model = tokenizers.models.BPE({char: index for index, char in enumerate(characters)}, [], unk_token="~")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save_checkpoint(folder, positions, family="llama", **overrides):
    character_tokenizer().save_pretrained(folder)
    tiny_model(family, max_position_embeddings=positions, **overrides).save_pretrained(folder)
    return str(folder)


def compile_sfi(model, **options):
    return torch.compile(model, backend="sfi", options=sfi_options(**options))


def sfi_options(**options):
    """Inductor is slow to compile, so only the tests that are about it ask for it."""
    return {"boundary_ids": BOUNDARIES, "compiler": "eager", **options}


def random_tokens(rows, length):
    return torch.randint(VOCABULARY, (rows, length)).to(DEVICE)


def left_padding(tokens, *pads):
    return (torch.arange(tokens.shape[1]) >= torch.tensor(pads)[:, None]).long().to(DEVICE)


def new_cache(model, kind, length=PROMPT + 70):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


def feed(model, cache, tokens, start, stop, mask=None):
    """The logits after `tokens[:, start:stop]`."""
    padding = {}
    if mask is not None:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, start:stop].contiguous()
        padding = {"attention_mask": mask[:, :stop].contiguous(), "position_ids": positions}
    fed = tokens[:, start:stop].clone(memory_format=torch.contiguous_format)
    return model(fed, past_key_values=cache, **padding).logits[:, -1]


def decode(model, step_model, cache, tokens, prompt_length, mask=None):
    """[rows, steps, vocabulary]. `model` does the prefill and `step_model` the steps."""
    feed(model, cache, tokens, 0, prompt_length, mask)
    steps = range(prompt_length, tokens.shape[1])
    return torch.stack([feed(step_model, cache, tokens, step, step + 1, mask) for step in steps], 1)


def decode_dense(model, tokens, prompt_length, mask=None):
    return decode(model, model, new_cache(model, "dynamic"), tokens, prompt_length, mask)


def decode_sfi(model, cache_kind, tokens, prompt_length, mask=None, **options):
    cache = new_cache(model, cache_kind, tokens.shape[1] + 5)
    with sfi_compile.report() as report:
        logits = decode(model, compile_sfi(model, **options), cache, tokens, prompt_length, mask)
    return logits, report


def naive_paper(preset, boundary_ids=BOUNDARIES, layout=None, compiler=None, **options):
    assert preset == "paper", "the default's reading needs a run's draws: see following.py"
    return NaiveSFI(boundary_ids, **options)


def decode_naive(model, tokens, prompt_length, mask=None, **options):
    """The paper's method: its logits, and the reading with its counts."""
    naive = naive_paper(**options)
    return decode_with(naive, model, tokens, prompt_length, mask), naive


def decode_with(naive, model, tokens, prompt_length, mask=None):
    transformers.AttentionInterface.register("naive", naive.attend)
    transformers.AttentionMaskInterface.register("naive", transformers.masking_utils.sdpa_mask)

    def step_model(ids, **keywords):
        naive.fed.append(ids[:, 0])
        own, model.config._attn_implementation = model.config._attn_implementation, "naive"
        try:
            return model(ids, **keywords)
        finally:
            model.config._attn_implementation = own

    return decode(model, step_model, new_cache(model, "dynamic"), tokens, prompt_length, mask)


def unique_graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def assert_differs(actual, expected):
    assert (actual - expected).abs().max() > 0.05


def assert_sampled(report):
    """The default method ran: it left positions out, and read a sketch to choose them."""
    assert report.method == "sampled" and report.slow_share < 1, report
    assert report.kv_read_share < 0.9 and report.bytes_read_share > report.kv_read_share, report


QUICK = ["--dtype", "float32", "--compiler", "eager", "--selected", "12", "--recent", "6"]
