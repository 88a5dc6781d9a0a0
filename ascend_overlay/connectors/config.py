"""Checks --kv-transfer-config in the front end, so that a mistake shows before a model loads."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ascend_overlay.blockers import all_at_once
from ascend_overlay.connectors.disagg import settings as disagg
from ascend_overlay.connectors.disagg.params import ParamsReader
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.parsing import ignored
from ascend_overlay.connectors.pool import settings as pool
from ascend_overlay.connectors.pool.store import check_master
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.peers import has_neighbours, own_host
from ascend_overlay.devices.cpu.memory import host_memory
from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError, nearest

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_FLAG, _MULTI = "--kv-transfer-config", "MultiConnector"
_DISAGG, _POOL = (disagg.PULL, disagg.PUSH, disagg.PULL_ALIAS), (pool.POOL, pool.POOL_ALIAS)
_EXTRA = "kv_connector_extra_config"
_POLICY, _MODULE = "kv_load_failure_policy", "kv_connector_module_path"


def check_connectors(
    arguments: "EngineArgs", device: Device, is_on_host: bool = True
) -> Iterator[str]:
    """Check and adapt the connectors' settings, and yield a warning for each ignored one.

    Only on the serving host does it look at Mooncake, the pool's file and the network.
    """
    config = arguments.kv_transfer_config
    with all_at_once() as found:
        for fields in _fields(config):
            with found.about(_FLAG):
                _check_name(fields.get("kv_connector"))
    for fields in _fields(config):
        name = fields.get("kv_connector")
        if path := fields.get(_MODULE):
            fields[_MODULE] = None
            yield f"{name}: {_MODULE} {path} is ignored, as the overlay brings this connector."
        if name in _DISAGG:
            _keep_policy(fields, vars(config))
    # vLLM's own "fail" gives no reason, and would apply to the pool too. So we apply it ourselves.
    # The `transfer-errors` patch records this change.
    config.kv_load_failure_policy = "recompute"
    children = connectors_in(config)
    for name in config.kv_connector_extra_config if config.kv_connector == _MULTI else ():
        if name not in ("connectors", _POLICY):
            yield f"{_MULTI}: {name} is ignored. Give it to one of its connectors."

    if len({child.kv_connector in _POOL for child in children}) < len(children):
        raise OverlayError(f"A {_MULTI} may hold one prefill/decode connector, and one pool.")
    with all_at_once() as found:
        if is_on_host and find_spec("mooncake") is None:
            with found.about(_FLAG):
                mooncake.load("engine")  # which says what to install
        for child in children:
            with found.about(_FLAG):
                if child.kv_connector in _POOL:
                    yield from _check_pool(child, arguments, is_on_host)
                else:
                    yield from _check_disagg(child, arguments, device, is_on_host)


def _check_name(name: object) -> None:
    if name not in _DISAGG + _POOL:
        raise OverlayError(
            f"{_FLAG} names {name}, which is not supported. Use "
            f"{', '.join(_DISAGG[:2] + _POOL[:1])}, or a {_MULTI} of them."
            + nearest(str(name), _DISAGG + _POOL)
        )


def check_model_for_connectors(config: "VllmConfig") -> None:
    """Raise if the model or its cache settings cannot work with the connectors."""
    if config.model_config.runner_type != "generate":
        raise OverlayError(
            "A pooling model keeps no KV cache to pass on. Drop --kv-transfer-config."
        )
    if all(child.kv_connector in _DISAGG for child in connectors_in(config.kv_transfer_config)):
        return
    model = config.model_config
    if not config.cache_config.enable_prefix_caching:
        if model.is_hybrid:
            raise OverlayError(
                "Without prefix caching, vLLM keeps no recurrent state that the pool could save. "
                "Drop --no-enable-prefix-caching."
            )
        if model.multimodal_config and not model.multimodal_config.mm_processor_cache_gb:
            raise OverlayError(
                "With --no-enable-prefix-caching and --mm-processor-cache-gb 0, vLLM does not hash "
                "images, and the pool would take one for another. Drop either flag."
            )


def check_request(transfer_config: "KVTransferConfig", params: Any) -> None:
    """Reject a request whose kv_transfer_params are malformed, or name a forbidden peer."""
    from vllm.exceptions import VLLMValidationError

    given = (getattr(params, "extra_args", None) or {}).get("kv_transfer_params")
    if given is None:
        return
    try:
        if not isinstance(given, dict):  # as `vllm_xargs` can make it. vLLM's engine would die.
            raise TransferError("they must be an object")
        for child in connectors_in(transfer_config) if transfer_config else ():
            if child.kv_connector in _DISAGG:
                ParamsReader(child).read(given, params.max_tokens)
    except TransferError as error:
        message = f"Bad kv_transfer_params: {error}."
        raise VLLMValidationError(message, parameter="kv_transfer_params") from None


def connectors_in(config: "KVTransferConfig") -> list[Any]:
    """Return a MultiConnector's children, or else `config` itself."""
    if config.kv_connector != _MULTI:
        return [config]
    try:
        return [type(config)(**fields) for fields in _fields(config)]
    except (TypeError, ValueError) as error:
        raise OverlayError(f"A connector of the {_MULTI} is set up wrongly: {error}") from None


def _fields(config: "KVTransferConfig") -> list[dict[str, Any]]:
    if config.kv_connector != _MULTI:
        return [vars(config)]
    children = config.kv_connector_extra_config.get("connectors")
    if not (children and isinstance(children, list) and all(isinstance(c, dict) for c in children)):
        raise OverlayError(f"A {_MULTI} needs a list `connectors` in kv_connector_extra_config.")
    return children


def _keep_policy(fields: dict[str, Any], parent: dict[str, Any]) -> None:
    """Puts the nearest kv_load_failure_policy among a connector's own settings.

    It goes into `fields`, from which vLLM builds a MultiConnector's children anew in each process.
    """
    extra = fields.get(_EXTRA, {})
    if isinstance(extra, dict):  # else `connectors_in` names the mistake
        given = (place.get(_POLICY) for place in (extra, fields, parent[_EXTRA], parent))
        fields[_EXTRA] = extra | {_POLICY: next(each for each in given if each is not None)}


def _check_disagg(
    config: "KVTransferConfig", arguments: "EngineArgs", device: Device, is_on_host: bool
) -> Iterator[str]:
    settings, name = disagg.read_disagg_settings(config), config.kv_connector
    if is_on_host:
        yield from (f"{name}: {warning}" for warning in _check_peers(config, settings))
        yield from mooncake.check_protocol(settings.protocol, settings.device_name, name)
    elif settings.allowed_peers is not None:
        settings.peers()  # which checks their form, and looks no name up
    if not 0 < config.kv_port < 2**16:
        raise OverlayError(f"kv_port must be from 1 to 65535, not {config.kv_port}.")
    yield from ignored(disagg.DisaggSettings, config.kv_connector_extra_config, name)
    side = "prefill" if config.is_kv_producer else "decode"
    for size, flag in {"dp": "data", "tp": "tensor", "pp": "pipeline"}.items():
        given = getattr(getattr(settings, side), f"{size}_size", None)
        if given not in (None, real := getattr(arguments, f"{flag}_parallel_size")):
            yield f"{name}: {side}.{size}_size {given} is ignored, as this server's is {real}."
    if settings.use_ascend_direct and is_on_host and not mooncake.has_ascend_transport():
        yield (
            f"{name}: use_ascend_direct is ignored, and transfers are staged through the host. It "
            f"needs {mooncake.NPU_WHEEL}: uninstall any other Mooncake wheel, and install "
            "ascend-overlay[mooncake-npu]."
        )
    elif settings.use_ascend_direct and device.torch_type != "npu":
        yield f"{name}: use_ascend_direct is ignored on {device.name}."


def _check_peers(config: "KVTransferConfig", settings: disagg.DisaggSettings) -> Iterator[str]:
    for name in settings.peers().unresolved_names():
        yield (
            f"allowed_peers: {name} has no address. Peers give their addresses, so it admits "
            "none until it has one."
        )
    calls_peers = config.kv_connector == disagg.PUSH or config.is_kv_consumer
    if calls_peers and settings.allowed_peers is None and not has_neighbours(own_host()):
        yield (
            f"{own_host()} is in no subnet with other hosts, so only peers on this host are "
            "allowed. Set allowed_peers in kv_connector_extra_config to their network."
        )


def _check_pool(
    config: "KVTransferConfig", arguments: "EngineArgs", is_on_host: bool
) -> Iterator[str]:
    settings, name = pool.read_pool_settings(config), config.kv_connector
    yield from ignored(pool.PoolSettings, config.kv_connector_extra_config, name)
    if settings.load_async and settings.use_layerwise:
        yield f"{name}: load_async is ignored, as use_layerwise loads within the step."
    if not is_on_host:
        return
    store, warnings = pool.read_store_settings(os.environ)
    yield from warnings
    yield from mooncake.check_protocol(store.protocol, store.device_name, name)
    engines = arguments.data_parallel_size_local
    if engines is None:
        engines = arguments.data_parallel_size if arguments.data_parallel_rank is None else 1
    workers = engines * arguments.tensor_parallel_size * arguments.pipeline_parallel_size
    if workers * store.global_segment_size > (free := host_memory().free):
        yield (
            f"{name}: as the pool fills, each of {workers} workers grows by "
            f"{store.global_segment_size / 2**30:.1f} GiB, and this host has {free / 2**30:.1f} "
            "GiB free. Lower global_segment_size, unless they run on other hosts."
        )
    check_master(store)
