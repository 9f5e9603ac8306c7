"""Prefill: feeds prompts into a cache in chunks, and each shared prefix only once."""
