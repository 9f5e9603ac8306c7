"""`sfi lm-eval`."""

import json
import re

import pytest
import torch
import transformers
from decoding import save_checkpoint

from sfi_compile import generate
from sfi_compile.cli import main
from sfi_compile.evaluation.inputs.texts import python_reference

pytest.importorskip("lm_eval")
pytestmark = pytest.mark.slow
TEXTS = [python_reference("with")[:length] for length in (400, 450)]


@pytest.fixture
def harness(tmp_path):
    model = save_checkpoint(tmp_path / "model", positions=1000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, eos_token="</s>", pad_token="~")
    tokenizer.save_pretrained(model)
    (tmp_path / "own.jsonl").write_text("\n".join(json.dumps({"text": text, "answer": "a"}) for text in TEXTS))

    def run(options, output_type="generate_until"):
        task = {"task": "own", "dataset_path": "json", "test_split": "test", "output_type": output_type}
        task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "own.jsonl")}, "cache_dir": str(tmp_path / "c")}
        task |= {"doc_to_text": "text", "doc_to_target": "answer", "generation_kwargs": {"max_gen_toks": 12}}
        (tmp_path / "own.yaml").write_text(json.dumps(task))
        arguments = f"pretrained={model},compiler=eager,{options}"
        flags = f"--tasks own --include_path {tmp_path} --device cpu --batch_size 2 --log_samples"
        return main(["lm-eval", "--model_args", arguments, *flags.split(), "--output_path", str(tmp_path / "out")])

    return run


@pytest.mark.parametrize(("preset", "method"), [("default", "sampled"), ("paper", "slow-fast")])
def test_the_harness_gets_the_answers_of_generate(preset, method, harness, tmp_path, capsys):
    assert harness(f"preset={preset},selected=40,recent=16") == 0
    printed = capsys.readouterr()
    assert re.search(rf"exact_match.*method +{method}", printed.out, re.DOTALL) and "%|" not in printed.err
    (samples,) = (tmp_path / "out").rglob("samples_*.jsonl")
    answers = [json.loads(line)["resps"][0][0] for line in samples.read_text().splitlines()]

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")

    def own(**options):
        for text in TEXTS:
            ids = torch.tensor([tokenizer.encode(text)])
            tokens = generate(model, ids, torch.ones_like(ids), 12, {"compiler": "eager", **options})
            yield tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)

    assert answers == list(own(preset=preset, selected=40, recent=16)) != list(own(preset="dense"))


def test_a_score_that_says_nothing_about_sfi_is_no_success(harness, capsys):
    assert harness("preset=default") == 1 and "SFI skipped nothing" in capsys.readouterr().err
    assert harness("preset=default", "loglikelihood") == 2 and "which SFI leaves dense" in capsys.readouterr().err
    assert harness("preset=papr") == 2 and "Did you mean 'paper'" in capsys.readouterr().err
