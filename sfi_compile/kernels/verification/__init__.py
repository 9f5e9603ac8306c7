"""Dense causal attention for a few tokens a row."""

MOST_QUERIES = 64
