import re

import pytest
import torch
import transformers
from decoding import QUICK

from sfi_compile.cli import main
from sfi_compile.cli.flags import _default_dtype
from sfi_compile.evaluation.inputs.texts import read_text

PROMPT = "Café one. Two!\nThree; " * 12
SCHEDULE = ["--preset", "paper", "--trigger", "interval", "--max-interval", "5", "--max-new-tokens", "13"]


def write(tmp_path, data):
    (tmp_path / "prompt.txt").write_bytes(data)
    return str(tmp_path / "prompt.txt")


def test_generate_marks_exactly_the_slow_steps(checkpoint, tmp_path, capsys):
    assert main(["generate", checkpoint, write(tmp_path, PROMPT.encode()), *QUICK, *SCHEDULE]) == 0
    answer, report = capsys.readouterr().out.split("\n\nSFI report")
    assert [len(part) for part in answer.split("•")] == [1, 5, 5, 2]
    assert "layers rewritten 2 layers skipped 0 decode steps 12 slow share 25.0%" in " ".join(report.split())


def test_generate_says_when_it_needs_transformers_loop(checkpoint, tmp_path, capsys):
    transformers.GenerationConfig(encoder_no_repeat_ngram_size=3).save_pretrained(checkpoint)
    assert main(["generate", checkpoint, write(tmp_path, PROMPT.encode()), *QUICK, *SCHEDULE]) == 0
    printed = capsys.readouterr()
    assert "Using transformers' slower loop: its generation config sets encoder_no_repeat_ngram_size=3" in printed.err
    assert [len(part) for part in printed.out.split("\n\nSFI report")[0].split("•")] == [1, 5, 5, 2]


def test_generate_exact_gives_the_dense_answer_or_refuses(checkpoint, tmp_path, capsys, rounds):
    command = ["generate", checkpoint, write(tmp_path, PROMPT.encode()), *QUICK, "--max-new-tokens", "30"]
    answers = []
    for flags in (["--exact"], ["--max-interval", "1"], []):
        assert main(command + flags) == 0
        answers.append(capsys.readouterr().out.split("\n\nSFI report"))
    exact, dense, approximate = (answer.replace("•", "") for answer, _ in answers)
    assert exact == dense != approximate and 0 < answers[0][0].count("•") < 30
    assert "acceptance rate" in answers[0][1] and "acceptance rate" not in answers[1][1]

    transformers.GenerationConfig(encoder_no_repeat_ngram_size=3).save_pretrained(checkpoint)
    assert main([*command, "--exact"]) == 2
    assert "Exact mode cannot run this model" in capsys.readouterr().err


def test_generate_stops_at_the_models_last_position(checkpoint, tmp_path, capsys):
    assert main(["generate", checkpoint, write(tmp_path, b"a" * 996), *QUICK]) == 0
    assert "leaves room for 5 new tokens" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(encoding, line_end, tmp_path):
    assert read_text(write(tmp_path, PROMPT.replace("\n", line_end).encode(encoding))) == PROMPT


@pytest.mark.parametrize(
    ("arguments", "data", "message"),
    [
        ("generate MODEL nowhere.txt", b"", "Cannot read nowhere.txt: No such file"),
        ("generate MODEL FILE", b" \n", "is empty"),
        ("generate MODEL FILE", PROMPT.encode("latin-1"), "Save it as UTF-8"),
        ("generate MODEL FILE", "text".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("generate MODEL FILE", b"a" * 1001, "The prompt has 1001 tokens, but the model allows at most 1000"),
        ("generate ./nowhere FILE", b"a", "Cannot load the model './nowhere': there is no such folder"),
        ("generate FOLDER FILE", b"a", "Cannot load the model"),
        ("generate MODEL FILE --preset papr", b"a", "Did you mean 'paper'"),
        ("generate MODEL FILE --recent 0", b"a", "recent must be an integer of at least 1"),
        ("generate MODEL FILE --device gpu", b"a", "Cannot use the device 'gpu'"),
        ("bench MODEL --context 2000", b"", "the model allows at most 1000"),
        ("bench MODEL --only one-liner --sizes 1x1K", b"", "the model allows at most 1000"),
        ("bench --plot nowhere/out.png", b"", "Cannot write nowhere/out.png"),
        ("bench qwen3-4b --layers 99", b"", "qwen3-4b has 36"),
        ("bench MODEL --only exact --sizes 1x300", b"", "covers the context of 300"),
        ("bench MODEL --only exact --context 900 --selected 9", b"", "the model allows at most 1000"),
        ("bench --only exact --new-tokens 3", b"", "--new-tokens must be at least 16"),
        ("bench --device meta", b"", "Cannot use the device 'meta'"),
        ("bench --preset paper --selector os:getcwd", b"", "selector must take one argument"),
        ("bench --only kernels --batch 100000 --context 10000000", b"", "positions would take"),
        ("bench --only questions --batch 100000 --context 10000000", b"", "positions would take"),
        ("bench --sizes 100000x10000K", b"", "positions would take"),
        ("bench --only exact --sizes 100000x10000K", b"", "positions would take"),
        ("eval MODEL --context 1000000000", b"", "is too short"),
        ("bench --json nowhere/out.json", b"", "Cannot write nowhere/out.json"),
    ],
)
def test_bad_input_gets_one_line(arguments, data, message, checkpoint, tmp_path, capsys):
    names = {"MODEL": checkpoint, "FILE": write(tmp_path, data), "FOLDER": str(tmp_path)}
    capsys.readouterr()
    assert main([names.get(word, word) for word in arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("sfi: error: ") and message in line


def test_a_selector_that_fails_ends_in_one_line(checkpoint, tmp_path, capsys):
    flags = [*QUICK, "--preset", "paper", "--selector", "math:sqrt"]
    assert main(["generate", checkpoint, write(tmp_path, PROMPT.encode()), *flags]) == 2
    assert capsys.readouterr().err.splitlines()[-1].startswith("sfi: error: The selector sqrt raised TypeError")


@pytest.mark.parametrize(("is_native", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_a_gpu_that_only_emulates_bfloat16_gets_float16(is_native, dtype, monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: is_native or including_emulation
    )
    assert _default_dtype(torch.device("cuda")) == dtype


def test_the_help_explains_each_part_of_the_benchmark(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    printed = capsys.readouterr().out
    parts = re.search(r"--only \{(.*?)\}", printed)[1].split(",")
    assert len(parts) == 9 and all(
        re.search(rf"^  {part} +\w+ .{{30}}", printed.replace("'", ""), re.M) for part in parts
    )
