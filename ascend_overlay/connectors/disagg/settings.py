"""The settings of the prefill/decode connectors, from kv_connector_extra_config."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from ascend_overlay.connectors.parsing import Size, read_settings
from ascend_overlay.connectors.transport.peers import AllowedPeers, default_peers, own_host
from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

PULL, PUSH = "MooncakeConnectorV1", "MooncakeLayerwiseConnector"
PULL_ALIAS = "MooncakeHybridConnector"
_STAGING_SIZES = range(2**20, 2**33 + 1)

_Ranks = Annotated[int, Meta(ge=1)] | None


class ParallelSizes(Struct):
    """One side's parallel sizes. They are only compared with this server's own."""

    dp_size: _Ranks = None
    tp_size: _Ranks = None
    pp_size: _Ranks = None


class DisaggSettings(Struct):
    prefill: ParallelSizes | None = None
    decode: ParallelSizes | None = None
    use_ascend_direct: bool = False
    protocol: Literal["tcp", "rdma"] = "tcp"
    device_name: str = ""
    staging_size: Size = Size(128 * 2**20)  # each slot costs a round trip, so few and large
    allowed_peers: list[str] | str | None = None
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"

    def peers(self) -> AllowedPeers:
        given = self.allowed_peers
        if given is None:
            return AllowedPeers(default_peers(own_host()))
        return AllowedPeers(given.split(",") if isinstance(given, str) else given)


def read_disagg_settings(transfer_config: "KVTransferConfig") -> DisaggSettings:
    where = f"kv_connector_extra_config of {transfer_config.kv_connector}"
    settings = read_settings(DisaggSettings, transfer_config.kv_connector_extra_config, where)
    if int(settings.staging_size) not in _STAGING_SIZES:
        raise OverlayError(f"{where}: staging_size must be from 1MB to 8GB.")
    return settings
