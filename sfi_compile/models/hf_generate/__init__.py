"""transformers' own `generate`: its settings and processors, and the one-liner that runs within it."""
