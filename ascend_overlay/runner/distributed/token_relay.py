"""Passes each step's tokens from the last pipeline stage to the others, with no stage waiting.

They go between the hosts, as the 310P has no broadcast.
"""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor, distributed
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.pp_utils import PPHandler

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.token_feedback import FetchTokens, TokenHistory


class TokenRelay:
    """Takes the place of vLLM's PPHandler, whose stages all wait until the last has sampled."""

    def __init__(self, handler: PPHandler, history: TokenHistory, device: Device) -> None:
        self._source, self._group = handler.last_rank, handler.broadcast_group
        self._history = history
        self._sender = ThreadPoolExecutor(1, "token-relay", device.enter_thread)
        self._sends: list[Future[None]] = []

    def broadcast(
        self, tokens: Tensor, num_sampled: Tensor, num_rejected: Tensor, batch: InputBatch
    ) -> None:
        """On the last stage, send a step's tokens as soon as the host has them."""
        while self._sends and self._sends[0].done():
            self._sends.pop(0).result()  # raises if that send has failed
        fetch = self._history.newest_fetch() if tokens[0] < 0 else lambda: tokens
        self._sends.append(self._sender.submit(self._send, fetch))

    def receive(self, batch: InputBatch) -> None:
        """On another stage, ask for a step's tokens. Only a step that needs one waits for them."""
        tokens = torch.empty(batch.num_reqs, 1, dtype=torch.int64)
        arrival = distributed.broadcast(tokens, self._source, self._group, async_op=True)

        def fetch() -> Tensor:
            assert arrival is not None
            arrival.wait()
            return tokens

        self._history.append_placeholders(fetch, batch)

    def get_prev_sampled_outputs(self) -> None:
        """Return nothing, as the runner mends the history itself."""

    def on_req_idx_freed(self, req_idx: int) -> None:
        """Do nothing: the history forgets a slot's tokens when it gets a new request."""

    def _send(self, fetch: FetchTokens) -> None:
        distributed.broadcast(fetch().contiguous(), self._source, self._group)
