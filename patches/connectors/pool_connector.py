from ascend_overlay.patches.registration import (
    CONNECTOR_RELIES_ON,
    connector_targets,
    has_connector,
)
from ascend_overlay.patches.vllm_classes import REQUEST, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "AscendStoreConnector"


def _probe() -> Evidence:
    return has_connector(_NAME)


PATCH = Patch(
    id="pool-connector",
    family=Family.CONNECTORS,
    kind=Kind.REGISTER,
    targets=connector_targets("pool.connector", _NAME, "MooncakeConnectorStoreV1"),
    versions=">=0.34.0",
    reason=(
        "A deployment for Ascend with a KV pool stops with 'Unsupported connector type'. vLLM's "
        "own connector for Mooncake Store needs CUDA, and is not layerwise."
    ),
    remove_when="vLLM has a connector of this name that stores split and NZ caches.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own connectors."),
    probe=_probe,
    relies_on=(*CONNECTOR_RELIES_ON, *members(REQUEST, "num_in_flight_tokens", "num_preemptions")),
    indispensable=False,
)
