"""All that knows transformers: its models, configs, caches, tokenizers and `generate`. It is imported lazily."""
