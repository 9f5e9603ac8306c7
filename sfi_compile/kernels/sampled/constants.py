"""The sampled method's constants, which the kernels, their references and the C share. docs/method.md uses them."""

# The sketch.
BITS = 2  # of an element
LEVEL_WIDTH = 0.996  # in root mean squares; the best for normal values
SPREAD_FLOOR = 1e-15
LEAST_RUN = 16  # blocks that one program sketches and weighs
# Each step checks one key of every block against its hash. This stride visits all, and any span of them soon.
CHECK_STRIDE = 79
HASH_MIXER = 0x2C1B3C6D

# A row's own balance. It comes from so many pairs of keys, so far apart.
BALANCE_PAIRS, BALANCE_GAP = 64, 64
BALANCE_RANGE = 10  # bits below the largest channel, at which smaller ones count in the mean
BALANCE_LEEWAY = 2  # bits that an outlier keeps, which bounds the harm if later queries are large there

# The scan.
QUERY_LEVELS = 32  # a root mean square, so that int8 holds all but 4 of them
# Exact logits that estimate a softmax's denominator, in parts of one size: anchors, then evenly spread candidates.
PROBE_PARTS, PROBES_A_PART, MOST_SINK_PROBES = 4, 64, 4
TEMPERING = 0.8  # the power of a candidate's estimated attention that its weight is; below 1 because estimates err
MOST_LINE_BYTES = 2**15  # of a head's queries, which one program holds
LOG2_WEIGHTS = (-100, 8)  # the least and the most

# The draw. Positions go to strata in groups of `GRANULE`, and each stratum draws its own share, in one program.
GRANULE = 16
STRATUM, MOST_DRAWS = 2048, 96  # the most positions and draws of one
MOST_SHARED_DRAWS = 248  # for several tokens, since each stratum leaves a partial result for each
STEADY_STRATA = 32  # over which `selected` is spread at most; a longer row draws more
SHORT_ROW, SHORT_DRAWS = 10240, 64  # up to that length, a step waits for one program's latency, so each draws fewer
PER_THREAD = 8  # positions whose weights one thread loads and sums
LEVELLING_ROUNDS = 2
LEVELLING_RANGE = 2**30  # a round sums the uncertain chances in units of a draw: this over the squared `draw_bound`
WEIGHT_FLOOR = 2.0**-100
CERTAIN = 2**19  # chances are whole numbers over this, so that their running sum is exact
SLACK = 1 / 64  # draws that a stratum leaves for the rounding of its chances
MIXERS = (0x2C1B3C6D, 0x297A2D39)  # odd multipliers of the hash

# The work queue, as timed on an H100: the items of all heads that each kernel aims at, and its most programs.
QUERY_ITEMS, SCAN_ITEMS, WHOLE_ITEMS = 396, 1056, 1056
WIDE_SCAN_ITEMS = 396  # with several tokens a row
QUERY_PROGRAMS, PROGRAMS = 396, 2112
MOST_SCANNED = 4096  # positions an item
EXACT_POSITIONS, MOST_EXACT_ITEMS = 160, 32  # of sink and recent an item, and of such items a head


def draw_rate(selected: int) -> int:
    """The least draws for each `STRATUM` of positions. With a fixed number, the error would grow with the context."""
    return min(-(-selected // STEADY_STRATA), STRATUM // 2)


def draws_for(stop: int, selected: int) -> int:
    """The draws of a head whose candidates end there."""
    return max(selected, draw_rate(selected) * -(-stop // STRATUM))


def draw_bound(most_draws: int) -> int:
    """A power of two above a stratum's draws."""
    return 1 << most_draws.bit_length()


def strata_for(stop: int, selected: int, most_draws: int) -> int:
    draws = SHORT_DRAWS if stop <= SHORT_ROW else most_draws
    return max(-(-stop // STRATUM), -(-min(draws_for(stop, selected), stop) // draws))


def most_factor(tolerance: float) -> float:
    """The factor from weight to chance at which a drawn position stands for `tolerance` of the softmax."""
    return max(tolerance, 1e-37) ** -TEMPERING
