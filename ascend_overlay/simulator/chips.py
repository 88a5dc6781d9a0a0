"""Describes how the simulated chips differ. Each kernel declares which chips have it."""

from dataclasses import dataclass

GRAPHS = "NPUGraph"  # named like an operator, so that it can be missing or wrong like one
GRAPH_UPDATES = "graph_task_update"  # likewise
# After the name of a splitfuse operator, this names only its code path for long queries.
LONG_QUERIES = ":long"


@dataclass(frozen=True)
class Chip:
    """Holds one chip's features and size limits."""

    name: str  # as `install` and `@kernel` take it
    device_name: str
    soc_version: int
    has_bfloat16: bool
    has_all_collectives: bool
    internal_format_by_default: bool
    tiled_cache: bool
    context_lens_on_device: bool
    limited_experts: bool  # cumulative counts, NZ weights, and every expert present
    has_per_token_scale: bool  # in npu_quant_matmul
    saturates: bool = False  # overflow gives the largest value, and NaN gives 0
    has_float32_matmul: bool = True  # else its inputs are rounded to float16
    has_masked_index_put: bool = True
    has_graph_updates: bool = True
    max_streams: int = 2048  # a graph takes one, and two more if it has collectives
    max_collective_graphs: int | None = None  # as event ids run out
    max_block_table_columns: int | None = None
    max_head_size: int = 256
    max_block_elements: int | None = None  # block size times head size
    max_decode_block_elements: int = 16384  # the same in ATB's decode, for heads below 256
    splitfuse_max_block_size: int = 128
    splitfuse_max_cache_bytes: int = 8 * 2**30  # of K or V, whose offsets have 32 bits
    splitfuse_max_requests: int = 2000
    splitfuse_max_heads: int = 256
    splitfuse_max_width: int = 16384  # query heads times head size
    rotary_head_sizes: tuple[int, ...] = (64, 128)
    min_norm_bytes: int = 1
    swiglu_alignment: int = 2


_CHIPS = (
    Chip(
        name="310p",
        device_name="Ascend310P3",
        soc_version=202,
        has_bfloat16=False,
        has_all_collectives=False,
        internal_format_by_default=True,
        tiled_cache=True,
        context_lens_on_device=True,
        limited_experts=True,
        has_per_token_scale=False,
        saturates=True,
        has_float32_matmul=False,
        has_masked_index_put=False,
        has_graph_updates=False,
        max_collective_graphs=2,
        max_block_table_columns=5119,
        max_block_elements=16384,
        min_norm_bytes=32,
        swiglu_alignment=32,
    ),
    Chip(
        name="a2",
        device_name="Ascend910B3",
        soc_version=223,
        has_bfloat16=True,
        has_all_collectives=True,
        internal_format_by_default=False,
        tiled_cache=False,
        context_lens_on_device=False,
        limited_experts=False,
        has_per_token_scale=True,
        max_head_size=512,
    ),
)
CHIPS = {chip.name: chip for chip in _CHIPS}
