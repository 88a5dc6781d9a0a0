"""A KV connector's hooks, for the layers around which vLLM does not call them."""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group


@contextmanager
def using_cache(layer_name: str) -> Iterator[None]:
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    if connector is None or not connector.has_connector_metadata():
        yield
        return
    connector.wait_for_layer_load(layer_name)
    yield
    connector.save_kv_layer(layer_name, None, None)
