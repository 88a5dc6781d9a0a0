from ascend_overlay.patches.registration import (
    DISAGG_CHANGES,
    DISAGG_RELIES_ON,
    connector_targets,
    has_connector,
)
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_NAME = "MooncakeLayerwiseConnector"


def _probe() -> Evidence:
    return has_connector(_NAME)


PATCH = Patch(
    id="layerwise-connector",
    family=Family.CONNECTORS,
    kind=Kind.REGISTER,
    targets=connector_targets("disagg.layerwise", _NAME),
    versions=">=0.34.0",
    reason=(
        "A layerwise deployment for Ascend stops with 'Unsupported connector type'. vLLM's own "
        "Mooncake connector sends nothing until the whole prefill has ended. " + DISAGG_CHANGES
    ),
    remove_when="vLLM has a connector of this name that pushes split and NZ caches by layer.",
    upstream=Upstream(UpstreamState.OUT_OF_TREE, "Platforms register their own connectors."),
    probe=_probe,
    relies_on=DISAGG_RELIES_ON,
    indispensable=False,
)
