"""What all methods share: the KV view, a step's rows, the work queue, storing K and V, and counting."""
