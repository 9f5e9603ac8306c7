"""Exact mode: fast steps or a look-up draft some tokens, and one dense pass verifies them. docs/exact.md explains."""
