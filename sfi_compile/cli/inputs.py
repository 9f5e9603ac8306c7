"""Text and models, as the user names them."""

import codecs
import importlib
import inspect
import re
import sys
from pathlib import Path
from typing import Any

import torch

from sfi_compile.checks import first_line

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: str) -> str:
    """A UTF-8 file, or a UTF-16 or UTF-32 one with a byte order mark, with any line ends. "-" is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is binary, or in another encoding (see byte {error.start}). Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def python_reference(*topics: str) -> str:
    """Real text that needs no download: topics of Python's language reference (by default all), as paragraphs."""
    from pydoc_data.topics import topics as pages

    text = "\n".join(pages[topic] for topic in topics or sorted(pages))
    # The pages are wrapped at 70 columns, and each line end would count as a sentence boundary.
    return re.sub(r"(?<=\S)\n(?=[^\s*=-])", " ", text)


def python_source() -> str:
    """Real code that needs no download: large modules of Python's standard library."""
    modules = ("argparse", "difflib", "doctest", "inspect", "mailbox", "pickle", "tarfile", "typing")
    return "\n".join(inspect.getsource(importlib.import_module(name)) for name in modules)


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"Cannot load the model {name!r}: there is no such folder.")
    try:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub's client raises many kinds
        raise _cannot_load(name, error) from None


def load_model(name: str, config: Any, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained(name, config=config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # so do the checkpoint readers
        raise _cannot_load(name, error) from None
    return model.to(device)


def _cannot_load(name: str, error: Exception) -> ValueError:
    return ValueError(f"Cannot load the model {name!r}: {first_line(error)}")
