"""Which pages a layer asks vLLM for: ones with a sketch, ones of codes, or a window's beside those."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from sfi_compile.integrations.vllm import pages, private
from sfi_compile.integrations.vllm.private import Layer
from sfi_compile.kernels.common.step import BLOCK


def shape_pages(layer: Layer, layers: Sequence[Layer], key_bits: dict[str, int]) -> None:
    """Gives the layer its kind of pages. `key_bits` names those among the `layers` that hold codes."""
    dtype, coded = layer.dtypes[0], [each for each in layers if each.name in key_bits]
    if layer in coded:
        layer.extend_backend(functools.partial(_subclass, _Codes, key_bits=key_bits[layer.name], dtype=dtype))
    elif coded and layer.slides:
        heads, size = coded[0].heads_and_size
        room = heads * pages.low_bit_bytes(size, key_bits[coded[0].name], dtype)
        layer.extend_backend(functools.partial(_subclass, _BesideCodes, position_bytes=room))
    elif layer.impl.has_sketch:  # dense layers too, which vLLM would pad anyway
        layer.extend_backend(functools.partial(_subclass, _Sketched, dtype=dtype))
        layer.show_pages(functools.partial(pages.without_sketch, head_size=layer.impl.head_size))


class _Sketched:
    """Pages with a sketch after K and V."""

    dtype: torch.dtype

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """The default page size. The scan is faster if a block of the sketch is in one page."""
        dense: Any = super()
        return dense.get_preferred_block_size(BLOCK)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return private.with_position_bytes(spec, pages.sketch_bytes(spec.head_size, cls.dtype), keeps_own=True)


class _Codes(_Sketched):
    """Pages of codes. Each holds whole blocks with their centres, since rows can share it but not the page before."""

    key_bits: int

    @classmethod
    def get_supported_kernel_block_sizes(cls, *args: Any, **keywords: Any) -> list[Any]:
        return [private.WHOLE_BLOCKS]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return (block_size or 0) % BLOCK == 0

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.block_size % BLOCK and spec.block_size > 1:  # with 1, vLLM only asks for a position's bytes
            raise ValueError(
                f"A low-bit cache needs a --block-size that is a multiple of {BLOCK}, not {spec.block_size}."
            )
        return private.with_position_bytes(spec, pages.low_bit_bytes(spec.head_size, cls.key_bits, cls.dtype))


class _BesideCodes:
    """A window's pages, which must be no larger than those of codes."""

    position_bytes: int

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        return private.with_pages_within(spec, cls.position_bytes)


@functools.cache
def _subclass(mixin: type, backend: Any, **attributes: Any) -> Any:
    return type(backend.__name__, (mixin, backend), {"__module__": backend.__module__, **attributes})
