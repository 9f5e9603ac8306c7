"""Which of a model's layers a prefill samples, and what the report is told of each."""

from sfi_compile.config import Config
from sfi_compile.decode.prefill.chunk import Sampling
from sfi_compile.kernels import why_unfit
from sfi_compile.models.decoder import Decoder
from sfi_compile.runtime import prefill
from sfi_compile.runtime.notices import LEFT_DENSE, SLIDING
from sfi_compile.runtime.prefill import Sampler, Span, tally

_EXACT = "exact mode gives the dense model's output"
_LATENT = "it is latent attention, whose cache holds no keys to sample"
_WITH_MEDIA = "the prompt has images or the like, and the model's own attention feeds it"


class SampledLayers:
    def __init__(self, decoder: Decoder, config: Config, exact: bool = False) -> None:
        self._spec, self._sampler = decoder.spec, Sampler.of(config)
        self._reason = _EXACT if exact else prefill.why_dense(config, decoder.device, decoder.spec.stores[0].dtype)
        self._reasons = []  # by site
        for site in self._spec.sites:
            store = self._spec.stores[site.store]
            reasons = {SLIDING: store.window, _LATENT: store.is_latent, LEFT_DENSE: site.number in config.dense_layers}
            unfit = why_unfit(store.dtype, max(store.key_size, store.value_size), decoder.device)
            self._reasons.append(next((reason for reason, holds in reasons.items() if holds), unfit))
        self._sites = frozenset(number for number, reason in enumerate(self._reasons) if not reason)

    def sampling(self, span: Span) -> Sampling | None:
        return Sampling(self._sampler, span, self._sites) if not self._reason and self._sites and span.sampled else None

    def count(self, spans: list[Span], is_sampled: bool) -> None:
        """Counts the passes of one prompt."""
        products = sum(span.products for span in spans)
        stores = [self._spec.stores[site.store] for site in self._spec.sites]
        if self._reason or (self._sites and not is_sampled):
            heads = sum(stores[site].heads for site in self._sites)
            tally.count("model", self._reason or prefill.TOO_SHORT, products * heads)
            return
        for site, store, reason in zip(self._spec.sites, stores, self._reasons, strict=True):
            tally.count(site.name, reason, 0 if reason else products * store.heads)

    def count_media(self) -> None:
        tally.count("model", self._reason or _WITH_MEDIA)
