"""A weighted sample of a head's candidates. docs/method.md has the formulas, and these are their constants.

Ranks are dealt out to *strata* in groups of `GRANULE`. Each stratum draws its own share, in one program.
"""

STRATUM, MOST_DRAWS = 2048, 96  # the most ranks and draws of one
SHORT_ROW, SHORT_DRAWS = 10240, 64  # up to so many ranks, a step waits for one program's latency, so each draws fewer
DRAW_BOUND = 128  # a power of two above both
GRANULE = 16
PIECE = 8  # ranks whose weights one thread loads and sums
LEVELLING_ROUNDS = 2
LEVELLING_UNITS = 2**16  # of a draw, in which a round sums the uncertain chances
WEIGHT_FLOOR = 2.0**-100
CERTAIN = 2**19  # chances are whole numbers over this, so that their running sum is exact
SLACK = 1 / 64  # draws that a stratum leaves for the rounding of its chances
MIXERS = (0x2C1B3C6D, 0x297A2D39)  # odd multipliers of the hash


def draws_for(stop: int, selected: int) -> int:
    """Of a head whose candidates end at this rank: at least one a stratum, unless it is to select nothing."""
    return selected and max(selected, -(-stop // STRATUM))


def strata_for(stop: int, selected: int) -> int:
    """How many there are, if the candidates end at this rank."""
    draws = SHORT_DRAWS if stop <= SHORT_ROW else MOST_DRAWS
    return max(-(-stop // STRATUM), -(-min(selected, stop) // draws))


def most_strata(capacity: int, selected: int) -> int:
    """Of any row that fits."""
    return max(strata_for(stop, selected) for stop in (capacity, min(capacity, SHORT_ROW)))
