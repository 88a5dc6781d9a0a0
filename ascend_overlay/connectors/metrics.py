"""Reports the connectors' figures to vLLM's log and to /metrics."""

from typing import TYPE_CHECKING, Any, Literal, get_args

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Direction = Literal["in", "out"]

_HELD = "blocks_held"
_COUNTERS = {
    "bytes": "Bytes of KV cache moved.",
    "seconds": "Time from pinning blocks for a transfer until its end.",
    "transfers": "Transfers that succeeded.",
    "failures": "Transfers that failed.",
}


class TransferStats(KVConnectorStats):
    """The figures since the scheduler last reported them."""

    def add(self, direction: Direction, **amounts: float) -> None:
        self.aggregate(TransferStats({f"{name}_{direction}": n for name, n in amounts.items()}))

    def set_blocks_held(self, blocks: int) -> None:
        self.data[_HELD] = blocks

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: KVConnectorStats) -> KVConnectorStats:
        for name, amount in other.data.items():
            self.data[name] = amount + (0 if name == _HELD else self.data.get(name, 0))
        return self

    def reduce(self) -> dict[str, int | float]:
        return {name: round(amount, 3) for name, amount in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class TransferMetrics(KVConnectorPromMetrics):
    """The Prometheus counters and gauge of one kind of connector."""

    def __init__(
        self,
        prefix: str,
        config: "VllmConfig",
        types: Any,
        labels: list[str],
        engines: dict[int, list[Any]],
    ) -> None:
        super().__init__(config, types, labels, engines)
        self._observers: dict[tuple[int, str], Any] = {}
        held = self._gauge_cls(
            name=f"{prefix}_{_HELD}",
            documentation="Cache blocks that transfers keep from being reused.",
            labelnames=labels,
            multiprocess_mode="mostrecent",
        )
        for engine, values in engines.items():
            self._observers[engine, _HELD] = held.labels(*values).set
        for name, text in _COUNTERS.items():
            counter = self._counter_cls(
                name=f"{prefix}_{name}", documentation=text, labelnames=[*labels, "direction"]
            )
            for engine, values in engines.items():
                for way in get_args(Direction):
                    self._observers[engine, f"{name}_{way}"] = counter.labels(*values, way).inc

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._observers[engine_idx, name](amount)
