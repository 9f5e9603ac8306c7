"""vLLM's dense backends, extended so that SFI takes the rows that it can sample. `Backend` fits the model."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sfi_compile.config import LOW_BIT_DTYPES
from sfi_compile.integrations.vllm import NAME, config_of, dense_dtype, private
from sfi_compile.integrations.vllm.layers import Call, Layers
from sfi_compile.integrations.vllm.low_bit import Group, key_bits_of
from sfi_compile.integrations.vllm.prefill import Prefills, SampledRow
from sfi_compile.integrations.vllm.private import Engine, balance, runner
from sfi_compile.integrations.vllm.rows import Taken
from sfi_compile.integrations.vllm.specs import shape_pages
from sfi_compile.kernels.common.view import KVView
from sfi_compile.runtime.state import needs_sketch

_CACHE_DTYPE = 6  # among the arguments of a layer's attention


class _Share(NamedTuple):
    """How SFI and dense attention share a step's rows."""

    decoding: Taken | None = None
    prefilling: Sequence[SampledRow] = ()
    needs_dense: bool = True
    lengths: Tensor | None = None  # for dense attention, if they are not the rows' own
    widened: Sequence[tuple[Group, Any]] = ()  # on codes, the rows that do not decode, with dense attention's metadata


class _Impl:
    """One layer's attention."""

    supports_dcp = supports_pcp = False
    is_sfi = True  # for the entry point, which cannot import this
    head_size: int
    key_bits: int | None = None  # if its cache holds codes
    has_sketch = False  # of its own, or in those
    _layers: Layers | None = None

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self.named_cache_dtype = args[_CACHE_DTYPE]
        self._engine = Engine.loading()
        self._config = config_of(self._engine.options)
        dense_args = [*args[:_CACHE_DTYPE], dense_dtype(args[_CACHE_DTYPE]), *args[_CACHE_DTYPE + 1 :]]
        super().__init__(*dense_args, **keywords)
        self._dense: Any = super()  # vLLM's class, which `_extended` puts after this one
        runner.watch_steps()
        balance.watch_weights()

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Prepares the layer, at the first moment at which it exists and the last before it is compiled."""
        self._dense.process_weights_after_loading(act_dtype)
        if hasattr(self, "_layer"):  # new weights for a running model
            return
        self._layer = next(layer for layer in self._engine.layers if layer.impl is self)
        self._round_query = self._layer.take_query_rounding()
        own = [layer for layer in self._engine.layers if isinstance(layer.impl, _Impl)]
        coded = key_bits_of(self._engine, self._config, own)
        self.key_bits = coded.get(self._layer.name)
        self.has_sketch = bool(self.key_bits) or needs_sketch(self._config, self._engine.longest)
        if self.key_bits or self.named_cache_dtype in LOW_BIT_DTYPES:
            self._layer.set_cache_dtype(f"k{self.key_bits}v6" if self.key_bits else "auto")
        shape_pages(self._layer, own, coded)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def fused_rope_kvcache_supported(self) -> bool:
        return not self.key_bits and self._dense.fused_rope_kvcache_supported()

    def do_kv_cache_update(self, *args: Any) -> None:
        if not self.key_bits:
            self._dense.do_kv_cache_update(*args)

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
        prefills = layers.prefills if layers.prefills and own in layers.prefills else None
        if prefills and attn_metadata is None:
            prefills.reserve(query.device)
        call = Call(query, key, value, output)
        if (made_up := balance.made_up()) and is_first_call:
            layers.find_balance(own, call, kv_cache, made_up)
        if self.key_bits and key is None:
            raise ValueError("This model writes its own cache, which cannot be a low-bit one. Name its dtype instead.")
        if self.key_bits and attn_metadata is None:
            return output.zero_()
        share = attn_metadata.sfi if own.name in layers.places and attn_metadata is not None else _Share()
        if share.needs_dense:
            # Copied only now, since a model may change its metadata until its layers run.
            dense = attn_metadata if share.lengths is None else private.with_lengths(attn_metadata, share.lengths)
            rounded = query if self._round_query is None else self._round_query(query)
            self._dense.forward(layer, rounded, key, value, kv_cache, dense, output, **keywords)
        if share.decoding is not None:
            layers.attend(own, share.decoding, call, kv_cache, attn_metadata.block_table, is_first_call)
        if self.key_bits:
            self._attend_widened(call, kv_cache, attn_metadata, prefills)
        elif prefills and attn_metadata is not None:
            view = functools.partial(layers.view, own, kv_cache, attn_metadata.block_table)
            prefills.attend(own, share.prefilling, query, view, output)
        return output

    def _attend_widened(self, call: Call, cache: Tensor, metadata: Any, prefills: Prefills | None) -> None:
        layers, own, widened = self.layers, self._layer, metadata.sfi.widened
        lone_row = functools.partial(layers.coded.lone_row, own)
        if prefills:
            prefills.attend(own, (), call.query, lone_row, call.output)  # which warms up
        if not widened and metadata.sfi.decoding is None:  # a made-up step
            call.output.zero_()

        def view(rows: slice) -> KVView:
            return layers.view(own, cache, metadata.block_table[rows])

        held = layers.coded.widened(own, [group for group, _ in widened], call.keys, call.values, view)
        for (group, scratch), (_, dense) in zip(held, widened, strict=True):
            if prefills and group.sampled:
                prefills.attend(own, [group.sampled._replace(row=0)], call.query, lone_row, call.output)
            else:
                query, keys, values, output = (each[group.tokens] for each in call)
                self._dense.forward(own.module, query, keys, values, scratch, dense, output)


class _Builder:
    """Prepares a step for a group of layers. Its metadata is the dense backend's, with one more attribute."""

    layer_names: list[str]
    vllm_config: Any

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, *args: Any) -> Any:
        """Graphs for uniform steps at most, since the host decides which rows are SFI's, and which are widened."""
        dense: Any = super()
        most = private.SINGLE_TOKEN_GRAPHS if Engine(vllm_config).has_codes else private.UNIFORM_GRAPHS
        return min(dense.get_cudagraph_support(vllm_config, *args), most, key=lambda support: support.value)

    @functools.cached_property
    def _layers(self) -> Layers | None:
        own = [layer for layer in Engine(self.vllm_config).layers if layer.name in self.layer_names]
        return next((each.impl.layers for each in own if each.name in each.impl.layers.places), None)

    @functools.cached_property
    def _is_coded(self) -> bool:
        return any(layer.impl.key_bits for layer in Engine(self.vllm_config).layers if layer.name in self.layer_names)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        dense: Any = super()
        metadata = dense.build(common_prefix_len, common_attn_metadata, fast_build)
        if self._layers is None:
            return metadata
        taken = self._layers.take(common_attn_metadata.num_reqs, common_attn_metadata.max_query_len)
        # A model may let some requests attend in both directions.
        prefilling = self._layers.take_prefills() if common_attn_metadata.causal is True else []
        if self._is_coded:
            groups = self._layers.coded.groups(taken.rows if taken else slice(0), prefilling)
            metadata.sfi = _Share(
                taken, needs_dense=False, widened=[(each, _for_group(metadata, each)) for each in groups]
            )
            return metadata
        taken = taken if taken is not None and self._layers.serves(taken) else None
        ours = [slice(each.row, each.row + 1) for each in prefilling] + ([taken.rows] if taken else [])
        needs_dense, lengths = sum(each.stop - each.start for each in ours) < common_attn_metadata.num_reqs, None
        if ours and needs_dense:
            # Dense attention still passes over SFI's rows, but reads one position of each.
            lengths = metadata.seq_lens.clone()
            for rows in ours:
                lengths[rows] = 1
        metadata.sfi = _Share(taken, prefilling, needs_dense, lengths)
        return metadata


def _for_group(metadata: Any, group: Group) -> Any:
    sizes = group.tokens.stop - group.tokens.start, group.width, group.longest
    return private.for_rows(metadata, group.rows, group.offsets, group.batch.lengths, group.pages, sizes)


class _Backend:
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", *LOW_BIT_DTYPES]

    @staticmethod
    def get_name() -> str:
        return NAME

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


_BACKENDS = {dense: _extended(dense) for dense in private.DENSE_BACKENDS}
_BY_NAME = {backend.__name__: backend for backend in _BACKENDS.values()}


def __getattr__(name: str) -> Any:
    """The backend of that name, which is how vLLM finds one."""
    if name != "Backend" and name not in _BY_NAME:
        raise AttributeError(name)
    return _BY_NAME.get(name) or _BACKENDS[private.dense_backend()]
