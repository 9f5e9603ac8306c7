"""Turns the inputs of a graph from `torch.compile` into a step's batch, its KV views and its cache's state."""
