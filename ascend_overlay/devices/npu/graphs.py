"""Captures a function's launches in one of torch_npu's graphs."""

from collections.abc import Callable

import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Graph


def capture(pool: object, function: Callable[[], Tensor]) -> Graph:
    """Capture `function`, with its temporaries in the memory `pool`."""
    graph = torch_npu.npu.NPUGraph()
    stream = torch_npu.npu.current_stream()
    try:
        with torch_npu.npu.graph(graph, pool=pool):
            result = function()
    finally:
        # A capture that cannot begin or end leaves its own stream current. The model would then run
        # in no order with the connectors' copies.
        torch_npu.npu.set_stream(stream)
    return Graph(graph.replay, result)
