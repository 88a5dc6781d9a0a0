"""What the connectors' registrations share."""

from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence

_HOOK = "vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.register_connector"


def connector_targets(module: str, name: str, *aliases: str) -> dict[str, Callable[[Any], None]]:
    def under(alias: str) -> Callable[[Any], None]:
        return lambda register: register(alias, f"ascend_overlay.connectors.{module}", name)

    return {f"{_HOOK}[{alias}]": under(alias) for alias in (name, *aliases)}


def has_connector(name: str) -> Evidence:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    known = sorted(KVConnectorFactory._registry)
    return Evidence(name not in known, f"connectors: {known}")
