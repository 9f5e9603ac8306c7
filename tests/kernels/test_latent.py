import pytest
import torch
from kernel_rig import DEVICE, DTYPES, random
from paging import batch_of, integers

from sfi_compile.kernels import load_kernels
from sfi_compile.kernels.attention import Attention
from sfi_compile.kernels.common.view import KVView

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on masked-out lanes


@pytest.mark.parametrize("flavour", ["triton", "reference"])
@pytest.mark.parametrize(
    ("heads", "sizes", "dtype", "is_varied"),
    [
        (18, (32, 24), torch.float32, True),
        (72, (80, 64), DTYPES[-1], False),
        *(pytest.param(heads, (576, 512), torch.bfloat16, False, marks=pytest.mark.gpu) for heads in (16, 128)),
    ],
    ids=str,
)
def test_it_equals_a_softmax_over_the_shared_key(flavour, heads, sizes, dtype, is_varied):
    """The store poses as two heads. Varied, it is in pages and scaled, and the logits have a cap and a sink."""
    lengths, keys, query = (
        [200, 0, 3],
        random(3, 1, 256, sizes[0], dtype=dtype),
        random(3, heads, 1, sizes[0], dtype=dtype),
    )
    stored = keys.where(torch.arange(256, device=DEVICE)[:, None] < integers(lengths)[:, None, None, None], torch.nan)
    pages, scales, cap, sinks = None, None, None, torch.full((3, heads), -torch.inf, device=DEVICE)
    if is_varied:
        stored, pages = stored.view(6, 1, 128, -1).flip(0) / 4, integers([[5, 4], [3, 2], [1, 0]])
        scales, cap, sinks = torch.full((2, 2), 4.0, device=DEVICE), 3.0, random(3, heads)
    stored = stored.expand(-1, 2, -1, -1)
    view = KVView(stored, stored[..., : sizes[1]], pages, scales)
    attention = Attention(query, view, 0.1, cap=cap, sink_logits=sinks if is_varied else None)
    output = load_kernels(flavour).attend_latent(attention, batch_of([0, 1, 2], lengths, [1] * 3))
    for row, length in enumerate(lengths):
        logits = 0.1 * query[row, :, 0].double() @ keys[row, 0, :length].double().T
        logits = torch.cat([cap * torch.tanh(logits / cap) if cap else logits, sinks[row, :, None]], 1)
        expected = logits.softmax(1)[:, :-1] @ keys[row, 0, :length, : sizes[1]].double()
        torch.testing.assert_close(output[row, :, 0].double(), expected, rtol=0, atol=1e-4 if is_varied else 3e-2)
