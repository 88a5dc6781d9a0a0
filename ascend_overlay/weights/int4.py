"""Widens int4 weights to int8 once, for a chip whose matmuls read no int4."""

from torch import nn

from ascend_overlay.devices.interface import Device
from ascend_overlay.logger import logger
from ascend_overlay.weights.quant_weight import ReadsOwnTensors

_CACHE_SHARE = 0.25  # of the card, kept for a cache whose size the user has not given


def widen_if_room(model: nn.Module, device: Device, cache_bytes: int | None) -> None:
    """Widen every int4 matrix, or none if that would leave too little for the cache.

    Widened, they take twice the memory. Packed, they must be widened and tiled in every step.
    """
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    matrices = [
        matrix
        for method in methods
        if isinstance(method, ReadsOwnTensors)
        for matrix in method.matrices()
        if matrix.scheme.is_int4
    ]
    if not matrices:
        return
    growth, memory = sum(each.matrix.weight.nbytes for each in matrices), device.memory()
    wanted = (cache_bytes or _CACHE_SHARE * memory.total) + device.workspace_share * memory.total
    if memory.free - growth < wanted:
        logger.warning(
            "The %s reads no int4, and has no room to hold this model's in int8, which takes %.2f "
            "GiB more. Every step unpacks them, which is several times slower. To make room, "
            "raise --tensor-parallel-size or give a smaller --kv-cache-memory-bytes.",
            device.name,
            growth / 2**30,
        )
        return
    logger.info("Holding the int4 weights in int8, which takes %.2f GiB more.", growth / 2**30)
    for each in matrices:
        each.widen()
