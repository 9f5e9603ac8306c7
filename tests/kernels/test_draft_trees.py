"""The look-up, the memory of earlier logits, and the trees that grow from both."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.drafts import SLOTS, Memory
from sfi_compile.kernels.drafts.recycle_reference import unpacked

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, at NaN
FLAVOURS = ["reference", "triton"]


def integers(values):
    return torch.tensor(values, device=DEVICE)


def memory_of(*rows):
    memory = Memory.allocate(len(rows), max(map(len, rows)) + 70, DEVICE)
    for text, tokens in zip(memory.text, rows, strict=True):
        text[: len(tokens)] = integers(tokens)
    return memory


def grown(flavour, memory, roots, width, chains=None, rooms=None, branches=True):
    kernels, roots = load_kernels(flavour), integers(roots)
    chains, rooms = integers(chains or [0] * len(roots)), integers(rooms or [99] * len(roots))
    return kernels.grow(
        memory, kernels.look_up(memory.text, roots + chains), roots.int(), chains, rooms, width, branches
    )


def paths_of(trees, row=0):
    tokens, ancestors = trees.tokens[row].tolist(), trees.ancestors[row, : trees.sizes[row]].tolist()
    return [tuple(token for node, token in enumerate(tokens) if bits >> node & 1) for bits in ancestors]


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_the_look_up_continues_the_longest_and_then_latest_match(flavour):
    cases = [
        ([1], [1]),
        ([1, 2, 3], [3]),
        ([1, 2, 3, 4, 5, 1, 2], [2, 3, 4, 5]),
        ([1, 2, 3, 0, 0, 1, 2, 4, 0, 0, 9, 1, 2], [2, 4, 0, 0]),
        ([7, 8, 1, 2, 3, 0, 0, 1, 2, 4, 7, 8, 1, 2], [2, 3, 0, 0]),
        ([5, 6, 5, 6], [6, 5, 6, 5]),  # it goes round again
        ([*range(2000), *range(980, 1030)], [1029, 1030, 1031, 1032]),
    ]
    memory, lengths = memory_of(*(text for text, _ in cases)), [len(text) for text, _ in cases]
    trees = grown(flavour, memory, lengths, 4)
    assert [list(paths_of(trees, row)[-1]) for row in range(len(cases))] == [path for _, path in cases]
    assert (load_kernels(flavour).look_up(memory.text, integers(lengths)) >> 32).tolist() == [0, 0, 2, 2, 4, 2, 32]


@pytest.mark.parametrize("flavour", FLAVOURS)
def test_a_tree_joins_the_look_up_with_earlier_logits_and_takes_the_likeliest_first(flavour):
    memory, kernels = memory_of([4, 5, 6, 7, 8, 9, 1, 4, 5, 6, 7]), load_kernels(flavour)
    first = grown(flavour, memory, [11], 2)
    logits = torch.full((1, 2, 300), -torch.inf, device=DEVICE)
    logits[0, 0, [201, 130]], logits[0, 1, 70] = integers([0.9, 0.1]).log(), 0
    logits[0, :, 299] = 9  # which is outside the embedding
    kernels.recycle(memory, first, logits, 299)
    paths = paths_of(grown(flavour, memory, [11], 16))
    assert paths_of(first) == [(7,), (7, 8)] and paths[:4] == [(7,), (7, 201), (7, 8), (7, 8, 9)]
    assert {(7, 130), (7, 8, 70)} < set(paths) and all(299 not in each for each in paths)


@pytest.mark.parametrize("branches", [True, False])
@pytest.mark.parametrize("width", [1, 8, pytest.param(32, marks=pytest.mark.gpu), 64])
def test_the_kernels_remember_and_grow_as_their_references_do(width, branches):
    """Rows: a usual one, one with a chain, one near its limit, and one that has ended. Some contexts share a slot."""
    tokens = integers([3, 4, 5, 3 + SLOTS, 70, 134])
    texts = [tokens[torch.randint(6, (60,))].tolist() for _ in range(4)]
    ours, theirs = memory_of(*texts), memory_of(*texts)
    for turn in range(2 if width > 8 else 4):
        sizes = [50 + turn, 40 + turn, 1 + turn, 0], width, [0, 3, 0, 2], [99, 99, 5, 99], branches
        trees = grown("triton", ours, *sizes)
        for actual, expected in zip(trees, grown("reference", ours, *sizes), strict=True):
            assert torch.equal(actual, expected)
        for row, size in enumerate(trees.sizes.tolist()):
            paths = paths_of(trees, row)
            assert len(set(paths)) == size and trees.depths[row, :size].tolist() == [len(each) - 1 for each in paths]
            assert branches or len(paths[-1]) == size
        assert paths_of(trees, 1)[min(3, width - 1)] == tuple(texts[1][39 + turn :][: min(4, width)])

        logits = torch.randn(4, width, SLOTS + 11, device=DEVICE).index_add(
            2, tokens, 8 * torch.rand(4, width, 6, device=DEVICE)
        )
        logits[2, 0] = torch.nan
        for flavour, memory in (("triton", ours), ("reference", theirs)):
            load_kernels(flavour).recycle(memory, trees, logits.to(DTYPES[-1]), SLOTS + 9)
        (chances, places), (own_chances, own_places) = unpacked(ours.likely), unpacked(theirs.likely)
        # A last bit may turn a tie.
        assert (places != own_places).sum() <= 2 + (chances > 0).sum() / 1000 and chances.sum(2).max() <= 1
        torch.testing.assert_close(
            chances * (places == own_places), own_chances * (places == own_places), rtol=0.03, atol=0
        )
        torch.testing.assert_close(ours.weights, theirs.weights)
        assert torch.equal(ours.contexts, theirs.contexts) and (ours.contexts[3] == -1).all()
    assert trees.sizes.tolist() == [width, width, min(trees.sizes[2], 5), 1]
