"""Attention for a tree of tokens, dense and sampled, and the move of its accepted path."""

import pytest
import torch
from kernel_rig import DEVICE, DTYPES, dense_float64, random
from paging import integers, paged, run_step, state_of, with_sketch

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.addressing_reference import read_whole
from sfi_compile.kernels.common.step import Batch, Shape
from sfi_compile.kernels.common.view import KVView

HEADS, CAPACITY = 2, 512
FLAVOURS = ["reference", "triton"]


def on_gpu(*shapes):
    return [pytest.param(each, marks=pytest.mark.gpu) for each in shapes]


class Trees:
    """A whole random tree, one that a tile's edge cuts, a smaller one in a short row, and a row that has ended."""

    def __init__(self, width, group, size, dtype):
        counts, self.lengths = [width, width, width // 2, 1], [500, 383 + width // 2, 100, 0]
        self.sees = torch.eye(width, dtype=torch.bool).repeat(4, 1, 1)
        for row, node in torch.cartesian_prod(torch.arange(4), torch.arange(1, width)).tolist():
            self.sees[row, node] |= self.sees[row, torch.randint(node, ())]
            if node >= counts[row]:  # padding repeats the root
                self.sees[row, node] = self.sees[row, 0]
        ancestors = (self.sees.long() << torch.arange(width)).sum(2).to(DEVICE)
        self.batch = Batch(integers(range(4)), integers(self.lengths), queries=integers(counts), ancestors=ancestors)
        self.query = random(4, width, HEADS * group, size, dtype=dtype).transpose(1, 2)
        self.keys, self.values = (random(4, HEADS, CAPACITY, size, dtype=dtype) for _ in range(2))
        self.visible = torch.zeros(4, 1, width, CAPACITY, dtype=torch.bool, device=DEVICE)
        for row, (length, count) in enumerate(zip(self.lengths[:3], counts, strict=False)):
            self.visible[row, ..., : length - count] = True
            self.visible[row, 0, :, length - count : length] = self.sees[row, :, :count]
            # So that a token that is wrongly seen, or missed, changes much.
            self.keys[row, :, length - count : length] *= 3
        self.shape = Shape(1, 4, HEADS, group, size, size, CAPACITY, 4 * CAPACITY, dtype, DEVICE, width=width)

    def attention(self):
        view = with_sketch(paged(self.keys, self.values, self.lengths, 128))
        return Attention(self.query, view, self.query.shape[3] ** -0.5)

    def real(self, output):
        """Without padding."""
        is_real = torch.arange(self.shape.width, device=DEVICE) < self.batch.queries[:3, None]
        return output[:3].transpose(1, 2)[is_real].double()

    def dense(self):
        return self.real(dense_float64(self.query, self.keys, self.values, self.visible))


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("shape", [(8, 3, 24), (64, 2, 16), *on_gpu((16, 4, 128), (32, 4, 128), (64, 4, 128))], ids=str)
def test_each_token_sees_the_row_and_its_own_ancestors(shape, flavour):
    trees = Trees(*shape, dtype := DTYPES[-1] if shape[2] == 128 else torch.float32)
    output = load_kernels(flavour).attend_multi_query(trees.attention(), trees.batch)
    tolerance = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(trees.real(output), trees.dense(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("shape", [(8, 3, 32), *on_gpu((2, 4, 128), (4, 4, 128), (8, 4, 128), (8, 8, 128))], ids=str)
def test_so_does_one_that_is_verified_on_a_sample(shape, flavour):
    trees = Trees(*shape, DTYPES[-1] if shape[2] == 128 else torch.float32)
    # The positions that may be skipped weigh little, so the sample's error is small beside that of a wrong mask.
    trees.query[..., 0] = 3
    trees.keys[0, :, 4:372, 0] = trees.keys[1, :, 4:260, 0] = -2 * shape[2] ** 0.5
    state = state_of(flavour, trees.shape, recent=128, selected=16)
    output, expected = trees.real(run_step(state, trees.batch, trees.attention())), trees.dense()
    assert state.step.selects.tolist() == [1, 1, 0, 0]
    assert ((output - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.25
    chain = trees.real(run_step(state, trees.batch._replace(ancestors=None), trees.attention()))
    assert shape[0] == 2 or ((chain - expected).norm(dim=2) / expected.norm(dim=2)).max() > 1, "the test has power"


@pytest.mark.parametrize("flavour", FLAVOURS)
@pytest.mark.parametrize("is_paged", [False, True])
def test_an_accepted_path_moves_up_behind_its_root_in_every_layer(is_paged, flavour):
    layers = [[random(4, HEADS, 256, size, dtype=DTYPES[-1]) for size in (24, 24)] for _ in range(3)]
    views = [KVView(keys.clone(), values.clone()) for keys, values in layers]
    if is_paged:
        views = [(torch.manual_seed(0), paged(*each, [256] * 4, 128))[1] for each in layers]
    addresses = torch.tensor([(each.keys.data_ptr(), each.values.data_ptr()) for each in views], device=DEVICE)
    lengths, accepted = [120, 7, 50, 0], [[0, *range(2, 21)], [0, 1, 2, 9, 10], [0], [0, 5]]
    paths = torch.tensor([each + each[-1:] * (21 - len(each)) for each in accepted], device=DEVICE)
    load_kernels(flavour).keep_paths(views, addresses, integers(lengths), paths)
    for view, before in zip(views, layers, strict=True):
        for row, (length, path) in enumerate(zip(lengths, accepted, strict=True)):
            kept = [*range(length - 1), *(length - 1 + each for each in path)] if length else [*range(256)]
            after = read_whole(view, Batch(integers(range(4)), integers([len(kept)] * 4)), row)
            assert all(torch.equal(new, old[row, :, kept].float()) for new, old in zip(after, before, strict=False))
