"""The loop's KV cache: its pages, its rows, and the sketch that moves with them."""
