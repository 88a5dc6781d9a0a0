"""A prefill/decode connector's worker half on its own, with real Mooncake and no model."""

from types import SimpleNamespace

from ascend_overlay.connectors.base import WorkerContext
from ascend_overlay.connectors.disagg.leases import encode_routes
from ascend_overlay.connectors.disagg.worker import DisaggWorker
from ascend_overlay.connectors.transport.messages import EngineDescription


def lone_worker(name, role, device, copier, shard, **extra):
    config = SimpleNamespace(
        kv_connector=name,
        kv_connector_extra_config=extra,
        is_kv_producer=role == "producer",
        is_kv_consumer=role == "consumer",
    )
    return DisaggWorker(config, WorkerContext(device, copier, shard, 0))


def routes_to(endpoint, shard, pushes):
    both = EngineDescription("", "", "", "", [], [shard], [endpoint])
    return encode_routes(both, both, pushes)
