"""The pool's settings: the connector's own, and Mooncake's from MOONCAKE_CONFIG_PATH."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ascend_overlay.connectors.parsing import Size, ignored, read_settings
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

POOL, POOL_ALIAS = "AscendStoreConnector", "MooncakeConnectorStoreV1"
MAX_FILE_BYTES = 2**20
_FILE = "MOONCAKE_CONFIG_PATH"
_OVERRIDES = {
    "MOONCAKE_MASTER": "master_server_address",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "global_segment_size",
}
_HOST_AND_PORT = re.compile(r"\[?(?P<host>[\w.:-]+?)\]?:(?P<port>\d{1,5})", re.ASCII)


class PoolSettings(Struct):
    backend: str = "mooncake"
    use_layerwise: bool = False
    load_async: bool = False
    save_decode_cache: bool = False
    enable_lookup: bool | None = None  # by default, unless it only consumes
    state_checkpoint_tokens: Annotated[int, Meta(ge=1)] | None = None


class StoreSettings(Struct):
    master_server_address: str = ""
    metadata_server: str = "P2PHANDSHAKE"
    protocol: Literal["tcp", "rdma", "ascend"] = "tcp"
    device_name: str = ""
    global_segment_size: Size = Size(2**30)  # that each worker gives to the pool
    tenant_id: str = "default"

    @property
    def master(self) -> Address | None:
        """Return the master's address, or None for a URL of etcd or the like."""
        found = _HOST_AND_PORT.fullmatch(self.master_server_address)
        return Address(found["host"], int(found["port"])) if found else None


def read_pool_settings(transfer_config: "KVTransferConfig") -> PoolSettings:
    where = f"kv_connector_extra_config of {transfer_config.kv_connector}"
    settings = read_settings(PoolSettings, transfer_config.kv_connector_extra_config, where)
    if settings.backend.lower() != "mooncake":
        raise OverlayError(f"{where}: the only backend is mooncake, not {settings.backend!r}.")
    if settings.enable_lookup is None:
        settings.enable_lookup = transfer_config.is_kv_producer
    return settings


def read_store_settings(environ: Mapping[str, str]) -> tuple[StoreSettings, list[str]]:
    """Return Mooncake's settings, and a warning for each ignored key."""
    path = environ.get(_FILE, "").strip()
    given, where = (_read_file(Path(path).expanduser()), path) if path else ({}, _FILE)
    if isinstance(given, dict) and isinstance(given.get("protocol"), str):
        given["protocol"] = given["protocol"].lower()
    settings = read_settings(StoreSettings, given, where)
    warnings = list(ignored(StoreSettings, given, where))
    for variable, name in _OVERRIDES.items():
        if value := environ.get(variable, "").strip():
            override = getattr(read_settings(StoreSettings, {name: value}, variable), name)
            settings = msgspec.structs.replace(settings, **{name: override})
            where = variable if name == "master_server_address" else where
    _check_master(settings, where, warnings)
    if settings.protocol == "ascend":
        settings.protocol = "tcp"
        warnings.append(
            f"{path}: the pool is staged through the host, so protocol ascend is taken as tcp."
        )
    return settings, warnings


def _check_master(settings: StoreSettings, where: str, warnings: list[str]) -> None:
    given, master = settings.master_server_address, settings.master
    if not given:
        raise OverlayError(
            f"{where}: the pool needs master_server_address, such as 10.0.0.1:50051. Put it in the "
            f"JSON file that {_FILE} names, or set MOONCAKE_MASTER. {' '.join(warnings)}".strip()
        )
    if not (0 < master.port < 2**16 if master else re.match("(etcd|redis|k8s)://.", given)):
        raise OverlayError(f"{where}: master_server_address must be HOST:PORT, not {given!r}.")


def _read_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
        # Given bytes, json sees through byte-order marks and UTF-16.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise OverlayError(f"{path}, from {_FILE}, is no readable JSON file: {cause}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found and found[name] != value:
            raise ValueError(f"it gives {name} twice")
        found[name] = value
    return found
