import re

import pytest

from ascend_overlay.devices.cpu.memory import host_memory
from ascend_overlay.devices.interface import Memory
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.memory import MemoryFlags, cache_budget

GIB = 2**30
DEFAULTS = MemoryFlags(None, 0.9, utilization_given=False)


def _memory(free=16):
    return Memory(total=20 * GIB, free=free * GIB, held=4 * GIB, transient=GIB)


def test_a_card_gives_its_share_less_model_step_and_reserve(npu):
    assert cache_budget(npu, _memory(), DEFAULTS) == (18 - 4 - 1 - 2) * GIB


@pytest.mark.parametrize(("utilization", "cache"), [(0.9, 18 - 4 - 1), (1.0, 20 - 4 - 1 - 1)])
def test_what_utilization_leaves_free_counts_as_the_a2s_reserve(torch_npu, utilization, cache):
    from ascend_overlay.devices.npu.ascend_a2.device import AscendA2

    assert cache_budget(AscendA2(), _memory(), MemoryFlags(None, utilization, True)) == cache * GIB


def test_memory_that_others_hold_is_not_promised(npu):
    assert cache_budget(npu, _memory(free=5), DEFAULTS) == (5 - 1 - 2) * GIB


def test_with_no_cache_left_the_least_utilization_is_named(npu):
    with pytest.raises(OverlayError) as refused:
        cache_budget(npu, _memory(), MemoryFlags(None, 0.1, True))
    least = float(re.search(r"begins at \S+ ([\d.]+),", str(refused.value))[1])
    assert "Other processes" not in str(refused.value)
    assert cache_budget(npu, _memory(), MemoryFlags(None, least, True)) > 0
    with pytest.raises(OverlayError):
        cache_budget(npu, _memory(), MemoryFlags(None, least - 0.01, True))


@pytest.mark.parametrize("flags", [DEFAULTS, MemoryFlags(GIB, 0.9, False)])
def test_other_processes_that_fill_the_card_are_named(npu, flags):
    with pytest.raises(OverlayError, match=r"Other processes and the driver hold 15\.00 GiB"):
        cache_budget(npu, _memory(free=1), flags)


def test_room_is_left_for_a_share_of_the_cache_that_is_needed_again(npu):
    assert cache_budget(npu, _memory(free=13), DEFAULTS, extra_share=0.5) == (13 - 1) / 1.5 * GIB


def test_the_host_is_capped_unless_a_flag_says_otherwise(cpu):
    assert cache_budget(cpu, _memory(), DEFAULTS) == 4 * GIB
    assert cache_budget(cpu, _memory(free=3), DEFAULTS) == 2 * GIB
    assert cache_budget(cpu, _memory(), MemoryFlags(None, 0.75, True)) == (15 - 4 - 1) * GIB
    assert cache_budget(cpu, _memory(), MemoryFlags(9 * GIB, 0.9, False)) == 9 * GIB


@pytest.mark.parametrize(
    ("files", "cache"),
    [
        (("memory.max", "memory.current", "memory.stat"), "inactive_file"),
        (
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
            "total_inactive_file",
        ),
    ],
)
def test_a_containers_limit_counts(tmp_path, files, cache):
    (tmp_path / "memory").mkdir()
    for name, text in zip(files, ("1000\n", "700\n", f"anon 1\n{cache} 200\n"), strict=True):
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path)[:2] == (1000, 500)
    (tmp_path / files[0]).write_text("max\n")
    assert host_memory(tmp_path).total > GIB
