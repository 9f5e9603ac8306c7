"""What a rewritten graph needs while it runs: the ops, each cache's state, and the counters."""
