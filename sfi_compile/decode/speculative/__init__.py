"""Exact mode: speculative decoding in which sampled steps or look-ups draft, and dense attention verifies."""
