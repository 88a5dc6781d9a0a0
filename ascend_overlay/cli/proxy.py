"""`proxy`: serves clients from prefillers and decoders."""

import argparse
import re
from urllib.parse import urlsplit

from ascend_overlay.errors import OverlayError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for role in "prefill", "decode":
        parser.add_argument(
            f"--{role}",
            type=_url,
            action="extend",
            nargs="+",
            required=True,
            metavar="URL",
            help=f"a server that does the {role}; may repeat",
        )
    parser.add_argument("--layerwise", action="store_true", help="for MooncakeLayerwiseConnector")
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="default: %(default)s")
    parser.add_argument(
        "--port", type=_port, default=8000, metavar="P", help="default: %(default)s"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    # Imported here, so that other commands do not pay for them at start-up.
    import asyncio
    import logging

    try:
        from ascend_overlay.connectors.proxy.app import run_proxy
        from ascend_overlay.connectors.proxy.callbacks import callback_addresses
        from ascend_overlay.connectors.transport.addresses import Address
    except ImportError as error:
        raise OverlayError(
            f"The proxy needs {error.name}, which vLLM brings. On a host without vLLM, run "
            "`pip install aiohttp msgspec`."
        ) from None

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    address = Address(arguments.host.removeprefix("[").removesuffix("]"), arguments.port)
    callbacks = callback_addresses(address, arguments.decode) if arguments.layerwise else None
    asyncio.run(run_proxy(address, arguments.prefill, arguments.decode, callbacks))
    return 0


def _url(text: str) -> str:
    url = text.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    try:
        if (
            re.fullmatch(r"https?://[^\s?#,]+", url)
            and urlsplit(url).hostname
            and urlsplit(url).port != 0
        ):
            return url
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(
        f"give a URL such as http://10.0.0.1:8100 or http://[fd00::1]:8100, not {text!r}"
    )


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"give a port from 1 to 65535, not {text!r}")
    return int(text)
