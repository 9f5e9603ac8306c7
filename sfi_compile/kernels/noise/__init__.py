"""Random numbers for sampling, as a hash of a row's seed, a count and a token. Nothing else changes them."""

# SplitMix64's, as signed numbers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS = 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64
BELOW_ONE = 1 - 2**-24
