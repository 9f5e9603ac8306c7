"""What needs no running engine: the entry point, the options, `sfi serve`'s command, and the pages."""

import json
import math
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from sfi_compile import Config
from sfi_compile.bench.models import ModelSource
from sfi_compile.bench.request import Request
from sfi_compile.bench.serving import fidelity
from sfi_compile.bench.serving.run import Serving
from sfi_compile.bench.sizes import Size
from sfi_compile.cli import main
from sfi_compile.evaluation.tasks import Blank, Document, Trial
from sfi_compile.integrations.vllm import config_of, pages

UNCHOSEN = """
import pickle, sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
member = AttentionBackendEnum["SFI"]
assert "sfi_compile" not in sys.modules and pickle.loads(pickle.dumps(member)) is member
import importlib.metadata
importlib.metadata.version = lambda name, real=importlib.metadata.version: "0.36.1" if name == "vllm" else real(name)
member.get_class()
"""


@pytest.fixture
def installed(monkeypatch):
    """Sets vLLM's version, and collects the commands that `sfi serve` would become."""
    commands, real = [], metadata.version
    monkeypatch.setattr(os, "execv", lambda program, command: commands.append(command))
    own = ("VLLM_", "GLOO_", "NCCL_")
    monkeypatch.setattr(os, "environ", {name: each for name, each in os.environ.items() if not name.startswith(own)})

    def install(version):
        monkeypatch.setattr(
            metadata, "version", lambda name: version or real("no-such") if name == "vllm" else real(name)
        )
        return commands

    return install


@pytest.mark.vllm
def test_vllm_finds_the_name_without_importing_the_package_and_another_version_is_refused():
    environment = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    result = subprocess.run([sys.executable, "-c", UNCHOSEN], env=environment, capture_output=True, text=True)
    assert "ValueError: Serving needs vLLM 0.35, but 0.36.1 is installed" in result.stderr, result.stderr[-2000:]


@pytest.mark.parametrize("command", [["serve", "m"], ["bench", "--only", "serving"]], ids=["serve", "bench"])
@pytest.mark.parametrize(("version", "message"), [(None, "is not installed"), ("0.350.0", "0.350.0 is installed")])
def test_without_the_right_vllm_a_command_says_how_to_install_it(installed, capsys, command, version, message):
    commands = installed(version)
    assert main(command) == 2 and not commands
    assert message in (error := capsys.readouterr().err) and 'pip install ".[vllm]"' in error


def test_serve_passes_vllms_flags_on_and_merges_its_options_into_the_users_config(installed):
    commands, own = installed("0.35.2"), json.dumps({"other": [1], "sfi": {"sink": 8, "recent": 5}})
    assert main(["serve", "m", "--recent", "300", "--port", "1", "--additional-config", own, "--seed=3", "-O2"]) == 0
    assert commands[0][3:] == [
        *("serve", "m", "--port", "1", "--seed=3", "-O2", "--host", "127.0.0.1", "--attention-backend", "SFI"),
        *("--additional-config.other=[1]", '--additional-config.sfi={"sink": 8, "recent": 300}'),
    ]


def test_serve_keeps_to_this_machine_unless_told_otherwise(installed, tmp_path):
    commands, settings = installed("0.35.0"), tmp_path / "settings.yaml"

    def host_of(*flags):
        assert main(["serve", "m", *flags]) == 0
        return [commands[-1][at + 1] for at, flag in enumerate(commands[-1]) if flag == "--host"]

    assert host_of() == ["127.0.0.1"] and host_of("--host=::1") == ["::1"]
    names = "VLLM_NO_USAGE_STATS", "VLLM_HOST_IP", "GLOO_SOCKET_IFNAME"
    assert [os.environ.pop(name) for name in names] == ["1", "127.0.0.1", "lo"]
    for text, hosts in (("port: 1", ["127.0.0.1"]), ("\ufeffport: 1\r\nhost: localhost\r\n", [])):
        settings.write_bytes(text.encode())
        assert host_of("--config", str(settings)) == hosts
    os.environ = {"VLLM_HOST_IP": "127.0.0.2", "VLLM_NO_USAGE_STATS": "0"}  # noqa: B003
    assert host_of() and os.environ == {"VLLM_HOST_IP": "127.0.0.2", "VLLM_NO_USAGE_STATS": "0"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["m", "--preset", "fats"], "fast"),
        (["m", "--compiler", "eager"], "compiles the model itself"),
        (["m", "--selector", "os:getcwd"], "'lookahead' or 'paper'"),
        (["m", "--attention-backend", "FLASH_ATTN"], "run vllm serve"),
        (["m", "--additional-config", '{"sfi": "fast"}'], "must be a dict"),
    ],
)
def test_serve_refuses_bad_options_before_vllm_starts(installed, capsys, arguments, message):
    commands = installed("0.35.0")
    assert main(["serve", *arguments]) == 2 and message in capsys.readouterr().err and not commands


def test_the_smallest_serving_benchmark_has_room_for_its_warm_up(installed, monkeypatch):
    def refuse(flags):
        raise ValueError(flags[flags.index("--max-model-len") + 1])

    installed("0.35.0")
    monkeypatch.setattr("sfi_compile.bench.serving.run.running", refuse)
    request = Request(**dict.fromkeys(Request.__annotations__) | {"steps": 2})
    source = ModelSource.of("smollm2-135m", 1)
    with pytest.raises(ValueError, match="^9$"):
        next(Serving(request, source, Config(), "Some text.", [Size(1, 1)], torch.float32).measure())


def test_other_commands_still_refuse_unknown_flags(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--port", "1"])
    assert "unrecognized arguments: --port 1" in capsys.readouterr().err


def test_the_paper_preset_is_packed_only_if_asked():
    assert config_of({"preset": "paper"}).layout == "indexed"
    assert config_of({"preset": "paper", "layout": "packed"}).layout == "packed"


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("head_size", "bits"), [(32, 2), (80, 4), (128, 2), (256, 2), (512, 4)])
def test_each_byte_of_a_page_has_at_most_one_use_and_no_other_page_is_touched(head_size, bits, stored):
    read = torch.bfloat16 if stored.itemsize == 1 else stored
    width = 2 * head_size * stored.itemsize + pages.sketch_bytes(head_size, bits, read)
    memory = torch.zeros(3, 2, 3, 16, width, dtype=torch.uint8)  # blocks hold two layers' pages
    allocated = memory[:, 1].view(torch.uint8 if stored.itemsize == 1 else stored)
    view = pages.view_of(pages.without_sketch(allocated, head_size), read, stored, bits)
    for part in (parts := [view.keys, view.values, *view.sketch.tensors]):
        part[1].view(torch.uint8).add_(1)
        assert part[1].data_ptr() % 16 == 0
    assert memory.max() == 1 and memory.sum() == memory[1, 1].sum() == sum(part[1].nbytes for part in parts)


def test_served_fidelity_merges_the_tokens_that_either_side_leaves_out():
    def steps(*chances):
        return [{token: math.log(chance) for token, chance in step.items()} for step in chances]

    trials = [Trial("prose", [], [1, 1]), Trial("one needle", [], [5, 2], (Blank("2", 1, 2),))]
    dense = [steps({9: 1}, {1: 0.5, 2: 0.25, 3: 0.2}), steps({1: 1}, {2: 0.9})]
    ours = [steps({8: 1}, {1: 0.25, 2: 0.5, 4: 0.1}), steps({5: 1}, {2: 0.4, 3: 0.5})]
    cases = [(Document(0, [], []), trial) for trial in trials]
    scores = fidelity.scores(cases, ours, dense)
    assert scores["prose"] == pytest.approx({"trials": 1, "kl": math.log(2) / 4, "top1": 0, "merged_mass": 0.25})
    assert (scores["one needle"]["recall"], fidelity.scores(cases, dense, dense)["one needle"]["recall"]) == (0, 1)
