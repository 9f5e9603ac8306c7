"""From the inputs of a graph that `torch.compile` has traced to a step's batch, its KV views and its cache's state."""
