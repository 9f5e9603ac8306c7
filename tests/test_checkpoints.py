"""Real weights and real tokenizers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from decoding import (
    PROMPT,
    SMALL,
    SMOL,
    assert_differs,
    assert_sampled,
    decode,
    decode_dense,
    decode_naive,
    decode_with,
    new_cache,
    random_tokens,
    tiny_model,
)
from drafting import drafts_of
from generating import FULL, generate
from kernel_rig import DEVICE
from naive.following import watched

import sfi_compile
from sfi_compile.evaluation.inputs.texts import python_reference

pytestmark = [pytest.mark.network, pytest.mark.slow]
ROOT = Path(__file__).parent.parent


def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)


def real_text(length):
    ids = transformers.AutoTokenizer.from_pretrained(SMOL).encode(python_reference("with", "assignment"))
    return torch.tensor([ids[:length]], device=DEVICE)


def test_the_default_stays_near_dense_along_a_real_text():
    model, length, steps = smol(), 1200, 64
    text, cache = real_text(length + steps), None
    dense = model(text[:, :-1], logits_to_keep=steps).logits.log_softmax(-1)

    def force(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, text[:, ids.shape[1], None], 0)

    def kl(selected):
        nonlocal cache
        options = {"selected": selected, "recent": 128}
        with sfi_compile.report() as report:
            output = generate(model, text[:, :length], None, steps, options, cache=cache, logits_processor=[force])
        assert_sampled(report)
        assert (report.rewritten, report.steps) == (30, steps - 1) and report.bytes_read_share < 0.45
        cache = output.cache
        return (dense.exp() * (dense - torch.stack(output.logits, 1).log_softmax(-1))).sum(-1).mean()

    # Measured: 0.0002 to 0.0004 over four samples, 0.003 with a quarter of the draws, and 0.08 with none.
    assert 0 < kl(192) < 0.002 < kl(0)


def test_exact_mode_gives_the_tokens_and_logits_of_dense_decoding(rounds):
    """`rounds` makes drafts seem cheap, since at this length none would pay."""
    model, prompt = smol(), real_text(700)
    theirs = model.generate(prompt, max_new_tokens=32, **FULL)

    def drafts(**options):
        """How many tokens sampled steps proposed, and how many of those stood."""
        rounds.clear()
        ours = generate(model, prompt, None, 32, {"recent": 128, **options}, exact=True)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=0, atol=5e-3)
        return [sum(each[place] for each in drafts_of(rounds)) for place in (0, 1)]

    drafted, accepted = drafts(selected=128)
    assert accepted >= 12 and accepted > drafted / 3
    drafted, accepted = drafts(sink=0, selected=0)
    assert accepted < drafted, "so verifying had something to correct"


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_checkpoint_follows_the_papers_method_with_the_tokenizer_found_from_the_model(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    prompt = tokenizer.encode(python_reference("with"))[:200]
    tokens = torch.tensor([prompt + tokenizer.encode(" The block is then left. It ends here at last; so it goes")])
    tokens, options = tokens.to(DEVICE), {"preset": "paper", "selected": 40, "recent": 16, "max_interval": 64}
    compiled = torch.compile(model, backend="sfi", options=options)
    with sfi_compile.report() as report:
        logits = decode(model, compiled, new_cache(model, "static", 256), tokens, 200)

    boundary_ids = tokenizer.convert_tokens_to_ids([".", ";"])
    expected, naive = decode_naive(model, tokens, 200, boundary_ids=boundary_ids, **options)
    torch.testing.assert_close(logits, expected, rtol=0, atol=5e-3)
    assert (logits - decode_dense(model, tokens, 200)).abs().max() > 0.1
    assert report.rewritten == model.config.num_hidden_layers
    assert report.slow_share == naive.slow_head_steps / naive.head_steps


def test_models_that_share_a_graph_keep_their_own_tokenizers():
    """Id 13 is a full stop for GPT-2, and a special token for SmolLM2."""
    tokens, shares = random_tokens(1, 30).fill_(70), []
    tokens[0, 25] = 13
    for name in ("openai-community/gpt2", SMOL):
        model = tiny_model(name_or_path=name)
        compiled = torch.compile(model, backend="sfi", options={"preset": "paper", "compiler": "eager"})
        with sfi_compile.report() as report:
            decode(model, compiled, new_cache(model, "static"), tokens, 20)
        shares.append(report.slow_share)
    assert shares == [0.2, 0.1]


def run(*command, is_quiet=False):
    result = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr[-3000:]
    assert "SFIWarning" not in result.stderr
    # Torch's log starts a warning with W and the date.
    assert not is_quiet or not re.findall(r"(?im)^W\d{4} .*|.*warning.*", result.stderr)
    return result.stdout


def assert_sfi_ran(printed_report):
    values = dict(line.strip().rsplit(maxsplit=1) for line in printed_report.split("SFI report\n")[1].splitlines())
    assert (values["layers rewritten"], values["layers skipped"]) == ("30", "0")
    assert float(values["bytes read share"].rstrip("%")) < 60


def test_demo_runs_without_a_warning():
    printed = run("-m", "sfi_compile.cli", "demo", "--max-new-tokens", "32", is_quiet=True)
    assert "expression" in printed
    assert_sfi_ran(printed)


@pytest.mark.parametrize(
    "example",
    [
        pytest.param("one_liner", marks=pytest.mark.by_hand),
        "plain_decoder",
        pytest.param("cuda_graph_loop", marks=pytest.mark.gpu),
    ],
)
def test_example(example):
    assert_sfi_ran(run("-m", f"examples.{example}"))


def test_the_readmes_snippet_runs_as_pasted_and_finds_its_key_by_sampling():
    readme = (ROOT / "README.md").read_text()
    printed = run("-c", re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    assert "4821" in printed and re.search(r"method +sampled.*slow share +0.0%", printed, re.DOTALL)


@pytest.mark.by_hand
def test_the_document_example_answers_each_question_from_its_saved_cache():
    printed = run("-m", "examples.document_questions")
    assert len(re.findall(r"\(\d{3,} tokens reused", printed)) == 2 and "context manager" in printed


def test_the_agent_example_calls_its_tool_samples_the_result_and_feeds_only_what_is_new(tmp_path):
    """The smallest model was not taught to call tools, so its template shows it how."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    call = '<tool_call>{{"name": "look_up", "arguments": {{"topic": "{}"}}}}</tool_call>'
    turns = [(("user", f"Look up '{each}'."), ("assistant", call.format(each))) for each in ("if", "del", "for")]
    shown = [{"role": role, "content": content} for turn in turns for role, content in turn]
    tokenizer.chat_template = f"{{% set messages = messages[:1] + {shown!r} + messages[1:] %}}{tokenizer.chat_template}"
    tokenizer.chat_template = tokenizer.chat_template.replace(
        "message['role']", "message['role'].replace('tool', 'user')"
    )
    tokenizer.save_pretrained(tmp_path)
    smol().save_pretrained(tmp_path)

    printed = run("-m", "examples.agent_loop", "Look up 'with'.", "--model", str(tmp_path), "--max-new-tokens", "32")
    first, second, *_ = [tuple(map(int, each)) for each in re.findall(r"\((\d+) of (\d+) tokens reused", printed)]
    assert call.format("with") in printed and first[0] == 0
    assert first[1] + 20 < second[0] < second[1] - 600, "the call was reused, and the tool's result was fed"
    assert re.search(r"method +sampled", printed) and float(re.search(r"KV read share +(.*)%", printed)[1]) < 80


def test_the_plain_decoder_matches_transformers_with_and_without_sfi():
    from examples.plain_decoder import Decoder

    reference, length = smol(), PROMPT + 6
    decoder, tokens = Decoder.load(SMOL, max_length=length + 8).to(DEVICE), random_tokens(1, length) + 300
    positions = torch.arange(length, device=DEVICE)

    def steps(step):
        decoder(tokens[:, :PROMPT], positions[:PROMPT])
        return torch.stack([step(tokens[:, at : at + 1], positions[at : at + 1]) for at in range(PROMPT, length)], 1)

    torch.testing.assert_close(dense := steps(decoder), decode_dense(reference, tokens, PROMPT), rtol=0, atol=5e-3)
    with watched() as ours:
        logits = steps(torch.compile(decoder, backend="sfi", options=SMALL))
    torch.testing.assert_close(logits, decode_with(ours.reading(), reference, tokens, PROMPT), rtol=0, atol=5e-3)
    assert_differs(logits, dense)
    assert_sampled(ours.report)
