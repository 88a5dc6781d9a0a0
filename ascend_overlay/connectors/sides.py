"""A connector's two halves: one in the scheduler, and one in each worker."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from ascend_overlay.connectors.failure import CALLED_OFF
from ascend_overlay.connectors.groups import Group
from ascend_overlay.connectors.ledger import Ledger
from ascend_overlay.connectors.loan import Loan, Receipt, Terms
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

# In each step, for answers that usually come at once. Waiting a whole step would cost more.
_PATIENCE_SECONDS = 0.005
_FAR = 2**40  # tokens, beyond any window


@dataclass
class Introduction(KVConnectorHandshakeMetadata):
    """From each worker to its scheduler, at start-up."""

    tensors: list[BlockBytes]
    model: str | None = None  # only the first worker reads the files
    endpoint: Any = None


@dataclass
class Orders(KVConnectorMetadata):
    """From the scheduler to every worker, with each step."""

    items: list[Any] = field(default_factory=list)
    ends: dict[int, str | None] = field(default_factory=dict)  # loans, each with its error


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    items: list[Receipt]

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.items + other.items)


class SchedulerSide(ABC):
    def __init__(self, config: Any, manager: Any, workers: list[Introduction]) -> None:
        self.manager, self.groups = manager, _groups_of(manager)
        self.model, self.dtype = str(workers[0].model), str(config.model_config.dtype)
        self.ledger = Ledger(manager.block_pool, len(workers))
        self.orders = Orders()
        self.failures: dict[str, str] = {}  # by request, for its client
        self.state_interval: int | None = None  # prefill steps must end on its multiples
        self._patience = _PATIENCE_SECONDS

    def take_orders(self, step: Any) -> Orders:
        self.plan(step)
        orders, self.orders, self._patience = self.orders, Orders(), _PATIENCE_SECONDS
        return orders

    def has_come(self, answer: threading.Event) -> bool:
        began = time.monotonic()
        answer.wait(max(self._patience, 0))
        self._patience -= time.monotonic() - began
        return answer.is_set()

    def tables(self, request: Any) -> tuple[list[int], ...]:
        return self.manager.get_block_ids(request.request_id)

    @abstractmethod
    def add(self, request: Any) -> None: ...

    @abstractmethod
    def offer(self, request: Any, cached: int) -> tuple[int | None, bool]:
        """How many more tokens it can load, or None to be asked again; and if in the background."""

    @abstractmethod
    def allocated(self, request: Any, to_load: int) -> None: ...

    @abstractmethod
    def plan(self, step: Any) -> None:
        """Adds to the orders, once vLLM's SchedulerOutput is known."""

    @abstractmethod
    def finish(self, request: Any) -> dict[str, Any] | None:
        """Its kv_transfer_params."""

    @abstractmethod
    def close(self) -> None: ...


class WorkerSide(ABC):
    def __init__(
        self, device: Device, mover: BlockCopier, tensors: list[BlockBytes], index: int
    ) -> None:
        """`index` is the worker's place among all, by stage and then by rank."""
        self.device, self.mover, self.tensors, self.index = device, mover, tensors, index
        self.endpoint: Any = None
        self.invalid_blocks: set[int] = set()  # computed in this step from what did not arrive
        self._loans: dict[int, Loan] = {}

    def begin_step(self, orders: Orders) -> None:
        self.obey(orders.items)
        for number, error in orders.ends.items():
            if loan := self._loans.get(number):
                self.end(loan, error)

    def borrow(self, terms: Terms) -> Loan:
        return self._loans.setdefault(terms.number, Loan(terms))

    def end(self, loan: Loan, error: str | None) -> None:
        loan.end(error)

    def give_back(self) -> list[tuple[Terms, Receipt]]:
        receipts = [r for loan in self._loans.values() if (r := loan.receipt())]
        returned = [(self._loans.pop(receipt.number).terms, receipt) for receipt in receipts]
        for terms, receipt in returned:
            # They may hold a peer's NaNs, and vLLM zeroes none that it expects to be loaded.
            for tensor in self.tensors if terms.waiting and receipt.error else ():
                if ids := list(terms.blocks[tensor.group].values()):
                    self.mover.zero(tensor, ids)
        return returned

    def close(self) -> None:
        for loan in self._loans.values():
            loan.end(CALLED_OFF)

    @abstractmethod
    def obey(self, items: list[Any]) -> None: ...

    @abstractmethod
    def before_layer(self, layer: str) -> None: ...

    @abstractmethod
    def after_layer(self, layer: str) -> None:
        """The layer's kernels are queued, and may not have run yet."""

    @abstractmethod
    def end_step(self) -> None: ...


def _groups_of(manager: Any) -> list[Group]:
    """From vLLM's KVCacheManager."""

    def group(own: Any) -> Group:
        skipped = own.get_num_skipped_tokens(_FAR)
        reach = _FAR - skipped if skipped else None
        return Group(own.block_size, reach, isinstance(own, MambaManager))

    return [group(own) for own in manager.coordinator.single_type_managers]
