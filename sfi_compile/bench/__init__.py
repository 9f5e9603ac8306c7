"""What `sfi bench` measures: kernels, decode steps and generation, each beside its baselines from the same run."""
