"""`sfi bench --only serving`: vLLM with SFI beside vLLM without it."""
