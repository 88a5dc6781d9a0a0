"""Takes a layer's tokens to their experts on all data-parallel engines, and brings the sums back.

With --enable-expert-parallel each worker has whole experts, and all workers of a pipeline stage
exchange their shares of their engines' tokens. Without it each has a slice of every expert, and
exchanges with the same worker of each other engine; vLLM then sums over tensor parallelism.
"""

from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_dp_group, get_ep_group, get_tp_group
from vllm.forward_context import get_forward_context

from ascend_overlay.devices.exchange import ExchangeShape, LocalExperts, Routed
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.overflow import FLOAT16_MAX, OverflowCheck, checking, current_check
from ascend_overlay.logger import logger
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.distributed.exchange_choice import Exchanges

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.fused_moe import RoutedExperts

_CONFIRMED: WeakKeyDictionary[Resolver, dict[object, "TokenExchange"]] = WeakKeyDictionary()


def token_exchange(
    layer: "RoutedExperts", config: "VllmConfig", resolver: Resolver
) -> "TokenExchange":
    """Return the exchange that all such layers share. All workers confirm it at the first call."""
    moe = layer.moe_config
    shape = ExchangeShape(layer.params_dtype, moe.hidden_dim, layer.global_num_experts, layer.top_k)
    confirmed, key = _CONFIRMED.setdefault(resolver, {}), (shape, moe.is_sequence_parallel)
    if key not in confirmed:
        confirmed[key] = TokenExchange(layer, shape, config, resolver.device)
    return confirmed[key]


class TokenExchange:
    """Serves every layer of one shape. `ways` holds the exchanges that passed their trials."""

    def __init__(
        self, layer: "RoutedExperts", shape: ExchangeShape, config: "VllmConfig", device: Device
    ) -> None:
        moe, scheduler = layer.moe_config, config.scheduler_config
        self._device = device
        self._peers = get_ep_group() if moe.use_ep else get_dp_group()
        self._shares = get_tp_group().world_size if moe.use_ep else 1  # of an engine's tokens
        self._model_has_split = moe.is_sequence_parallel
        self._any_experts = device.upload(np.arange(shape.top_k), torch.int32)
        self.ways = Exchanges(device, self._peers, shape)
        is_even = shape.num_experts % self._peers.world_size == 0
        if moe.use_ep and is_even and layer.expert_placement_strategy == "linear":
            drafts = config.num_speculative_tokens  # a drafter's first pass may have a token more
            decoded = scheduler.max_num_seqs * (drafts + 2 if drafts else 1)
            most = scheduler.max_num_batched_tokens
            self.ways.add_direct_ways(*(cdiv(n, self._shares) for n in (min(decoded, most), most)))
        logger.info("Engines exchange tokens by %s.", "; by ".join(self.ways.names))

    def valid_ids(self, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """Return the ids, with any distinct ones for a token that is NaN.

        What a router makes of that is not documented, and a wrong id would stop every engine.
        """
        return torch.where(topk_weights[:, :1].isnan(), self._any_experts, topk_ids)

    def __call__(self, experts: LocalExperts, tokens: Routed) -> Tensor:
        """Return each token's weighted sum, or a part of it if vLLM sums over the engine."""
        by_engine = get_forward_context().dp_metadata.num_tokens_across_dp_cpu.tolist()
        sizes = tuple(cdiv(n, self._shares) for n in by_engine for _ in range(self._shares))
        if self._shares == 1 or self._model_has_split:
            return self._exchange(experts, tokens, sizes)
        return self._exchange_a_share(experts, tokens, sizes)

    def _exchange_a_share(
        self, experts: LocalExperts, tokens: Routed, sizes: tuple[int, ...]
    ) -> Tensor:
        """Serve a model without sequence parallelism, whose workers each have all its tokens.

        Two workers send rows [0, 3) and [2, 5) of five. The second keeps rows 3 and 4.
        """
        size, out = sizes[self._peers.rank_in_group], torch.zeros_like(tokens.x)
        first_kept = get_tp_group().rank_in_group * size
        start = min(first_kept, len(out) - size)
        sums = self._exchange(experts, Routed(*(x[start : start + size] for x in tokens)), sizes)
        if first_kept < len(out):
            out[first_kept : start + size] = sums[first_kept - start :]
        return out

    def _exchange(self, experts: LocalExperts, tokens: Routed, sizes: tuple[int, ...]) -> Tensor:
        # The step's check knows this engine's rows alone. An inf returns within its token's sum.
        check, exchange = current_check(), self.ways.for_step(max(sizes))
        with checking(None):
            if check is None or not self._device.saturates:
                return exchange(experts, tokens, sizes)
            flagging = experts._replace(apply=partial(_with_overflow_flags, check, experts))
            flagged = exchange(flagging, tokens, sizes)
        check.add(flagged, defer=False)
        return flagged[:, :-1].contiguous()


def _with_overflow_flags(check: OverflowCheck, experts: LocalExperts, tokens: Routed) -> Tensor:
    """Add a column that is 65504 for a token that overflowed here, and so in the sum too.

    On a chip that saturates, another worker's part could bring the token's own values back.
    """
    gathered = check.for_other_rows()
    with checking(gathered):
        out = experts.apply(tokens)
    gathered.add(out)
    return torch.cat([out, gathered.overflowed(len(out), out.device).half() * FLOAT16_MAX], 1)
