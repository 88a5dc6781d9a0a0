"""A KV connector's hooks, for the layers around which vLLM does not call them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group


@contextmanager
def kv_connector_layer_hooks(layer_names: Sequence[str]) -> Iterator[None]:
    """Around one layer, or around a replay of all of them, in which no Python runs."""
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    if connector is None or not connector.has_connector_metadata():
        yield
        return
    for name in layer_names:
        connector.wait_for_layer_load(name)
    yield
    for name in layer_names:
        connector.save_kv_layer(name, None, None)
