"""Tries an exchange of tokens, on experts that only scale them. All workers run this together."""

import torch
from torch import Tensor

from ascend_overlay.devices.exchange import Exchange, ExchangeShape, LocalExperts, Peers, Routed
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native.moe import Groups
from ascend_overlay.devices.op import Outcome


@torch.inference_mode()
def try_exchange(
    device: Device, peers: Peers, shape: ExchangeShape, exchange: Exchange, most_tokens: int
) -> Outcome:
    """Exchange one token each, then `most_tokens`, and then other numbers on each worker.

    At last every token takes the first experts, so that some workers may get none.
    """
    count, rank = peers.world_size, peers.rank_in_group
    factors = torch.linspace(0.5, 2, shape.num_experts, device="cpu")
    owners = torch.arange(shape.num_experts, device="cpu") * count // shape.num_experts
    own_factors = (factors * (owners == rank)).to(device.torch_device)

    def apply(tokens: Routed) -> Tensor:
        chosen = own_factors.index_select(0, tokens.topk_ids.flatten()).view(-1, shape.top_k)
        return (tokens.x * (chosen * tokens.topk_weights).sum(1, keepdim=True)).to(shape.dtype)

    local_factors = factors[owners == rank].to(device.torch_device)

    def run(rows: Tensor, groups: Groups) -> Tensor:
        chosen = local_factors.index_select(0, groups.expert_of_rows(len(rows)))
        return (rows * chosen.unsqueeze(1)).to(shape.dtype)

    uneven = tuple(1 + 5 * each % most_tokens for each in range(count))
    outcome = []
    for sizes, among in (
        ((1,) * count, shape.num_experts),
        ((most_tokens,) * count, shape.num_experts),
        (uneven, shape.num_experts),
        ((1,) * count, shape.top_k),
    ):
        tokens = _draw_tokens(shape._replace(num_experts=among), sizes[rank], seed=rank)
        expected = tokens.x * (factors[tokens.topk_ids] * tokens.topk_weights).sum(1, keepdim=True)
        on_device = Routed(*(each.to(device.torch_device) for each in tokens))
        outcome.append((exchange(LocalExperts(apply, run), on_device, sizes), expected))
    return outcome


def _draw_tokens(shape: ExchangeShape, num_tokens: int, seed: int) -> Routed:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(num_tokens, shape.hidden_size, generator=generator, device="cpu")
    scores = torch.rand(num_tokens, shape.num_experts, generator=generator, device="cpu")
    topk_weights, topk_ids = scores.topk(shape.top_k)
    return Routed(x.to(shape.dtype), topk_weights, topk_ids.int())
