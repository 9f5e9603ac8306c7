"""The decode loop, and what it keeps on the device: states, CUDA graphs and the sampler."""
