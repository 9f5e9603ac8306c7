"""What needs no running engine: the entry point, the options, `sfi serve`'s command, and the pages."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from sfi_compile.cli import main
from sfi_compile.integrations.vllm import config_of, pages

UNCHOSEN = """
import pickle, sys
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
load_general_plugins()
member = AttentionBackendEnum["SFI"]
assert "sfi_compile" not in sys.modules and pickle.loads(pickle.dumps(member)) is member
import importlib.metadata
importlib.metadata.version = lambda name, real=importlib.metadata.version: "0.37.1" if name == "vllm" else real(name)
member.get_class()
"""


@pytest.fixture
def installed(monkeypatch):
    """Sets vLLM's version, and collects the commands that `sfi serve` would become."""
    commands, real = [], metadata.version
    monkeypatch.setattr(os, "execv", lambda program, command: commands.append(command))
    own = ("VLLM_", "GLOO_", "NCCL_", "HF_HUB_DISABLE_PROGRESS_BARS")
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
    assert "ValueError: Serving needs vLLM 0.35 or 0.36, but 0.37.1 is installed" in result.stderr, result.stderr[
        -2000:
    ]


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
        *("serve", "m", "--port", "1", "--seed=3", "-O2", "--no-use-tqdm-on-load"),
        *("--host", "127.0.0.1", "--attention-backend", "SFI"),
        *("--additional-config.other=[1]", '--additional-config.sfi={"sink": 8, "recent": 300}'),
    ]


def test_exact_names_our_speculative_method(installed):
    commands = installed("0.36.0")
    assert main(["serve", "m", "--exact"]) == 0
    assert commands[0][-2:] == ["--speculative-config", '{"method": "sfi", "num_speculative_tokens": 8}']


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
    chosen = {"VLLM_HOST_IP": "127.0.0.2", "VLLM_NO_USAGE_STATS": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "0"}
    os.environ = dict(chosen)  # noqa: B003
    assert host_of() and os.environ == chosen


@pytest.mark.parametrize("is_terminal", [False, True])
def test_serve_keeps_progress_bars_out_of_a_log_unless_asked(installed, monkeypatch, is_terminal):
    commands = installed("0.35.0")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert main(["serve", "m"]) == 0 and main(["serve", "m", "--use-tqdm-on-load"]) == 0
    assert ["--no-use-tqdm-on-load" in command for command in commands] == [not is_terminal, False]
    assert ("HF_HUB_DISABLE_PROGRESS_BARS" in os.environ) != is_terminal


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name a model"),
        (["m", "--preset", "fats"], "fast"),
        (["m", "--compiler", "eager"], "compiles the model itself"),
        (["m", "--preset", "paper", "--selector", "os:getcwd"], "must be 'paper'"),
        (["m", "--attention-backend", "FLASH_ATTN"], "run vllm serve"),
        (["m", "--exact", "--speculative-config.method=ngram"], "one or the other"),
        (["m", "--additional-config", '{"sfi": "fast"}'], "must be a dict"),
    ],
)
def test_serve_refuses_bad_options_before_vllm_starts(installed, capsys, arguments, message):
    commands = installed("0.35.0")
    assert main(["serve", *arguments]) == 2 and message in capsys.readouterr().err and not commands


def test_other_commands_still_refuse_unknown_flags(capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--port", "1"])
    assert "unrecognized arguments: --port 1" in capsys.readouterr().err


def test_the_paper_preset_is_packed_only_if_asked():
    assert config_of({"preset": "paper"}).layout == "indexed"
    assert config_of({"preset": "paper", "layout": "packed"}).layout == "packed"


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("head_size", [32, 80, 128, 256, 512])
@pytest.mark.parametrize("has_heads_first", [False, True])
def test_each_byte_of_a_page_has_at_most_one_use_and_no_other_page_is_touched(head_size, stored, has_heads_first):
    read = torch.bfloat16 if stored.itemsize == 1 else stored
    width = 2 * head_size * stored.itemsize + pages.sketch_bytes(head_size, read)
    memory = torch.zeros(3, 2, 3, 16, width, dtype=torch.uint8)  # blocks hold two layers' pages
    allocated = memory[:, 1] if has_heads_first else memory[:, 1].view(3, 16, 3, width).transpose(1, 2)
    allocated = allocated.view(torch.uint8 if stored.itemsize == 1 else stored)
    view = pages.view_of(pages.without_sketch(allocated, head_size), read, stored, torch.ones(3, head_size))
    assert (view.keys.stride(1) > view.keys.stride(2)) == has_heads_first
    assert_apart_in_their_page(memory, [view.keys, view.values, *view.sketch.tensors])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("key_bits", [6, 8])
@pytest.mark.parametrize("head_size", [32, 80, 128, 256])
def test_the_parts_of_a_page_of_codes_do_not_overlap_or_touch_another_page(head_size, key_bits, dtype):
    memory = torch.zeros(3, 2, 3, 128, pages.low_bit_bytes(head_size, key_bits, dtype), dtype=torch.uint8)
    edges = torch.zeros(2, 1, 3, 20, head_size, dtype=dtype)
    view = pages.low_bit_view(memory[:, 1].view(dtype), edges, torch.ones(3, head_size), key_bits)
    assert_apart_in_their_page(memory, [*view.sketch.tensors, view.codes.lines, view.codes.scales])


def assert_apart_in_their_page(memory, parts):
    for part in parts:
        part[1].view(torch.uint8).add_(1)
        assert part[1].data_ptr() % 16 == 0
    assert memory.max() == 1 and memory.sum() == memory[1, 1].sum() == sum(part[1].nbytes for part in parts)
