"""Exchanges tokens by torch's own collectives.

No row is computed from another token's, so a NaN or padding stays with the engine that sent it.
"""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn import functional

from ascend_overlay.devices.exchange import Exchange, LocalExperts, Peers, Routed
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native.moe import Groups


class AllGather:
    """Gives every worker all tokens, and sums the workers' results for each."""

    def __init__(self, device: Device, peers: Peers, *, scatters: bool) -> None:
        """Without `scatters`, an all-reduce takes the place of the reduce-scatter."""
        self._device, self._peers, self._scatters = device, peers, scatters
        self._row_maps = lru_cache(1)(self._upload_row_maps)  # all layers of a step share them

    def __call__(self, experts: LocalExperts, tokens: Routed, sizes: tuple[int, ...]) -> Tensor:
        peers, most = self._peers, max(sizes)
        routes = torch.cat([tokens.topk_weights, tokens.topk_ids.float()], 1)
        x, routes = (peers.all_gather(_padded(each, most), 0) for each in (tokens.x, routes))
        if is_uneven := min(sizes) < most:  # the experts are spared the padding
            real, places = self._row_maps(sizes)
            x, routes = x.index_select(0, real), routes.index_select(0, real)
        topk_weights, topk_ids = routes.chunk(2, 1)
        out = experts.apply(Routed(x, topk_weights.contiguous(), topk_ids.int()))
        if is_uneven:
            out = out.index_select(0, places)
        if self._scatters:
            return peers.reduce_scatter(out, 0)[: len(tokens.x)]
        return peers.all_reduce(out).narrow(0, peers.rank_in_group * most, len(tokens.x))

    def _upload_row_maps(self, sizes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return the gathered rows that are tokens, and for each gathered row one of those.

        Sizes of (1, 3) give [0, 3, 4, 5] and [0, 0, 0, 1, 2, 3].
        """
        is_real = (np.arange(max(sizes)) < np.array(sizes)[:, None]).ravel()
        upload = self._device.upload
        return upload(np.flatnonzero(is_real), torch.int64), upload(
            is_real.cumsum() - 1, torch.int64
        )


class AllToAll:
    """Sends each token to the workers of its experts alone, which hold equal runs of them.

    The host must read how many rows go where. So each call waits once, and no graph can hold it.
    """

    def __init__(
        self, device: Device, peers: Peers, num_experts: int, max_rows: int, fallback: Exchange
    ) -> None:
        """`fallback` serves a call in which some worker would receive more than `max_rows`."""
        self._device, self._peers = device, peers
        self._max_rows, self._fallback = max_rows, fallback
        self._experts = device.upload(np.arange(num_experts), torch.float32)

    def __call__(self, experts: LocalExperts, tokens: Routed, sizes: tuple[int, ...]) -> Tensor:
        # As floats, which an NPU sorts on its fast cores.
        chosen, order = tokens.topk_ids.flatten().float().sort()
        sent, received, of_all = self._count_rows(chosen)
        if of_all.sum(1).max() > self._max_rows:
            return self._fallback(experts, tokens, sizes)
        to_each, from_each = sent.sum(1).tolist(), received.sum(1).tolist()
        rows = tokens.x.index_select(0, order.int() // tokens.topk_ids.shape[1])
        rows = self._swap(rows, to_each, from_each)
        if len(rows):
            # They arrive by worker, and within that by expert.
            expert_of_rows = np.indices(received.shape)[1].ravel().repeat(received.ravel())
            by_expert = self._device.upload(expert_of_rows.argsort(kind="stable"), torch.int64)
            groups = Groups(self._device.upload(received.sum(0), torch.int64), cumulative=False)
            rows.index_copy_(0, by_expert, experts.run(rows.index_select(0, by_expert), groups))
        rows = self._swap(rows, from_each, to_each)
        rows = (
            torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, tokens.topk_ids.shape)
        )
        return (rows * tokens.topk_weights.unsqueeze(2)).sum(1).to(rows.dtype)

    def _count_rows(self, chosen: Tensor) -> np.ndarray:
        """Return three tables of [workers, experts of one]: rows sent, received and in all."""
        sent = (chosen == self._experts.unsqueeze(1)).sum(1, dtype=torch.int32)
        each = [len(sent) // self._peers.world_size] * self._peers.world_size
        tables = sent, self._swap(sent, each, each), self._peers.all_reduce(sent.clone())
        return torch.stack(tables).cpu().numpy().reshape(3, len(each), -1)

    def _swap(self, rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        out = rows.new_empty((sum(from_each), *rows.shape[1:]))
        distributed.all_to_all_single(out, rows, from_each, to_each, self._peers.device_group)
        return out


def _padded(rows: Tensor, size: int) -> Tensor:
    missing = size - len(rows)
    return functional.pad(rows, (0, 0, 0, missing)) if missing else rows.contiguous()
