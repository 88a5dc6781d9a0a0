"""What sets one simulated chip apart from another."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    device_name: str
    soc_version: int
    has_bfloat16: bool
    internal_format_by_default: bool
    operators: tuple[str, ...]
    max_head_size: int
    max_block_elements: int  # block size times head size
    splitfuse_max_block_size: int
    splitfuse_max_requests: int
    splitfuse_max_heads: int
    splitfuse_max_width: int  # query heads times head size
    rotary_head_sizes: tuple[int, ...]
    min_norm_bytes: int
    swiglu_alignment: int


CHIPS = {
    "310p": Chip(
        device_name="Ascend310P3",
        soc_version=202,
        has_bfloat16=False,
        internal_format_by_default=True,
        operators=(
            "_npu_flash_attention",
            "_npu_flash_attention_v3",
            "_npu_paged_attention",
            "_npu_paged_attention_splitfuse",
            "_npu_paged_attention_splitfuse_v2",
            "_npu_reshape_and_cache",
            "npu_add_rms_norm",
            "npu_apply_rotary_pos_emb",
            "npu_rms_norm",
            "npu_swiglu",
        ),
        max_head_size=256,
        max_block_elements=16384,
        splitfuse_max_block_size=128,
        splitfuse_max_requests=2000,
        splitfuse_max_heads=256,
        splitfuse_max_width=16384,
        rotary_head_sizes=(64, 128),
        min_norm_bytes=32,
        swiglu_alignment=32,
    ),
}
