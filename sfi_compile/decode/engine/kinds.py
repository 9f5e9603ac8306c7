"""Sorts a model's attention layers into kinds. Layers of one kind have one shape and one mask, and share a state."""

from typing import NamedTuple

from sfi_compile import kernels
from sfi_compile.decode.request import Request
from sfi_compile.decode.speculative.costs import draft_configs
from sfi_compile.kernels.common.step import BLOCK, Shape, capacity_for, next_power_of_2, round_up
from sfi_compile.models.probe.spec import Site, Store
from sfi_compile.runtime.notices import LATENT, LEFT_DENSE, SLIDING
from sfi_compile.runtime.state import needs_sketch

_LATENT_GROUP = 16  # the most query heads that verify on a latent store together; more would not fit in a program


class Kind(NamedTuple):
    shape: Shape  # of one layer
    window: Store | None  # whose window the rows may outgrow
    unfit: str | None  # why the kernels cannot take it
    dense: str | None  # why it reads all that it sees
    is_latent: bool


def kinds_of(request: Request) -> list[Kind]:
    """The kind of each site."""
    decoder, cache, config, settings = request.decoder, request.cache, request.config, request.settings
    kinds, rows, capacity = [], len(cache.rows), capacity_for(cache.page_table.capacity)
    needs = [row.length + limit for row, limit in zip(cache.rows, settings.limits(rows), strict=True)]
    # Rounded up, so that calls of about one size share their state and graphs.
    scratch = min(next_power_of_2(sum(round_up(need, BLOCK) for need in needs)), rows * capacity)
    for site in decoder.spec.sites:
        store = cache.stores[site.store]
        heads = _heads_of(site, store)
        shape = Shape(
            layers=1,
            slots=rows,
            heads=heads,
            group=site.query_heads // heads,
            head_size=store.key_size,
            value_size=store.value_size,
            capacity=capacity,
            scratch=scratch,
            dtype=store.dtype,
            device=cache.device,
            key_bits=cache.coding.key_bits if cache.coding and site.store in cache.coded_stores else None,
        )
        # Such a small group leaves room for a key that is twice as wide.
        widest = max(store.key_size // (1 + store.is_latent), store.value_size)
        window = store if store.window and store.window < max(needs) else None
        unfit = kernels.why_unfit(store.dtype, widest, cache.device)
        reasons = {SLIDING: window, LEFT_DENSE: site.number in config.dense_layers, LATENT: store.is_latent}
        dense = unfit or next((reason for reason, holds in reasons.items() if holds), None)
        kinds.append(Kind(shape, window, unfit, dense, store.is_latent))
    return kinds


def _heads_of(site: Site, store: Store) -> int:
    """The KV heads that the kernels see. A latent store's one head poses as several."""
    counts = range(1, site.query_heads + 1) if store.is_latent else ()
    fitting = (count for count in counts if site.query_heads % count == 0 and site.query_heads <= count * _LATENT_GROUP)
    return next(fitting, store.heads)


def sketched_stores(request: Request) -> set[int]:
    """The stores whose sketch the request's steps would scan, but for codes, which are their own."""
    config, capacity = request.config, capacity_for(request.cache.page_table.capacity)
    configs = draft_configs(config).values() if request.settings.exact else [config]
    if not any(needs_sketch(each, capacity) for each in configs):
        return set()
    sites = request.decoder.spec.sites
    scanned = {site.store for site, kind in zip(sites, kinds_of(request), strict=True) if not kind.dense}
    return scanned.difference(request.cache.coded_stores)
