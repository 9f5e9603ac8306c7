"""Ways in through other engines."""
