"""From a slow head's scores to its new selection."""
