"""The numbers of sampled prefill that its kernels and references share."""

CHUNK = 512  # queries that share a sample
NEAR = 512  # positions before a chunk that it reads exactly
RUN = 8  # queries of which one is a probe
EXACT_FIRST = 64  # keys that a probe's denominator counts in full, since a model's sinks are among them
THINNING_BITS = 3  # of the other far keys, it counts one in 2 ** this
GRANULE, REACH, FADE = 8, 2, 0.2  # a key has at least FADE of the largest weight within REACH granules of its own
LEAST_WEIGHT = 2e-6
# The self-check tries the gains 2 ** (LEAST_GAIN + GAIN_STEP * level). At the last, every key is certain.
LEVELS, LEAST_GAIN, GAIN_STEP = 16, 4.0, 1.0
CERTAIN_BITS = 14  # chances are whole numbers up to 2 ** this, so that their running sum is exact
PADDING = 128  # the widest tile of keys that attention takes
GOLDEN = 0x9E3779B1  # 2 ** 32 over the golden ratio
