from ascend_overlay.patches.registration import (
    DISAGG_CHANGES,
    DISAGG_RELIES_ON,
    connector_targets,
    has_connector,
)
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "MooncakeConnectorV1"


def _probe() -> Evidence:
    return has_connector(_NAME)


PATCH = Patch(
    id="pull-connector",
    family=Family.CONNECTORS,
    kind=Kind.REGISTER,
    targets=connector_targets("disagg.pull", _NAME, "MooncakeHybridConnector"),
    versions=">=0.34.0",
    reason=(
        "A prefill/decode setup for Ascend stops with 'Unsupported connector type'. vLLM's own "
        "Mooncake connector takes one tensor for each layer, in memory that it can register. "
        + DISAGG_CHANGES
    ),
    remove_when="vLLM has a connector of this name that moves split and NZ caches.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own connectors."),
    probe=_probe,
    relies_on=DISAGG_RELIES_ON,
    indispensable=False,
)
