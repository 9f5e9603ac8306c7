"""`backend="sfi"` must resolve from an installed copy with no import, and from a checkout with one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
import sys, torch, transformers
{first}
config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
model = torch.compile(transformers.GPT2LMHeadModel(config).eval(), backend="sfi", options=dict(selected=8))
package = sys.modules["sfi_compile"]
with package.report() as report:
    model.generate(torch.ones(1, 400, dtype=torch.long), max_new_tokens=5)
assert (report.rewritten, report.steps) == (1, 4) and report.kv_read_share < 0.9, report
from importlib.metadata import entry_points
print(package.__file__)
for entry in entry_points(group="vllm.general_plugins", name="sfi"):
    print(sys.modules[entry.load().__module__].__file__)
"""


def run(*command, cwd, **environment):
    result = subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "sfi_compile", folder / "sfi_compile", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "sfi_compile_vllm.py"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.mark.network
@pytest.mark.parametrize("route", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_needs_no_import(route, source, tmp_path):
    if route == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=source)
        (requirement,) = (source / "dist").glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            run("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=tmp_path)

    program = PROGRAM.format(first="assert 'sfi_compile' not in sys.modules")
    package, plug_in = run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site)).splitlines()
    assert package.startswith(str(site)) and plug_in.startswith(str(site))
    assert (site / "bin" / "sfi").exists()


@pytest.mark.slow
def test_importing_a_checkout_registers_the_backend(source):
    # The package may be installed here too, so its entry point is hidden.
    first = "import importlib.metadata as m; m.entry_points = lambda **_: m.EntryPoints()\nimport sfi_compile"
    assert run(sys.executable, "-c", PROGRAM.format(first=first), cwd=source).startswith(str(source))
