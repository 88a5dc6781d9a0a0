"""Knows, in the engine, the content behind each adapter that clients name.

vLLM loads an adapter within a step, where an error stops the engine, and caches its blocks under
its name and path. Here the workers read and check it when it is first named. The scheduler then
gets a LoRARequest that stands for that content: its path is a digest, and its id is ours.
"""

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from vllm.lora.request import LoRARequest
from vllm.outputs import RequestError

from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.scheduler.internals import fail_on_arrival

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.executor import Executor
    from vllm.v1.request import Request

_NAMED_MODULES = 3  # in a message


class Reading(NamedTuple):
    """Holds what one worker found in an adapter's folder."""

    digest: str = ""
    modules: frozenset[str] = frozenset()
    taken: frozenset[str] = frozenset()  # by the layers of this pipeline stage
    error: str = ""


class _Entry(NamedTuple):
    name_and_path: tuple[str, str]
    digest: str


class Catalog:
    """Keeps the `capacity` adapters that were named last, and any that is pinned or in use."""

    def __init__(self, executor: "Executor", scheduler: "Scheduler", capacity: int) -> None:
        self._executor, self._scheduler, self._capacity = executor, scheduler, capacity
        self._entries: OrderedDict[int, _Entry] = OrderedDict()  # by the client's id, oldest first
        self._pinned: set[int] = set()
        self._numbers: dict[str, int] = {}  # our id of each digest that the workers hold
        self._unused_numbers = itertools.count(1)

    def admit(self, request: "Request") -> None:
        """Bind a new request to its adapter's content, or have the scheduler fail it."""
        try:
            request.lora_request = self._resolve(request.lora_request)
        except OverlayError as error:
            logger.error("Request %s failed. %s", request.request_id, error)
            fail_on_arrival(self._scheduler, request, RequestError("validation_error", str(error)))
        else:
            del request.block_hashes[:]
            request.update_block_hashes()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read an adapter, or raise OverlayError and keep what its id stood for."""
        self._resolve(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Forget an adapter. The requests that have it finish with it."""
        entry = self._entries.pop(lora_id, None)
        self._pinned.discard(lora_id)
        self._drop_unused()
        return entry is not None

    def pin_lora(self, lora_id: int) -> bool:
        """Never read an adapter's folder again unasked. It may still leave its slot."""
        if lora_id not in self._entries:
            raise OverlayError(f"LoRA adapter {lora_id} cannot be pinned, as it is not loaded.")
        self._pinned.add(lora_id)
        return True

    def list_loras(self) -> set[int]:
        return set(self._entries)

    def _resolve(self, named: LoRARequest) -> LoRARequest:
        lora_id, name_and_path = named.lora_int_id, (named.lora_name, named.lora_path)
        entry = self._entries.get(lora_id)
        if entry is None or entry.name_and_path != name_and_path or named.load_inplace:
            try:
                entry = self._entries[lora_id] = _Entry(name_and_path, self._read(named))
                self._entries.move_to_end(lora_id)
            finally:
                self._drop_unused()
        self._entries.move_to_end(lora_id)
        return LoRARequest(named.lora_name, self._numbers[entry.digest], entry.digest)

    def _read(self, named: LoRARequest) -> str:
        readings: list[Reading] = self._executor.collective_rpc("read_adapter", args=(named,))
        if problem := _problem(readings):
            raise OverlayError(
                f"The LoRA adapter {named.lora_name!r} at {named.lora_path} cannot be served. "
                + problem
            )
        digest = readings[0].digest
        if digest not in self._numbers:
            self._numbers[digest] = next(self._unused_numbers)
        return digest

    def _drop_unused(self) -> None:
        requests = self._scheduler.requests.values()
        in_use = {x.lora_request.lora_path for x in requests if x.lora_request}
        for lora_id in list(self._entries)[: -self._capacity]:
            if lora_id not in self._pinned and self._entries[lora_id].digest not in in_use:
                del self._entries[lora_id]
        kept = in_use | {entry.digest for entry in self._entries.values()}
        self._numbers = {x: number for x, number in self._numbers.items() if x in kept}
        self._executor.collective_rpc("keep_adapters", args=(self._numbers,))


def _problem(readings: list[Reading]) -> str:
    """Return why the workers cannot serve what they have read, or an empty string."""
    if errors := [reading.error for reading in readings if reading.error]:
        return errors[0]
    if len({reading.digest for reading in readings}) > 1:
        return "The workers found different files there. Give every host the same, and try again."
    if not (modules := readings[0].modules):
        return "It has no weights."
    left = sorted(modules.difference(*(reading.taken for reading in readings)))
    if experts := [name for name in left if "experts" in name.split(".")]:
        return (
            f"Adapters for routed experts are not supported yet ({_some(experts)}). Merge it into "
            "the model, or train one for the attention and dense layers alone."
        )
    if left:
        return (
            f"No layer here takes its weights for {_some(left)}. Either it is for another model, "
            "or that layer takes no adapters: the embedding, a head, an encoder, MLA's kv_b_proj, "
            "one under sequence parallelism, or one outside --lora-target-modules. Merge such an "
            "adapter into the model."
        )
    return ""


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED_MODULES
    return ", ".join(names[:_NAMED_MODULES]) + (f" and {more} more" if more > 0 else "")
