"""Checks collectives between two processes, each with a card of its own."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import last_line

RANK = """
    from ascend_overlay import simulator
    from ascend_overlay.simulator import card, chips, counters
    simulator.install("a2")
    import torch
    import torch.distributed as dist

    rank = {rank}
    torch.npu.set_device(rank)
    dist.init_process_group("hccl", "file://{meeting}", rank=rank, world_size=2)
    mine = lambda dtype: torch.full((2,), rank + 1, dtype=dtype, device="npu")

    dist.all_reduce(total := mine(torch.bfloat16))
    dist.broadcast(sent := mine(torch.int64), src=1)
    dist.all_gather_into_tensor(both := mine(torch.half).repeat(2), mine(torch.half))
    (dist.recv if rank else dist.send)(passed := mine(torch.half), 1 - rank)
    found = [x.tolist() for x in (total, sent, both, passed)]
    assert found == [[3, 3], [2, 2], [1, 1, 2, 2], [1, 1]]

    card.CARD.chip = chips.CHIPS["310p"]
    for rule, call in (
        ("lacks broadcast", lambda: dist.broadcast(passed, src=0)),
        ("lacks an int64 all-reduce", lambda: dist.all_reduce(sent)),
        ("on the device", lambda: dist.all_reduce(passed.cpu())),
        ("contiguous", lambda: dist.all_reduce(both[::2])),
    ):
        try:
            call()
        except RuntimeError as error:
            assert rule in str(error), error
        else:
            raise SystemExit(rule)
    dist.destroy_process_group()
    print(*sorted(counters.snapshot()["collectives"]))
"""


def test_results_counts_and_refusals(tmp_path):
    scripts = [RANK.format(rank=rank, meeting=tmp_path / "meeting") for rank in range(2)]
    with ThreadPoolExecutor(2) as ranks:
        counted = list(ranks.map(last_line, scripts))
    assert counted == [f"all_gather all_reduce broadcast {last}" for last in ("send", "recv")]
