"""The ways to exchange tokens, between bare workers: what they move, and how they fail."""

import os
import re
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

import pytest
import torch

from ascend_overlay import refusal_relay
from ascend_overlay.settings import EXCHANGE, read_settings
from ascend_overlay.simulator import counters
from ascend_overlay.simulator.card import CARD
from tests.support import lockstep

DISPATCH, COMBINE = "npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"
GATHERING = "all-gather and reduce-scatter"
ALL_WAYS = {EXCHANGE: "all-to-all,dispatch"}
TOKENS, HIDDEN_SIZE, EXPERTS, TOP_K = 16, 64, 8, 2
_held = {}


def _connect(meeting):
    """Join a tensor-parallel group, which stands for the workers of several engines."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    from ascend_overlay.devices.selection import current_device

    size, rank = (int(os.environ.pop(name)) for name in ("VLLM_DP_SIZE", "VLLM_DP_RANK"))
    current_device().open(rank)
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(size, rank, f"file://{meeting}", rank, "hccl")
        initialize_model_parallel(size)


def _confirm(missing=(), wrong=()):
    from vllm.distributed import get_tp_group

    from ascend_overlay.devices.exchange import ExchangeShape
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.distributed import consensus
    from ascend_overlay.runner.distributed.exchange_choice import Exchanges

    consensus.AFTER_FAULT_SECONDS = 3 if missing else consensus.AFTER_FAULT_SECONDS
    CARD.settings = replace(CARD.settings, missing_ops=set(missing), wrong_ops=set(wrong))
    shape = ExchangeShape(torch.float16, HIDDEN_SIZE, EXPERTS, TOP_K)
    ways = _held["ways"] = Exchanges(current_device(), get_tp_group(), shape)
    ways.add_direct_ways(TOKENS, 4 * TOKENS)
    return [name.split(" up to ")[0].split(" above ")[0] for name in ways.names]


def _exchange(way, num_tokens=TOKENS, among=EXPERTS):
    """Let expert n multiply by n + 1. The first worker's first token is NaN. Return the bytes."""
    from vllm.distributed import get_tp_group

    from ascend_overlay.devices.exchange import LocalExperts, Routed

    rank, size = get_tp_group().rank_in_group, get_tp_group().world_size
    first, stop = rank * EXPERTS // size, (rank + 1) * EXPERTS // size
    torch.manual_seed(rank)
    x = torch.randn(num_tokens, HIDDEN_SIZE).half()
    x[0] = torch.nan if rank == 0 else x[0]
    weights, ids = torch.rand(num_tokens, among).topk(TOP_K)

    def apply(tokens):
        rows, topk_weights, topk_ids = (each.cpu() for each in tokens)
        factors = (topk_ids + 1) * (first <= topk_ids) * (topk_ids < stop)
        return (rows * (factors * topk_weights).sum(1, keepdim=True)).half().to("npu")

    def run(rows, groups):
        factors = torch.arange(first + 1, stop + 1).repeat_interleave(groups.counts.cpu())
        rows = rows.cpu()
        rows[: len(factors)] *= factors[:, None]
        return rows.to("npu")

    tokens = Routed(*(each.to("npu") for each in (x, weights, ids.int())))
    counters.reset()
    exchange = getattr(_held["ways"], way)
    found = exchange(LocalExperts(apply, run), tokens, (num_tokens,) * size).cpu()
    expected = x * ((ids + 1) * weights).sum(1, keepdim=True)
    torch.testing.assert_close(found.float(), expected, rtol=3e-3, atol=1e-3, equal_nan=True)
    return counters.snapshot()["collective_bytes"]


def test_only_all_gather_moves_more_with_more_workers(driver, tmp_path):
    by_size = {}
    for size in 2, 4:
        with lockstep.forks(driver("sim-a2"), size, **ALL_WAYS) as call:
            call(_connect, tmp_path / str(size))
            assert call(_confirm) == [[GATHERING, "all-to-all", DISPATCH]] * size
            by_size[size] = [
                sum(sum(each.values()) for each in call(_exchange, way)) / size
                for way in ("_all_gather", "_all_to_all", "_dispatch")
            ]
            # One worker would get more rows than the memory profile allows for.
            skewed = call(_exchange, "_all_to_all", 4 * TOKENS, among=TOP_K)
            assert all("all_gather" in each for each in skewed)
    row = 2 * HIDDEN_SIZE
    direct = 4 * TOKENS * TOP_K * row  # sent and received, there and back
    for size, found in by_size.items():
        gathered = (size + 1) * TOKENS * (2 * row + 8 * TOP_K)
        assert found == [gathered, direct + 3 * 4 * EXPERTS, direct]


def test_workers_fall_back_together_or_end_with_a_message(driver, tmp_path):
    (message := tmp_path / "message").touch()
    variables = ALL_WAYS | {refusal_relay._VARIABLE: message}
    without = [[GATHERING, "all-to-all"]] * 2
    with lockstep.forks(driver("sim-a2"), **variables) as call:
        call(_connect, tmp_path / "meeting")
        assert call.each(_confirm, [((), ()), ((), [COMBINE])]) == without
        assert call(_confirm, missing=[DISPATCH]) == without
        assert not message.read_text()
        # The first worker is then inside the operator, and waits for the second.
        with pytest.raises(BrokenProcessPool):
            call.each(_confirm, [((),), ([DISPATCH],)])
    assert re.fullmatch(
        rf"A start-up trial failed on worker 1 .*lacks this operator.*inside a collective after 3 "
        rf"s. The trial was of {DISPATCH}.*set {EXCHANGE}=all-gather.",
        message.read_text(),
    )


def test_an_unknown_way_is_refused():
    from ascend_overlay.errors import OverlayError

    assert read_settings({EXCHANGE: " Dispatch, all-to-all"}).exchanges == (
        "all-to-all",
        "dispatch",
    )
    with pytest.raises(OverlayError, match=f"{EXCHANGE}='deepep' is unknown"):
        read_settings({EXCHANGE: "deepep"})
