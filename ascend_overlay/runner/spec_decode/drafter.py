"""Defines what a method of speculative decoding implements, and finds the one for a config.

A step's one wait comes between verifying and drafting. So a drafter knows on the host which tokens
were accepted, and the host prepares the next step while the card drafts.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor, nn

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.spec_decode import methods

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.cpu.input_batch import InputBatch

    from ascend_overlay.runner.model_runner import OverlayModelRunner

NO_DRAFT = -1  # vLLM's too


class TargetStates(NamedTuple):
    """Holds what the target computed for each token of a step, rejected ones included."""

    hidden_states: Tensor  # on the device. A drafter must not write to it.
    aux_hidden_states: Tensor | None  # those of all auxiliary layers or streams, side by side
    positions: Tensor  # on the host. With M-RoPE, it has a row for each dimension.


class DraftStep(NamedTuple):
    """Describes a step that has just been verified. Its arrays have a row for each request.

    `req_states.all_token_ids` has the new tokens by now, as far as --max-model-len holds them. The
    rest of `req_states` is as before the step.
    """

    batch: "InputBatch"
    target: TargetStates
    num_rejected: np.ndarray  # of the request's tokens in this step. They are its last.
    context_lens: np.ndarray  # of the tokens whose keys and values stand, so without those
    next_tokens: np.ndarray  # the one after the context: just sampled, or the prompt's next
    is_sampled: np.ndarray  # false for an unfinished prefill, whose drafts are dropped


class Drafter(ABC):
    """Proposes the tokens that may come next. The runner calls its methods in this order."""

    model: nn.Module | None = None  # None if it drafts on the host, from the tokens alone
    layer_names: frozenset[str] = frozenset()  # of its model's layers that have a cache

    @classmethod
    def refusals(cls, config: "VllmConfig", device: Device) -> Iterator[str]:
        """Yield what it cannot serve in this config, and what to do. No worker exists yet."""
        return iter(())

    def __init__(self, runner: "OverlayModelRunner") -> None:
        """Load its model, if any. The target is loaded, but its weights are not yet laid out."""
        self.runner = runner
        self.config = runner.vllm_config.speculative_config
        self.num_drafts: int = runner.vllm_config.num_speculative_tokens

    def bind_kernels(self) -> None:  # noqa: B027
        """Bind its model's kernels, after the target's."""

    def dummy_step(self, batch: "InputBatch", target: TargetStates, is_profile: bool) -> None:  # noqa: B027
        """Make the forward passes of `propose`, for no request.

        Memory is profiled in one, before there is a cache. Under data parallelism an idle engine
        runs one whenever the others step.
        """

    def initialize_kv_cache(self) -> None:  # noqa: B027
        """Take its layers' part of the cache, and of the runner's `attn_groups`."""

    def capture(self) -> None:  # noqa: B027
        """Capture its graphs, after the target's and while the cache is still empty."""

    @abstractmethod
    def propose(self, step: DraftStep) -> Tensor | np.ndarray:
        """Return [requests, num_drafts] token ids to follow `next_tokens`, with no wait.

        A tensor stays on the device, and is full. An array may end a row early, with NO_DRAFT.
        The KV connectors finish the step after this.
        """

    def remove_request(self, slot: int, is_finished: bool) -> None:  # noqa: B027
        """Let go of a request that has ended or is preempted. `req_states` still has it."""


def served_methods() -> list[str]:
    """Return the methods that have a drafter, by the names to which vLLM resolves them."""
    return sorted(module.name for module in pkgutil.iter_modules(methods.__path__))


def drafter_class(method: str) -> type[Drafter]:
    """Return the drafter of one of `served_methods`."""
    kind: type[Drafter] = import_module(f"{methods.__name__}.{method}").DRAFTER
    return kind
