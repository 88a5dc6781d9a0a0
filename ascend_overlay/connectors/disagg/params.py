"""Reads a request's kv_transfer_params. They come from HTTP clients, so are all checked."""

import re
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from ascend_overlay.connectors.disagg.settings import PUSH, read_disagg_settings
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport.addresses import METASERVER_PATH, Address
from ascend_overlay.connectors.transport.messages import Name

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

MAX_BATCH = 1024
# Stricter than a URL need be, so that no two parsers can read different hosts from it.
_URL = re.compile(
    rf"https?://([\w.-]+|\[[\da-f:]+\])(:\d{{1,5}})?(/\w+)*{METASERVER_PATH}(\?[\w=&-]*)?"
)
_OFFER_FIELDS = ("remote_engine_id", "remote_host", "remote_port", "remote_request_id", "prompt")


class Offer(Struct):
    """Says where to claim a lease. `prompt` is the digest of the tokens that it covers."""

    remote_engine_id: Name | None = None
    remote_host: Annotated[str, Meta(min_length=1, max_length=253)] | None = None
    remote_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    remote_request_id: Name | None = None
    prompt: Name | None = None

    @property
    def address(self) -> Address:
        return Address(str(self.remote_host), int(self.remote_port or 0))


class TransferParams(Offer):
    do_remote_prefill: bool = False
    do_remote_decode: bool = False
    metaserver: Annotated[str, Meta(max_length=2048)] | None = None
    transfer_id: Name | None = None  # the name that a proxy wants the lease to have
    batch_kv_transfer_params: Annotated[dict[str, Offer], Meta(max_length=MAX_BATCH)] | None = None
    remote_prefill_cached_tokens: Annotated[int, Meta(ge=0, lt=2**31)] | None = None  # vLLM's own

    @property
    def offers(self) -> dict[str, Offer]:
        """Return the offers by request id for a list of prompts, or else the only one."""
        return dict(self.batch_kv_transfer_params or {"": self})


class ParamsReader:
    def __init__(self, transfer_config: "KVTransferConfig") -> None:
        self._config = transfer_config
        self._pushes = transfer_config.kv_connector == PUSH
        self.peers = read_disagg_settings(transfer_config).peers()

    def read(self, given: Any, max_tokens: int | None) -> TransferParams | None:
        """Check `given`, and return None if it asks for no transfer."""
        try:
            params = msgspec.convert({} if given is None else given, TransferParams)
        except msgspec.ValidationError as error:
            raise TransferError(str(error).replace("`$.", "`")) from None
        if not params.do_remote_prefill and not params.do_remote_decode:
            return None
        self._check_role(params, max_tokens)
        if params.do_remote_decode == self._pushes:
            for offer in params.offers.values():
                self._check_offer(offer)
        elif self._pushes:
            self._check_metaserver(params.metaserver)
        return params

    def _check_role(self, params: TransferParams, max_tokens: int | None) -> None:
        config = self._config
        if params.do_remote_prefill and params.do_remote_decode:
            raise TransferError("only one of do_remote_prefill and do_remote_decode may be true")
        if not (config.is_kv_producer if params.do_remote_decode else config.is_kv_consumer):
            job = "prefill" if params.do_remote_decode else "decode"
            raise TransferError(f"they ask a {config.kv_role} to {job}. Check the proxy's URLs")
        if params.do_remote_decode and max_tokens != 1:
            raise TransferError("with do_remote_decode, max_tokens must be 1")

    def _check_offer(self, offer: Offer) -> None:
        if missing := [name for name in _OFFER_FIELDS if getattr(offer, name) is None]:
            raise TransferError(
                f"they lack {', '.join(missing)}. Pass on the peer's unchanged, through "
                f"`ascend-overlay proxy` {'with' if self._pushes else 'without'} --layerwise"
            )
        self.peers.check(offer.address.host)

    def _check_metaserver(self, url: str | None) -> None:
        if url is None:
            raise TransferError("they lack metaserver. Run `ascend-overlay proxy` with --layerwise")
        try:
            host = urlsplit(url).hostname if url.isascii() and _URL.fullmatch(url) else None
        except ValueError:
            host = None
        if host is None:
            raise TransferError(f"metaserver must be like http://HOST:PORT{METASERVER_PATH}")
        self.peers.check(host)
