"""Runs of layers that travel together, as Mooncake is slow with small pieces."""

from collections import Counter
from collections.abc import Iterable

from ascend_overlay.connectors.pool.objects import Format
from ascend_overlay.kv_cache.block_layout import in_model_order

_EFFICIENT_BYTES = 256 * 2**10


def divide_into_bands(formats: Iterable[Format]) -> list[frozenset[str]]:
    """The first is one layer, so that computing starts soon. Each next is twice as large."""
    sections = [section for each in formats for section in each.sections]
    sizes = Counter({section.layer: section.stop - section.start for section in sections})
    bands: list[frozenset[str]] = []
    band, size, wanted = [], 0, 0
    for tensor in in_model_order(section.tensors[0][1] for section in sections):
        band.append(tensor.layer)
        size += sizes[tensor.layer]
        if size >= wanted:
            bands.append(frozenset(band))
            band, size, wanted = [], 0, min(2 * size, _EFFICIENT_BYTES)
    return [*bands, frozenset(band)] if band else bands
