"""What only looks like the attention that the pass knows. Its result must be the model's own."""

import copy

import pytest
import torch
from graphs import LENGTH, operands, repeat, run_pass, sdpa, spelled_out, write

import sfi_compile


def opaque(namesake, function):
    """One node of the graph, under the name of one of torch's."""
    function.__name__ = namesake.__name__
    return torch.compiler.allow_in_graph(function)


@torch.library.custom_op("look_alike::softmax", mutates_args=())
def softmax_op(scores: torch.Tensor, dim: int) -> torch.Tensor:
    return (3 * scores).softmax(dim)


@torch.library.custom_op("look_alike::clear", mutates_args=["target"])
def clear_op(unused: torch.Tensor, target: torch.Tensor) -> None:
    target[:, 1] = 0


softmax_op.register_fake(lambda scores, dim: torch.empty_like(scores))
own_softmax = opaque(torch.softmax, lambda scores, dim: (3 * scores).softmax(dim))
own_matmul = opaque(torch.matmul, lambda first, second: (first @ second).tanh())
own_sdpa = opaque(sdpa, lambda *operands: -sdpa(*operands))
own_clone = opaque(torch.clone, lambda tensor: -tensor)
own_mul = opaque(torch.mul, lambda tensor, power: tensor**power)


def made_of(first=torch.matmul, softmax=torch.softmax, second=torch.matmul):
    def step(q, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        return second(softmax(first(q, repeat(keys).mT).masked_fill(~mask, -torch.inf), -1), repeat(values))

    return step


def fused(change_keys=lambda keys: keys, attend=sdpa):
    def step(q, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        return attend(q, change_keys(repeat(keys)), repeat(values), mask)

    return step


def through_data(tensor):
    tensor.data[:, 1] *= -1
    return tensor


def through_out(tensor):
    torch.neg(tensor, out=tensor)
    return tensor


def through_a_custom_op(tensor):
    clear_op(torch.ones(1), tensor)
    return tensor


def values_through_data(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    return sdpa(q, repeat(keys), through_data(repeat(values)), mask)


def scores_kept_in_the_bias(q, k, v, keys, values, position, mask):
    write(keys, values, position, k, v)
    bias = mask.float().log().repeat(1, q.shape[1], 1, 1)
    return bias.add_(q @ repeat(keys).mT).softmax(-1) @ repeat(values) + bias[..., :1]


def hidden(mask):
    return (~mask).float() * -1e4


def run_both(step):
    inputs = operands()
    originals = copy.deepcopy(inputs)
    _, result, output = run_pass(step, *inputs)
    torch.testing.assert_close(output, step(*originals))
    torch.testing.assert_close(inputs, originals)
    return result


@pytest.mark.filterwarnings("ignore:This overload of add")
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (made_of(softmax=own_softmax), "is not torch's softmax"),
        (made_of(softmax=softmax_op), "look_alike.softmax is not torch's softmax"),
        (made_of(first=own_matmul), r"go through \S+\.matmul"),
        (made_of(second=own_matmul), "is not torch's matmul"),
        (fused(attend=own_sdpa), "is not torch's scaled_dot_product_attention"),
        (fused(own_clone), "K or V"),
        (spelled_out(lambda scores, mask: own_mul(scores, 2).masked_fill(~mask, -torch.inf)), r"go through \S+\.mul"),
        (fused(through_data), "changed after it is repeated"),
        (fused(through_out), "changed"),
        (fused(through_a_custom_op), "changed"),
        (values_through_data, "changed after it is repeated"),
        (spelled_out(lambda scores, mask: through_data(scores).masked_fill(~mask, -torch.inf)), "scores"),
        (spelled_out(after=through_data), "weights"),
        (spelled_out(lambda scores, mask: scores.add(3, hidden(mask) + torch.arange(LENGTH))), "go through add"),
        (spelled_out(lambda scores, mask: scores.sub(3, -hidden(mask) + torch.arange(LENGTH))), "go through sub"),
        (spelled_out(lambda scores, mask: scores.masked_fill(~mask, -1e4) * 1e-4), "no longer mask"),
        (spelled_out(lambda scores, mask: (scores + mask.float().log()).clamp(min=-1e4) / 1e4), "no longer mask"),
        (spelled_out(lambda scores, mask: (scores + -1e4).masked_fill(~mask, -1e4)), "go through add"),
        (scores_kept_in_the_bias, "scores"),
    ],
)
def test_it_stays_dense_with_the_reason(step, reason):
    with pytest.warns(sfi_compile.SFIWarning, match=reason):
        assert run_both(step).rewritten == 0


def test_a_fill_that_still_masks_once_it_is_scaled_is_rewritten():
    assert run_both(spelled_out(lambda scores, mask: scores.masked_fill(~mask, -1e4) / 16)).rewritten == 1


def test_a_shared_mask_that_is_changed_through_data_is_read_again():
    def step(q, k, v, keys, values, position, mask):
        write(keys, values, position, k, v)
        mask = mask.clone()
        q = sdpa(q, keys, values, mask, enable_gqa=True)
        mask.data[..., :3] = False
        return sdpa(q, keys, values, mask, enable_gqa=True)

    assert run_both(step).rewritten == 2


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda q, k, v, keys, values: sdpa(q.expand(-1, -1, 2, -1), repeat(keys), repeat(values)), "no mask"),
        (lambda q, k, v, keys, values: sdpa(q, k, v, enable_gqa=True), "no position from an earlier step"),
        (lambda q, k, v, keys, values: own_sdpa(q, repeat(keys), repeat(values)), "not torch's"),
    ],
    ids=["two queries", "one key", "a look-alike"],
)
def test_a_refused_layer_is_reported_beside_one_that_matches(second, reason):
    def step(q, k, v, keys, values, position, mask):
        return second(fused()(q, k, v, keys, values, position, mask), k, v, keys, values)

    with sfi_compile.report() as report:
        result = run_both(step)
    (given,) = report.skipped.values()
    assert (result.rewritten, result.skipped) == (1, report.skipped) and reason in given
