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
        self._has_sampled = False
        self._reasons = []  # by site
        for site in self._spec.sites:
            store = self._spec.stores[site.store]
            reasons = {SLIDING: store.window, _LATENT: store.is_latent, LEFT_DENSE: site.number in config.dense_layers}
            unfit = why_unfit(store.dtype, max(store.key_size, store.value_size), decoder.device)
            self._reasons.append(next((reason for reason, holds in reasons.items() if holds), unfit))
        self._sites = frozenset(number for number, reason in enumerate(self._reasons) if not reason)

    def sampling(self, span: Span) -> Sampling | None:
        return Sampling(self._sampler, span, self._sites) if not self._reason and self._sites and span.sampled else None

    def count(self, prompts: list[list[Span]], left_out: int | None) -> None:
        """Counts each prompt's passes. A call may feed the end of a sampled prompt apart, which needs no reason."""
        heads = [self._spec.stores[site.store].heads for site in self._spec.sites]
        if left_out is not None:  # a site that has attended for the last token alone
            heads[left_out] = 0
        is_long = [any(span.sampled for span in spans) for spans in prompts]
        for spans, is_sampled in zip(prompts, is_long, strict=True):
            products = sum(span.products for span in spans)
            if self._reason or (self._sites and not is_sampled):
                reason = self._reason or (None if self._has_sampled else prefill.TOO_SHORT)
                tally.count("model", reason, products * sum(heads[site] for site in self._sites))
                continue
            for site, count, reason in zip(self._spec.sites, heads, self._reasons, strict=True):
                tally.count(site.name, reason, 0 if reason else products * count)
        self._has_sampled |= any(is_long)

    def count_media(self) -> None:
        tally.count("model", self._reason or _WITH_MEDIA)
