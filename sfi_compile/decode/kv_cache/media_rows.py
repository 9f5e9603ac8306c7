"""Whose images a prompt means, where it leaves them out. Rows may differ in their images alone."""

from collections.abc import Hashable

import numpy as np

from sfi_compile.decode.kv_cache.cache import Cache
from sfi_compile.kernels.checksum.checksum_reference import checksums


def without_other_media(cache: Cache, shared: np.ndarray) -> np.ndarray:
    """The `shared` lengths [prompts, rows], with 0 for the rows that hold other images than the prompt means.

    A prompt means the row in its own place if none shares more with it, or else one whose whole text it continues.
    """
    rows, media = cache.rows, [_media_of(cache, number) for number in range(len(cache.rows))]
    allowed, by_place, has_moved = shared.copy(), [], False
    for number, lengths in enumerate(shared.tolist()):
        fitting = [other for other, row in enumerate(rows) if 0 < row.media_end <= lengths[other]]
        if not fitting:
            continue
        most, own = max(lengths[other] for other in fitting), media[number]
        best = {media[other] for other in fitting if lengths[other] == most}
        continued = {media[other] for other in fitting if lengths[other] == most == rows[other].length}
        is_clear = len({media[other] for other in fitting}) == 1 or (len(best) == 1 and best == continued)
        if not is_clear and own not in best:
            raise _unclear(number)
        meant = best.pop() if is_clear else own
        by_place += [] if is_clear else [number]
        has_moved |= meant != own
        allowed[number, [other for other in fitting if media[other] != meant]] = 0
    if has_moved and by_place:
        raise _unclear(by_place[0])
    return allowed


def _media_of(cache: Cache, row: int) -> Hashable:
    """A key that is equal for rows with the same images: a checksum of K and V, which a window may no longer hold."""
    store = next((number for number, each in enumerate(cache.stores) if not each.window), None)
    if store is None or not (end := cache.rows[row].media_end):
        return row
    return tuple(checksums(cache.first_positions(store, row, end)).tolist())


def _unclear(row: int) -> ValueError:
    problem = f"Row {row} of input_ids could go on from rows of the cache that have different images or the like."
    return ValueError(f"{problem} Pass them again, or continue each row's whole text.")
