"""The dense backend that vLLM chooses, extended so that SFI takes the rows that it can sample."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sfi_compile.config import LOW_BIT_DTYPES
from sfi_compile.integrations.vllm import NAME, config_of, dense_dtype, private
from sfi_compile.integrations.vllm.layers import Call, Layers
from sfi_compile.integrations.vllm.low_bit import key_bits_of
from sfi_compile.integrations.vllm.private import Engine, balance, graphs, runner
from sfi_compile.integrations.vllm.rows import Part
from sfi_compile.integrations.vllm.specs import shape_pages
from sfi_compile.integrations.vllm.steps import Share, Steps
from sfi_compile.kernels.common.view import KVView
from sfi_compile.runtime.state import needs_sketch

_SCALE, _ALIBI, _CACHE_DTYPE, _CAP = 2, 4, 6, 7  # among the arguments of a layer's attention
_UNROUNDED = "unquantized_query"


class _Given(NamedTuple):
    """What a layer was built with. Not every dense backend keeps it."""

    scale: float
    alibi_slopes: Any
    cap: float | None
    sinks: Tensor | None


class _Prepared(NamedTuple):
    """What a group of layers adds to the dense backend's metadata."""

    share: Share
    table: Tensor
    widened: Sequence[Any] = ()  # dense attention's metadata for each of the share's groups


class _Impl:
    """One layer's attention."""

    is_sfi = True  # for the entry point, which cannot import this
    requires_unquantized_query = True
    head_size: int
    key_bits: int | None = None  # if its cache holds codes
    has_sketch = False  # of its own, or in those
    steps: Steps | None = None
    _layers: Layers | None = None
    _is_cold = False

    def __init__(self, *args: Any, **keywords: Any) -> None:
        self.named_cache_dtype = args[_CACHE_DTYPE]
        self.given = _Given(args[_SCALE], args[_ALIBI], args[_CAP] or None, keywords.get("sinks"))
        self._engine = Engine.loading()
        self._config = config_of(self._engine.options)
        dense_args = [*args[:_CACHE_DTYPE], dense_dtype(args[_CACHE_DTYPE]), *args[_CACHE_DTYPE + 1 :]]
        super().__init__(*dense_args, **keywords)
        self._dense: Any = super()  # vLLM's class, which `_extended` puts after this one
        self._passes_unrounded = vars(self).pop("requires_unquantized_query", False)
        runner.watch_steps(layers_in)
        balance.watch_weights()
        graphs.add_plain_graphs(_plain_widths)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Prepares the layer, at the first moment at which it exists and the last before it is compiled."""
        self._dense.process_weights_after_loading(act_dtype)
        if hasattr(self, "_layer"):  # new weights for a running model
            return
        self._layer = next(layer for layer in self._engine.layers if layer.impl is self)
        self._round_query = None if private.PASSES_BOTH_QUERIES else self._layer.take_query_rounding()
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
                self._layers = layers = Layers(self._engine, own)
                steps = Steps(self._engine, layers) if layers.served else None
            for layer in own:
                layer.impl._layers, layer.impl.steps = layers, steps
                layer.impl._is_cold = bool(layers.turn_states) and layer.device.type == "cuda"
            for layer in layers.served:
                layer.extend_backend(_served)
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
        layers, own = self.layers, self._layer
        is_first_call, unrounded = layers.note_call(own), keywords.pop(_UNROUNDED, None)
        call = Call(query if unrounded is None else unrounded, key, value, output)

        def densely(tokens: Any, cache: Tensor, metadata: Any, output: Tensor) -> None:
            queries, keys, values = (None if each is None else each[tokens] for each in (query, key, value))
            queries = queries if self._round_query is None else self._round_query(queries)
            more = {_UNROUNDED: unrounded[tokens]} if self._passes_unrounded and unrounded is not None else {}
            self._dense.forward(layer, queries, keys, values, cache, metadata, output, **keywords, **more)

        if (made_up := balance.made_up()) and is_first_call and self.steps:
            layers.find_balance(own, call, kv_cache, made_up)
            self.steps.renew()
        if self.key_bits and key is None:
            raise ValueError("This model writes its own cache, which cannot be a low-bit one. Name its dtype instead.")
        if attn_metadata is None and layers.prefills and own in layers.prefills:
            layers.prefills.reserve(query.device)
        if own.name in layers.places and attn_metadata is not None:
            self._attend(call, kv_cache, attn_metadata, densely, is_first_call)
        elif self.key_bits:
            output.zero_()
        else:
            densely(slice(None), kv_cache, attn_metadata, output)
        return output

    def _attend(self, call: Call, cache: Tensor, metadata: Any, densely: Callable[..., None], is_counted: bool) -> None:
        layers, own, (share, table, widened) = self.layers, self._layer, metadata.sfi
        prefills = layers.prefills if layers.prefills and own in layers.prefills else None

        def view(rows: Any = slice(None)) -> KVView:
            return layers.view(own, cache, table[rows])

        if self._is_cold and self.steps and not runner.scheduled() and not torch.cuda.is_current_stream_capturing():
            # Compiles the kernels, or all requests would wait for the first turn.
            self._is_cold, spare = False, call.query.new_zeros(layers.turn_width, *call.query.shape[1:])
            turn = self.steps.made_up_turn()
            layers.attend(own, layers.turn_states, turn, Call(*[spare] * 4), view(turn.part.rows), is_counted)
        if share.decoding is not None:
            layers.attend(own, layers.states, share.decoding, call, view(share.decoding.part.rows), is_counted)
        if layers.coded and self.key_bits:
            lone_row = functools.partial(layers.coded.lone_row, own)
            if prefills:
                prefills.attend(own, (), call.query, lone_row, call.output)  # which warms up
            if not widened and share.decoding is None:  # a made-up step
                call.output.zero_()
            by_row = dict(zip((group.rows.start for group in share.widened), widened, strict=True))
            for group, scratch in layers.coded.widened(own, share.widened, call.keys, call.values, view):
                if prefills and group.sampled:
                    prefills.attend(own, [group.sampled._replace(row=0)], call.query, lone_row, call.output)
                else:
                    densely(group.tokens, scratch, by_row[group.rows.start], call.output[group.tokens])
        else:
            if share.needs_dense:
                part = share.dense[1] if share.dense else Part(slice(None), slice(None))
                with part.written(call.output) as output:
                    densely(part.tokens, cache, metadata, output)
            if prefills:
                prefills.attend(own, share.prefilling, call.query, view, call.output)
        if share.turns is not None:
            layers.attend(own, layers.turn_states, share.turns, call, view(share.turns.part.rows), is_counted)


def impl_in(config: Any) -> Any:
    """One of the worker's layers that have this backend, if any. All know the same `layers` and `steps`."""
    return next((layer.impl for layer in Engine(config).layers if isinstance(layer.impl, _Impl)), None)


def layers_in(config: Any) -> Layers | None:
    return impl.layers if (impl := impl_in(config)) else None


def _plain_widths(config: Any) -> Sequence[int]:
    layers = layers_in(config)
    return layers.widths if layers and layers.served and layers.can_be_plain else ()


class _Builder:
    """Prepares a step for a group of layers. Its metadata is the dense backend's, for the rows that are left to it."""

    layer_names: list[str]
    vllm_config: Any

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, *args: Any) -> Any:
        """Graphs for uniform steps at most, since the host decides which rows are SFI's, and which are widened."""
        dense: Any = super()
        layers = layers_in(vllm_config)
        widens = layers and layers.coded and layers.widths != Engine(vllm_config).step_widths
        most = private.SINGLE_TOKEN_GRAPHS if widens else private.UNIFORM_GRAPHS
        return min(dense.get_cudagraph_support(vllm_config, *args), most, key=lambda support: support.value)

    @functools.cached_property
    def _impl(self) -> Any:
        return next(layer.impl for layer in Engine(self.vllm_config).layers if layer.name in self.layer_names)

    def _share(self, step: Any) -> Share:
        return self._impl.steps.share(step.num_reqs, step.num_actual_tokens, step.max_query_len, step.causal is True)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        dense: Any = super()
        step, share, widened = common_attn_metadata, self._share(common_attn_metadata), []
        for group in share.widened if self._impl.key_bits else ():
            rows = np.arange(group.rows.start, group.rows.stop)
            own = private.for_rows(step, rows, group.rows, group.tokens, block_table_tensor=group.pages)
            widened.append(dense.build(0, own, fast_build=True))  # which shares no schedule with the others
        if share.dense and not self._impl.key_bits:
            step = private.for_rows(step, share.dense[0], *share.dense[1][:2])
        metadata = dense.build(common_prefix_len, step, fast_build)
        metadata.sfi = _Prepared(share, common_attn_metadata.block_table_tensor, widened)
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        dense: Any = super()
        metadata = dense.build_for_cudagraph_capture(common_attn_metadata)
        if not hasattr(metadata, "sfi"):  # not all go through `build`
            metadata.sfi = _Prepared(self._share(common_attn_metadata), common_attn_metadata.block_table_tensor)
        return metadata


class Backend(private.BackendBase):
    """What vLLM knows by the name SFI. It only says what SFI refuses, and leaves all else to the dense backend."""

    supported_dtypes = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3", *LOW_BIT_DTYPES]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(*args: Any, **keywords: Any) -> list[Any]:
        return [private.SKETCH_PAGES]

    @classmethod
    def _yes(cls, *args: Any) -> bool:
        return True

    @classmethod
    def _no(cls) -> bool:
        return False

    supports_sink = supports_mm_prefix = supports_per_head_quant_scales = supports_sliding_window = _yes
    supports_non_causal = supports_attn_type = supports_kv_connector = _yes
    supports_pcp = supports_dcp = supports_device_cpu_query_lens_mismatch = _no


def backend_for(choose: Callable[[Any, Any], Any], chosen: Any, layer: Any) -> Any:
    """The backend for a layer that needs that. vLLM's `choose` takes a backend to check, or None to find its own."""
    choose(chosen, layer)
    engine, wanted = Engine.loading(), layer._replace(kv_cache_dtype=dense_dtype(layer.kv_cache_dtype))
    dense, by_preset = choose(None, wanted), config_of(engine.options).cache_dtype_on("cuda") in LOW_BIT_DTYPES
    may_get_codes = layer.kv_cache_dtype in LOW_BIT_DTYPES or (layer.kv_cache_dtype == "auto" and by_preset)
    if may_get_codes and not (layer.has_sliding_window or engine.has_bidirectional_parts or engine.is_exact):
        # Rows are widened a few at a time.
        flash, triton = private.PLANLESS_BACKENDS
        if dense.get_name() not in (flash.name, triton.name):
            try:
                dense = choose(flash, wanted)
            except ValueError:
                dense = choose(triton, wanted)
    return _extended(dense)


def _subclass(prefix: str, *bases: Any, **attributes: Any) -> Any:
    return type(prefix + bases[-1].__name__, bases, {"__module__": __name__, **attributes})


@functools.cache
def _extended(dense: Any) -> Any:
    if dense.forward_includes_kv_cache_update:
        raise ValueError(f"SFI cannot extend {dense.get_name()}, which vLLM chooses for this model and card.")
    impl = _subclass(NAME, _Impl, dense.get_impl_cls())
    layouts = tuple(each for each in dense.supported_kv_cache_layouts() or private.LAYOUTS if each in private.LAYOUTS)
    answers = {"get_name": NAME, "get_impl_cls": impl, "supported_kv_cache_layouts": layouts}
    return _subclass(NAME, dense, **{name: staticmethod(lambda own=each: own) for name, each in answers.items()})


@functools.cache
def _served(backend: Any) -> Any:
    """For the layers that SFI attends in. By its name, vLLM gives them metadata that no other layer shares."""
    builder = _subclass(NAME, _Builder, backend.get_builder_cls())
    return _subclass("Served", backend, get_builder_cls=staticmethod(lambda: builder))
