import triton
import triton.language as tl

from sfi_compile.kernels import guard
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.attention.softmax import Query, load_query, query_of
from sfi_compile.kernels.chunks import Work, head_at, line, load_totals, roughly_below, totals_of, work_of
from sfi_compile.kernels.overlap import await_inputs, overlap_arguments, release_next
from sfi_compile.kernels.step import Batch, Evidence, Heads, Ranking, Step
from sfi_compile.kernels.view.kernel import Cache, cache_of, first_position, open_head, positions_of, read, write

_POWER = tl.constexpr(guard.DRIFT_POWER)
_DRIFT_MEMORY = tl.constexpr(guard.DRIFT_MEMORY)
_MISS_MEMORY = tl.constexpr(guard.MISS_MEMORY)
_PRIOR = tl.constexpr(guard.MISS_PRIOR)
_PRIOR_WEIGHT = tl.constexpr(guard.MISS_PRIOR_WEIGHT)
_FLOOR = tl.constexpr(guard.DRIFT_FLOOR)


@triton.jit(do_not_specialize=["most_kept"])
def _prepare(
    query: Query,
    cache: Cache,
    new: Cache,
    batch: Batch,
    heads: Heads,
    slow: tl.tensor,
    most_kept: tl.tensor,
    drift_limit: tl.tensor,
    BLOCK_W: tl.constexpr,
    BLOCK_G: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program a head. Its two jobs share a launch, which costs more than either, and all loads come first."""
    index = tl.program_id(0).to(tl.int64)
    row, head = index // cache.H, index % cache.H
    if drift_limit is not None:
        own, is_running = tl.load(batch.slots + row) * cache.H + head, tl.load(batch.lengths + row) > 0
    await_inputs(OVERLAP)
    release_next(OVERLAP)
    if new.k is not None:
        length = tl.load(batch.lengths + row)
        tokens, count = tl.arange(0, BLOCK_W), 1 if batch.queries is None else tl.load(batch.queries + row)
        k, v = read(new, open_head(new, row, head), tokens, tokens < count)
        origin, is_fed = open_head(cache, row, head), (tokens < count) & (length > 0)
        where = positions_of(batch, row, first_position(batch, row), length - count + tokens, is_fed)

    if drift_limit is not None:
        members, dims = tl.arange(0, BLOCK_G), tl.arange(0, cache.BLOCK_D)[None, :]
        entries, live = own * query.G + members, (members < query.G) & is_running
        anchors, inside = heads.anchor + entries[:, None] * cache.D + dims, live[:, None] & (dims < cache.D)
        now = load_query(query, cache, index, members, 0, members < query.G).to(tl.float32)
        then, steps = tl.load(anchors, inside, 0.0), tl.load(heads.steps + own, is_running, 0)
        usual, risks = tl.load(heads.usual_drift + entries, live, 0.0), tl.load(heads.miss + entries, live, 0.0)
        is_slow, skips_some = tl.load(slow + index) != 0, tl.load(heads.recent_start + own, is_running, 0) > most_kept

        moved = tl.sum((now - then) * (now - then), 1) / tl.maximum(tl.sum(now * now + then * then, 1), _FLOOR)
        usual += (moved - usual) / tl.minimum(tl.maximum(steps, 1), _DRIFT_MEMORY)
        ratio = moved / tl.maximum(usual, _FLOOR)
        for _ in tl.static_range(_POWER):
            risks *= ratio
        is_slow |= skips_some & (tl.sqrt(tl.sum(risks) / query.G) > drift_limit)
        # Every thread has read the old state before any thread replaces it.
        tl.debug_barrier()
        tl.store(heads.usual_drift + entries, tl.where(steps > 0, usual, 0.0), live)
        tl.store(heads.miss + entries, _PRIOR, live & (steps == 0))
        tl.store(heads.miss_count + entries, _PRIOR_WEIGHT, live & (steps == 0))
        tl.store(anchors, now, inside & (is_slow | (steps == 0)))
        tl.store(slow + index, 1, is_slow)
    if new.k is not None:
        write(cache, origin, where, is_fed, k, v)


@triton.jit
def _sum_squares(work: Work, heads: Heads, evidence: Evidence) -> None:
    """The squared attention on one chunk of the positions that were older than recent."""
    head, first = head_at(work, tl.program_id(0)), tl.program_id(1) * work.CHUNK
    older = tl.load(heads.recent_start + head.own, head.is_slow, 0)
    # A new row's old selection may be longer than the row.
    if (
        (older <= work.sink + work.selected)
        | (first >= older)
        | (tl.load(heads.steps + head.own, head.is_slow, 0) == 0)
    ):
        return
    ranks = first + tl.arange(0, work.CHUNK)
    for member in tl.range(work.G, loop_unroll_factor=2):
        logits = tl.load(line(evidence.logits, work, head, member, work.G) + ranks, roughly_below(ranks, older), 0.0)
        squares = tl.exp((logits - tl.load(evidence.log_sums + head.index * work.G + member)) * 2)
        tl.store(totals_of(work, head, member) + tl.program_id(1), tl.sum(tl.where(ranks < older, squares, 0.0)))


@triton.jit
def _note_misses(work: Work, heads: Heads, evidence: Evidence) -> None:
    """One program for each query head adds up the chunks, and takes the kept positions off again."""
    head, member, most_kept = head_at(work, tl.program_id(0)), tl.program_id(1), work.sink + work.selected
    older = tl.load(heads.recent_start + head.own, head.is_slow, 0)
    if (older <= most_kept) | (tl.load(heads.steps + head.own, head.is_slow, 0) == 0):
        return
    logits = line(evidence.logits, work, head, member, work.G)
    log_sum = tl.load(evidence.log_sums + head.index * work.G + member)
    whole, squares = tl.sum(load_totals(work, head, member, older, 0.0)), tl.zeros([work.CHUNK], tl.float32)
    for start in range(0, most_kept, work.CHUNK):
        places = start + tl.arange(0, work.CHUNK)
        live = places < most_kept
        ranks = tl.load(heads.kept + head.own * heads.width + places, live, 0)
        live &= (places == 0) | (ranks != 0)  # a sample's unfilled places hold 0
        squares += tl.exp((tl.load(logits + ranks, live, float("-inf")) - log_sum) * 2)

    entry, missed = head.own * work.G + member, tl.maximum(whole - tl.sum(squares), 0.0)
    before, noted = tl.load(heads.miss + entry), tl.minimum(tl.load(heads.miss_count + entry) + 1, _MISS_MEMORY)
    tl.debug_barrier()
    tl.store(heads.miss + entry, before + (missed - before) / noted)
    tl.store(heads.miss_count + entry, noted)


@triton.jit
def _note_far(work: Work, heads: Heads, evidence: Evidence, BLOCK: tl.constexpr) -> None:
    """One program for each query head."""
    head, member = head_at(work, tl.program_id(0)), tl.program_id(1)
    if head.is_slow == 0:
        return
    logits = line(evidence.logits, work, head, member, work.G)
    kept_count = head.start + tl.minimum(head.count, work.selected)
    skipped = head.start + head.count - kept_count
    attended = tl.load(work.lengths + head.index // work.H) - skipped
    top, total, far = tl.load(evidence.sink_logits + head.index * work.G + member), 1.0, 0.0
    for start in range(0, attended, BLOCK):
        places = start + tl.arange(0, BLOCK)
        is_kept = places < kept_count
        ranks = tl.where(is_kept, tl.load(heads.kept + head.own * heads.width + places, is_kept, 0), places + skipped)
        logit = tl.load(logits + ranks, places < attended, float("-inf"))
        new_top = tl.maximum(top, tl.max(logit))
        weights, shrink = tl.exp(logit - new_top), tl.exp(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights)
        far = far * shrink + tl.sum(tl.where(is_kept & (places >= head.start), weights, 0.0))
    tl.store(heads.far + head.own * work.G + member, far / tl.maximum(total, 1.0))


def prepare(attention: Attention, step: Step) -> None:
    if attention.new is None and step.policy.drift_limit is None:
        return
    _, _, width, head_size = attention.query.shape
    _prepare[(step.slow.numel(),)](
        query_of(attention), cache_of(attention.view), cache_of(attention.new), step.batch,
        step.heads, slow=step.slow, most_kept=step.policy.most_kept, drift_limit=step.policy.drift_limit,
        BLOCK_W=triton.next_power_of_2(width), BLOCK_G=triton.next_power_of_2(attention.group),
        num_warps=1 if max(attention.group, width) * head_size <= 1024 else 4, **overlap_arguments(step.slow.device),
    )  # fmt: skip


def note_misses(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    work, grid = work_of(step, ranking)
    _sum_squares[grid](work, step.heads, evidence)
    _note_misses[(grid[0], work.G.value)](work, step.heads, evidence, num_warps=8)


def note_far(step: Step, evidence: Evidence, ranking: Ranking) -> None:
    work, grid = work_of(step, ranking)
    _note_far[(grid[0], work.G.value)](work, step.heads, evidence, BLOCK=1024)
