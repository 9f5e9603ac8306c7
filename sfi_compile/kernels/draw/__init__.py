"""A weighted sample of a head's candidates. docs/method.md has the formulas, and these are their constants.

Ranks are dealt out to *strata* in groups of `GRANULE`. Each stratum draws its own share, in one program.
"""

STRATUM = 2048  # ranks, at most
GRANULE = 16
LEVELLING_ROUNDS = 3
WEIGHT_FLOOR = 1e-30
CERTAIN = 2**19  # chances are whole numbers over this, so that their running sum is exact
SLACK = 1 / 64  # draws that a stratum leaves for the rounding of its chances
MIXERS = (0x2C1B3C6D, 0x297A2D39)  # odd multipliers of the hash
