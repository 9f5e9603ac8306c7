"""vLLM's dense backends, extended so that SFI takes the rows that it can sample. `Backend` fits the model."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.integrations.vllm import NAME, config_of, pages, private
from sfi_compile.integrations.vllm.layers import Layers
from sfi_compile.integrations.vllm.prefill import SampledRow
from sfi_compile.integrations.vllm.private import Engine
from sfi_compile.integrations.vllm.rows import Taken
from sfi_compile.kernels.common.step import BLOCK
from sfi_compile.runtime.state import needs_sketch


class _Share(NamedTuple):
    """How SFI and dense attention share a step's rows."""

    decoding: Taken | None = None
    prefilling: Sequence[SampledRow] = ()
    needs_dense: bool = True
    lengths: Tensor | None = None  # for dense attention, if they are not the rows' own


class _Impl:
    """One layer's attention."""

    supports_dcp = supports_pcp = False
    is_sfi = True  # for the entry point, which cannot import this
    head_size: int
    _layers: Layers | None = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self._engine = Engine.loading()
        self._config = config_of(self._engine.options)
        super().__init__(*args, **keywords)
        self._dense: Any = super()  # vLLM's class, which `_extended` puts after this one
        private.watch_steps()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Prepares the layer, at the first moment at which it exists and the last before it is compiled."""
        self._dense.process_weights_after_loading(act_dtype)
        if hasattr(self, "_layer"):  # new weights for a running model
            return
        self._layer = next(layer for layer in self._engine.layers if layer.impl is self)
        self._round_query = self._layer.take_query_rounding()
        # Dense layers too: vLLM would pad their pages to the same size anyway.
        if needs_sketch(self._config, self._engine.longest):
            shown = functools.partial(pages.without_sketch, head_size=self.head_size)
            self._layer.widen_pages(functools.partial(_with_sketch, dtype=act_dtype), shown)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    @property
    def layers(self) -> Layers:
        """The worker's layers, made in the first pass, in which vLLM measures the memory left for the cache."""
        if self._layers is None:
            own = [layer for layer in self._engine.layers if isinstance(layer.impl, _Impl)]
            with torch.inference_mode(False):
                self._layers = Layers(self._engine, own)
            for layer in own:
                layer.impl._layers = self._layers
        return self._layers

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **keywords: Any,
    ) -> Tensor:
        is_first_call = self.layers.note_call(self._layer)
        layers, own = self.layers, self._layer
        if own.name in layers.places and attn_metadata is None:
            layers.prefills.reserve(query.device)
        share = attn_metadata.sfi if own.name in layers.places and attn_metadata is not None else _Share()
        if share.needs_dense:
            # Copied only now, since a model may change its metadata until its layers run.
            dense = attn_metadata if share.lengths is None else private.with_lengths(attn_metadata, share.lengths)
            rounded = query if self._round_query is None else self._round_query(query)
            self._dense.forward(layer, rounded, key, value, kv_cache, dense, output, **keywords)
        if share.decoding is not None:
            layers.attend(own, share.decoding, query, kv_cache, attn_metadata.block_table, output, is_first_call)
        if own.name in layers.places and attn_metadata is not None:
            view = functools.partial(layers.view, own, kv_cache, attn_metadata.block_table)
            layers.prefills.attend(own, share.prefilling, query, view, output)
        return output


class _Builder:
    """Prepares a step for a group of layers. Its metadata is the dense backend's, with one more attribute."""

    layer_names: list[str]
    vllm_config: Any

    @classmethod
    def get_cudagraph_support(cls, *args: Any) -> Any:
        """Graphs for uniform steps at most, since the host decides which rows of a mixed step are SFI's."""
        dense: Any = super()
        return min(dense.get_cudagraph_support(*args), private.UNIFORM_GRAPHS, key=lambda support: support.value)

    @functools.cached_property
    def _layers(self) -> Layers | None:
        own = [layer for layer in Engine(self.vllm_config).layers if layer.name in self.layer_names]
        return next((each.impl.layers for each in own if each.name in each.impl.layers.places), None)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        dense: Any = super()
        metadata = dense.build(common_prefix_len, common_attn_metadata, fast_build)
        if self._layers is None:
            return metadata
        taken = self._layers.take(common_attn_metadata.num_reqs, common_attn_metadata.max_query_len)
        # A model may let some requests attend in both directions.
        prefilling = self._layers.take_prefills() if common_attn_metadata.causal is True else []
        ours = [slice(each.row, each.row + 1) for each in prefilling]
        ours += [taken.rows] if taken is not None and self._layers.serves(taken) else []
        needs_dense, lengths = sum(each.stop - each.start for each in ours) < common_attn_metadata.num_reqs, None
        if ours and needs_dense:
            # Dense attention still passes over SFI's rows, but reads one position of each.
            lengths = metadata.seq_lens.clone()
            for rows in ours:
                lengths[rows] = 1
        metadata.sfi = _Share(taken, prefilling, needs_dense, lengths)
        return metadata


class _Backend:
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]
    centre_dtype: torch.dtype | None = None  # if the pages hold a sketch

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """The default page size. The scan is faster if a block of the sketch is in one page."""
        dense: Any = super()
        return dense.get_preferred_block_size(BLOCK if cls.centre_dtype else default_block_size)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if cls.centre_dtype is None:
            return spec
        return private.widened(spec, pages.sketch_bytes(spec.head_size, cls.centre_dtype))

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return private.LAYOUTS

    @classmethod
    def _no(cls) -> bool:
        return False

    # vLLM refuses these at its start.
    supports_kv_connector = supports_batch_invariance = supports_rswa = supports_device_cpu_query_lens_mismatch = _no


def _extended(dense: Any) -> Any:
    impl = type(f"SFI{dense.get_impl_cls().__name__}", (_Impl, dense.get_impl_cls()), {})
    builder = type(f"SFI{dense.get_builder_cls().__name__}", (_Builder, dense.get_builder_cls()), {})
    parts = {"get_impl_cls": staticmethod(lambda: impl), "get_builder_cls": staticmethod(lambda: builder)}
    return type(f"SFI{dense.__name__}", (_Backend, dense), {"__module__": __name__, **parts})


@functools.cache
def _with_sketch(backend: Any, dtype: torch.dtype) -> Any:
    attributes = {"__module__": backend.__module__, "centre_dtype": dtype}
    return type(backend.__name__, (backend,), attributes)


_BACKENDS = {dense: _extended(dense) for dense in private.DENSE_BACKENDS}
_BY_NAME = {backend.__name__: backend for backend in _BACKENDS.values()}


def __getattr__(name: str) -> Any:
    """The backend of that name, which is how vLLM finds one."""
    if name != "Backend" and name not in _BY_NAME:
        raise AttributeError(name)
    return _BY_NAME.get(name) or _BACKENDS[private.dense_backend()]
