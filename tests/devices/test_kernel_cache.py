"""The host's memory does not grow with each new number of tokens in a step."""

from tests.support.processes import last_line


def test_onednn_keeps_only_recent_kernels():
    """In a fresh interpreter, as the sizes of the caches are read once."""
    grown = last_line("""
        import os, psutil, torch
        from ascend_overlay.devices.cpu.device import Cpu
        from ascend_overlay.devices.cpu.layers import _pack, _packed_linear

        for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
            os.environ.pop(name, None)
        Cpu().open(0)
        weight, x = _pack(torch.ones(256, 128)), torch.ones(600, 128)

        def memory_after(token_counts):
            for count in token_counts:
                _packed_linear(x[:count], weight, None)
            return psutil.Process().memory_info().rss

        before = memory_after(range(600, 400, -1))
        print(memory_after(range(400, 0, -1)) - before)
    """)
    assert int(grown) < 16 * 2**20
