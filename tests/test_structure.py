"""The rules of docs/architecture.md that the source's text can show."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import sfi_compile

PACKAGE = Path(sfi_compile.__file__).parent
CLIENTS = ["cli", "bench", "evaluation"]
LIBRARY = [
    "instruments",
    "integrations",
    "decode",
    "backend",
    "passes",
    "adapter",
    "models",
    "runtime",
    "kernels",
    "torch_private",
]
PARTS = CLIENTS + LIBRARY  # each imports only later ones


def nodes_of(part):
    paths = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imports_of(part):
    """Those inside functions too, which importing the package would never show."""
    for node in nodes_of(part):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def parts_used_by(part):
    return {name.split(".")[1] for name in imports_of(part) if name.startswith("sfi_compile.")} & set(PARTS)


def test_every_folder_has_its_place_and_its_tests():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders == set(PARTS) - {"instruments"}
    assert all(list(Path(__file__).parent.glob(f"{name}/test_*.py")) for name in folders - {"torch_private"})


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_one_way(part):
    assert parts_used_by(part) <= set(PARTS[PARTS.index(part) :])
    libraries = {name.split(".")[0] for name in imports_of(part)}
    assert "torch" in libraries and ("transformers" in libraries) == (part == "models")


@pytest.mark.parametrize("part", CLIENTS)
def test_commands_reach_the_library_through_its_stated_interface_and_subclass_none_of_it(part):
    assert parts_used_by(part) <= {*CLIENTS, "instruments", "models"}
    classes = [node for node in nodes_of(part) if isinstance(node, ast.ClassDef)]
    bases = {ast.unparse(base) for each in classes for base in each.bases}
    assert not bases & {name.rpartition(".")[2] for name in imports_of(part) if name.startswith("sfi_compile.")}


def test_no_modules_import_each_other_in_a_circle():
    paths = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                needs[name] |= {inner if (inner := f"{node.module}.{alias.name}") in paths else node.module}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > len(paths)


def test_no_folder_has_more_than_15_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".h"))
    assert max(counts.values()) <= 15


def test_one_folder_takes_names_from_vllm():
    users = {
        path.parent.name
        for path in PACKAGE.rglob("*.py")
        if re.search(r"^\s*(from|import) vllm", path.read_text(), re.M)
    }
    assert users == {"private"}


def test_no_launch_has_more_than_eight_positional_arguments():
    calls = [node for node in nodes_of("kernels") if isinstance(node, ast.Call)]
    launches = [call for call in calls if isinstance(call.func, ast.Subscript)]
    assert len(launches) > 20
    for launch in launches:
        assert len(launch.args) <= 8 and not any(isinstance(each, ast.Starred) for each in launch.args)


@pytest.mark.parametrize("module", ["sfi_compile", "sfi_compile.cli"])
def test_importing_loads_no_large_library_but_torch(module):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=PACKAGE.parent, text=True).split()
    assert "torch" in loaded and not {"transformers", "matplotlib", "scipy", "vllm"} & set(loaded)
