"""Slow-Fast Inference as a `torch.compile` backend. docs/reference.md lists the public interface."""

from sfi_compile import backend, passes
from sfi_compile.checks import SFIWarning
from sfi_compile.config import Config
from sfi_compile.decode import generate
from sfi_compile.decode.cache_file import load_cache, save_cache
from sfi_compile.reporting import Report, report
from sfi_compile.selectors import PaperSelector, SlowStep

__all__ = [
    "Config",
    "PaperSelector",
    "Report",
    "SFIWarning",
    "SlowStep",
    "generate",
    "load_cache",
    "passes",
    "report",
    "save_cache",
]

backend.register()
