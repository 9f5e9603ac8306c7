"""Real weights and real tokenizers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from decoding import SMOL, decode, decode_dense, decode_naive, new_cache, random_tokens, tiny_model
from kernel_rig import DEVICE

import sfi_compile
from sfi_compile.evaluation.texts import python_reference

pytestmark = [pytest.mark.network, pytest.mark.slow]
ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_a_checkpoint_follows_the_method_with_the_tokenizer_found_from_the_model(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    prompt = tokenizer.encode(python_reference("with"))[:200]
    tokens = torch.tensor([prompt + tokenizer.encode(" The block is then left. It ends here at last; so it goes")])
    tokens, options = tokens.to(DEVICE), {"selected": 40, "recent": 16, "max_interval": 64}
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
        compiled = torch.compile(model, backend="sfi", options={"guard": None, "compiler": "eager"})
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


@pytest.mark.by_hand
def test_the_document_example_answers_each_question_from_its_saved_cache():
    printed = run("-m", "examples.document_questions")
    assert len(re.findall(r"\(\d{3,} tokens reused", printed)) == 2 and "context manager" in printed


def test_the_agent_example_calls_its_tool_and_feeds_only_the_result():
    assert re.fullmatch(
        r"count\(plums\) \(0 .*\nThere are 30 plums. \(8\d tokens reused\)\n", run("-m", "examples.agent_loop")
    )


def test_the_plain_decoder_matches_transformers_with_and_without_sfi():
    from examples.plain_decoder import Decoder

    reference = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).to(DEVICE)
    decoder, tokens = Decoder.load(SMOL, max_length=64).to(DEVICE), random_tokens(1, 46) + 300
    options = {"selected": 8, "recent": 4, "trigger": "interval"}
    compiled, positions = torch.compile(decoder, backend="sfi", options=options), torch.arange(46, device=DEVICE)
    for step, expected in (
        (decoder, decode_dense(reference, tokens, 40)),
        (compiled, decode_naive(reference, tokens, 40, **options)[0]),
    ):
        decoder(tokens[:, :40], positions[:40])
        logits = torch.stack([step(tokens[:, at : at + 1], positions[at : at + 1]) for at in range(40, 46)], 1)
        torch.testing.assert_close(logits, expected, rtol=0, atol=5e-3)
