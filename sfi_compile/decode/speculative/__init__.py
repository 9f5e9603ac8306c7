"""Speculative decoding. Look-ups, earlier logits or sampled steps draft a tree of tokens, and one pass verifies it."""
