"""Takes two names out of c10's set of allocator settings, so that torch-npu can add them.

A CUDA torch has registered both, and c10 aborts the process on a duplicate. Nothing exported
removes a key, so this writes into a C++ container: run it in a child first (see `workaround`).
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path

SHARED_KEYS = (b"per_process_memory_fraction", b"pinned_reserve_segment_size_mb")

# c10::CachingAllocator::AcceleratorAllocatorConfig::getMutableKeys()
_GET_KEYS = "_ZN3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
_LONGEST_KEY = 200
_MOST_KEYS = 1000


def registered_keys(torch: Path) -> dict[bytes, int]:
    """Map each allocator key to the address of its text. That torch must be loaded."""
    get_keys = getattr(ctypes.CDLL(str(torch / "lib" / "libc10.so")), _GET_KEYS)
    get_keys.restype = ctypes.c_void_p
    # The whole walk is checked before the caller can write anything.
    return dict(_walk(get_keys()))


def retire_shared_keys(torch: Path) -> None:
    # Renamed in place: every length and pointer stays valid, and no lookup matches any more.
    for key, address in registered_keys(torch).items():
        if key in SHARED_KEYS:
            ctypes.memmove(address, b"_", 1)


def _walk(keys: int) -> Iterator[tuple[bytes, int]]:
    """Yield each key of the set at an address, with the address of its text.

    libstdc++'s unordered_set<string> is (buckets, their number, first node, size, ...), and a
    node is (next node, text, length, ...).
    """
    _, _, node, size = (ctypes.c_size_t * 4).from_address(keys)
    _expect(size <= _MOST_KEYS)
    for _ in range(size):
        _expect(node != 0)
        node, text, length = (ctypes.c_size_t * 3).from_address(node)
        _expect(0 < length <= _LONGEST_KEY)
        yield ctypes.string_at(text, length), text
    _expect(node == 0)


def _expect(holds: bool) -> None:
    if not holds:
        raise ValueError("c10's allocator keys are not laid out as libstdc++ does it")
