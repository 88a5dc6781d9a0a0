"""Where a peer listens."""

from typing import NamedTuple

METASERVER_PATH = "/v1/metaserver"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
