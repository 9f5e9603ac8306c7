"""Exact mode: sampled steps or a look-up draft some tokens, and one dense pass verifies them. See docs/exact.md."""
