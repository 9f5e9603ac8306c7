"""Dense attention and the paper's kernels against their references: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
from kernel_rig import BOUNDARY, DEVICE, DTYPES, Rig, assert_same_selection, dense_float64, random, row_masks

from sfi_compile import PaperSelector

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes

FLAVOURS = ("reference", "triton")
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SMALL = {"preset": "paper", "sink": 3, "recent": 9, "selected": 70}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group", "head_size"), [(1, 32), (3, 64), (7, 80), (2, 96), (4, 128), (20, 256), (71, 64)])
def test_slow_and_fast_steps_equal_dense_while_all_is_kept(dtype, group, head_size):
    # Token-major and sliced, so that no stride is the obvious one.
    keys, values = random(2, 3, 100, 3, head_size, dtype=dtype)[:, :, :, 1:].transpose(2, 3)
    keys[:, :, 91:] = values[:, :, 91:] = keys[1, :, :11] = values[2, :, 20:27] = torch.nan
    rig = Rig("triton", layers=1, preset="paper", recent=9)
    for end, slow in ((90, 1), (91, 0)):
        query, mask = random(3, 1, 2 * group, head_size, dtype=dtype).transpose(1, 2), row_masks(100, end)
        output = rig.step(query, keys, values, mask)
        assert (rig.selects == slow).all()
        exact = dense_float64(query, keys, values, mask)
        torch.testing.assert_close(output.double(), exact, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("options", "mask_kind"),
    [
        # The interpreter is slow, so it takes each of the options and each kind of mask once.
        pytest.param(options, mask_kind, marks=[pytest.mark.gpu] * (first != second))
        for first, options in enumerate([{}, {"layout": "indexed"}, {"trigger": "sentence_start"}])
        for second, mask_kind in enumerate(["bool", "bias", "none"])
    ],
    ids=str,
)
def test_steps_match_the_reference(options, mask_kind):
    keys, values, bias = random(3, 2, 200, 32), random(3, 2, 200, 32), random(3, 1, 1, 200)
    rig, reference = (Rig(flavour, **SMALL, max_interval=4, min_interval=2, **options) for flavour in FLAVOURS[::-1])
    slow_counts = []
    for step, end in enumerate(range(190, 196)):
        query, mask = 2 * random(3, 4, 1, 32), row_masks(200, end)
        tokens = torch.tensor([BOUNDARY if step == row + 1 else 99 for row in range(3)], device=DEVICE)
        inputs = {
            "bool": (keys, values, mask),
            "bias": (keys, values, bias.masked_fill(~mask, torch.finfo(torch.float32).min)),
            "none": (keys[:, :, :end], values[:, :, :end], None),
        }[mask_kind]
        torch.testing.assert_close(
            rig.step(query, *inputs, tokens), reference.step(query, *inputs, tokens), rtol=0, atol=2e-5
        )
        assert_same_selection(rig, reference)
        slow_counts.append(int(rig.selects.sum()))
    assert any(0 < count < 3 for count in slow_counts)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("layout", ["indexed", "packed"])
def test_a_fast_step_reads_only_its_subset(flavour, layout):
    query, keys, values = random(1, 2, 1, 32), random(1, 1, 300, 32), random(1, 1, 300, 32)
    rig = Rig(flavour, **SMALL, layout=layout)
    rig.step(query, keys[:, :, :-1], values[:, :, :-1], None)
    subset = torch.zeros(300, dtype=torch.bool, device=DEVICE)
    subset[rig.state.subset(1).kept[0, 0, :73].long()] = subset[290:] = True
    expected = dense_float64(query, keys, values, subset[None])

    values[:, :, ~subset] = torch.nan
    torch.testing.assert_close(rig.step(query, keys, values, None).double(), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_only_the_row_that_meets_a_boundary_goes_slow(flavour):
    query, keys, values = random(2, 4, 1, 32), random(2, 2, 900, 32), random(2, 2, 900, 32)
    rig, tokens = Rig(flavour, layers=1, **SMALL, min_interval=1), torch.tensor([99, BOUNDARY], device=DEVICE)
    rig.step(query, keys[:, :, :-1], values[:, :, :-1], None)
    error = (rig.step(query, keys, values, None, tokens) - dense_float64(query, keys, values, None)).abs()
    assert rig.selects.tolist() == [0, 1]
    assert (error.view(2, 2, -1).amax(-1) < 2e-5).tolist() == [[False, False], [True, True]]
    assert rig.counters.tolist() == [2, 8, 6, 4 * 899 + 2 * 83 + 2 * 900, 4 * 899 + 4 * 900, 0]


@pytest.mark.parametrize("heads_per_program", [0.1, 0.5, 1.5])
def test_uneven_heads_are_shared_out_whole(heads_per_program):
    from sfi_compile.kernels.attention import decode, split_kv

    rows = round(split_kv.resident_programs(DEVICE, decode.PROGRAMS_PER_SM) * heads_per_program)
    query, keys, values = random(rows, 2, 1, 32), random(rows, 1, 600, 32), random(rows, 1, 600, 32)
    lengths = torch.linspace(598, 1, rows, device=DEVICE).long()[:, None, None, None]
    rig, reference = (Rig(flavour, layers=1, **SMALL, min_interval=1) for flavour in FLAVOURS[::-1])
    tokens = (torch.arange(rows, device=DEVICE) % 3 == 1) * BOUNDARY
    for step in range(2):
        mask = torch.arange(600, device=DEVICE) < lengths + step
        outputs = [each.step(query, keys, values, mask, tokens) for each in (rig, reference)]
        torch.testing.assert_close(*outputs, rtol=0, atol=2e-5)
    assert rig.selects.flatten().tolist() == [row % 3 == 1 for row in range(rows)]


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize(
    "options", [{}, {"preset": "dense"}, {"preset": "paper"}, SMALL | {"sink": 0, "selected": 0, "recent": 1}]
)
def test_rows_of_zero_and_one_positions(flavour, options):
    query, keys, values = random(2, 2, 1, 32), random(2, 1, 8, 32), random(2, 1, 8, 32)
    rig = Rig(flavour, **options)
    for end in (1, 2):
        mask = (torch.arange(8) < torch.tensor([[0], [end]])).to(DEVICE)[:, None, None]
        output = rig.step(query, keys, values, mask)
        assert (output[0] == 0).all()
        torch.testing.assert_close(output[1].double(), dense_float64(query, keys, values, mask)[1], rtol=0, atol=2e-5)
    assert not rig.selects.any()


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("change", ["none", "skip", "repeat", "newest key", "first key", "moved hole", "unfinished"])
def test_a_row_goes_slow_unless_it_continues(flavour, change):
    query, keys = random(3, 2, 1, 32), random(3, 2, 64, 32)
    rig = Rig(flavour, layers=1, **SMALL)
    if change == "unfinished":
        rig.step(query, keys, keys, row_masks(64, 49))
        rig.open(query, keys, row_masks(64, 50))
    else:
        rig.step(query, keys, keys, row_masks(64, 50))
    mask = row_masks(64, {"skip": 52, "repeat": 50}.get(change, 51))
    if change == "newest key":
        keys[2, 1, 49, 5] += 1
    if change == "first key":
        keys[2, :, :15] += 1
    if change == "moved hole":
        mask[2, ..., 33], mask[2, ..., 34] = True, False
    rig.open(query, keys, mask)
    expected = {"none": [0, 0, 0], "skip": [1, 1, 1], "repeat": [1, 1, 1], "unfinished": [1, 1, 1]}
    assert rig.selects.tolist() == expected.get(change, [0, 0, 1])


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_new_sequence_inherits_nothing_from_the_last(flavour):
    keys, queries = random(1, 2, 200, 32), 2 * random(3, 1, 4, 1, 32)
    used, fresh = (Rig(flavour, layers=1, **SMALL, max_interval=2) for _ in range(2))
    for rig, fed in ((used, queries * torch.nan), (used, queries), (fresh, queries)):
        rig.counters.zero_()
        for step, query in enumerate(fed):
            rig.step(query, keys[:, :, : 190 + step], keys[:, :, : 190 + step], None)
    assert_same_selection(used, fresh)


def selector_inputs(rig, length):
    """Three rows of two heads, of which the first two rows are slow."""
    keys = torch.zeros(3, 2, length, 32, device=DEVICE)
    mask = (torch.arange(length) >= torch.tensor([[0], [length // 3], [0]])).to(DEVICE)[:, None, None]
    rig.open(torch.zeros(3, 6, 1, 32, device=DEVICE), keys, mask)
    rig.selects[2] = 0
    return rig.state.step, rig.state.subset(0), rig.state._ranking


@pytest.mark.parametrize("selector", [PaperSelector(), PaperSelector(lambda_clip=1)])
def test_scores_match_the_reference_across_chunks(selector):
    scores = []
    for flavour in FLAVOURS:
        torch.manual_seed(0)
        rig = Rig(flavour, selector=selector, **SMALL)
        step, subset, ranking = selector_inputs(rig, 4500)
        subset.logits.copy_(1.5 * random(*subset.logits.shape))
        subset.key_norms.copy_(random(*subset.key_norms.shape).exp())
        # Its influence must cross into the next chunk. A higher peak would put an unclipped λ too near 1 for float32.
        for row in range(2):
            step.part_of(subset.logits, row)[..., 2045] = 6
        rig.state.kernels.paper_scores(selector, step, subset, ranking)
        first, second, fast = (step.part_of(ranking.scores, row) for row in range(3))
        assert fast.isnan().all(), "fast rows are left alone"
        scores.append(torch.cat([first[:, :4488], second[:, :2988]], 1))
    torch.testing.assert_close(*scores, rtol=3e-5, atol=1e-4)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("kind", ["distinct", "ties", "constant"])
@pytest.mark.parametrize("selected", [1, 700, 7000])
def test_top_k_is_exact_and_prefers_the_newer(flavour, kind, selected):
    options = {**SMALL, "selected": selected}
    rig = Rig(flavour, **options)
    step, subset, ranking = selector_inputs(rig, 9000)
    scores = random(*ranking.scores.shape)
    scores[..., 5::50] = -torch.inf
    ranking.scores.copy_({"distinct": scores, "ties": scores.round(), "constant": torch.ones_like(scores)}[kind])
    chosen = subset.kept[..., 3:].fill_(-1)
    rig.state.kernels.top_k(step, subset, ranking)

    for row, head, count in ((0, 1, 8988), (1, 0, 5988)):
        values = step.part_of(ranking.scores[head], row)[:count].tolist()
        best = sorted(sorted(range(count), key=lambda index: (values[index], index))[-selected:])
        assert chosen[row, head].tolist() == [3 + each for each in best] + [-1] * (chosen.shape[-1] - len(best))
    assert (chosen[2] == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["indexed", "packed"])
def test_offsets_past_two_to_the_31(layout):
    if torch.cuda.mem_get_info()[0] < 8 * 2**30:
        pytest.skip("needs 8 GiB of free GPU memory")
    cache = torch.randn(9, 8, 2**18, 128, dtype=torch.bfloat16, device=DEVICE)
    query = 4 * random(9, 16, 1, 128, dtype=torch.bfloat16)
    rig = Rig("triton", preset="paper", layout=layout)
    slow = rig.step(query, cache[:, :, :-1], cache[:, :, :-1], None)
    last = cache[-1:, -1:]
    expected = dense_float64(query[-1:, -2:], last[:, :, :-1], last[:, :, :-1], None)
    torch.testing.assert_close(slow[-1:, -2:].double(), expected, rtol=0, atol=3e-2)

    fast = rig.step(query, cache, cache, None)
    assert not rig.selects.any()
    subset = torch.cat([last[:, :, rig.state.subset(1).kept[8, -1, :2052].long()], last[:, :, -257:]], 2)
    expected = dense_float64(query[-1:, -2:], subset, subset, None)
    torch.testing.assert_close(fast[-1:, -2:].double(), expected, rtol=0, atol=3e-2)
