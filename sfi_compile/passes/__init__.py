"""Finds a decode graph's attention, its cache and its token ids, and rewrites it. FX in, FX out."""

from sfi_compile.passes.rewrite import RewriteResult, rewrite_attention

__all__ = ["RewriteResult", "rewrite_attention"]
