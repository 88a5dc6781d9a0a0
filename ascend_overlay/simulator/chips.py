"""What sets one simulated chip apart from another."""

from dataclasses import dataclass

GRAPHS = "NPUGraph"  # named like an operator, so that it can be missing or wrong like one
# After the name of a splitfuse operator, this names only its code path for long queries.
LONG_QUERIES = ":long"
_EVERY_CHIP = (
    "_npu_paged_attention",
    "_npu_reshape_and_cache",
    "npu_add_rms_norm",
    "npu_apply_rotary_pos_emb",
    "npu_grouped_matmul",
    "npu_moe_init_routing_v2",
    "npu_moe_token_unpermute",
    "npu_quant_matmul",
    "npu_quantize",
    "npu_rms_norm",
    "npu_swiglu",
    "npu_weight_quant_batchmatmul",
)


@dataclass(frozen=True)
class Chip:
    device_name: str
    soc_version: int
    has_bfloat16: bool
    has_all_collectives: bool
    internal_format_by_default: bool
    tiled_cache: bool
    context_lens_on_device: bool
    limited_experts: bool  # cumulative counts, NZ weights, and every expert present
    operators: tuple[str, ...]
    saturates: bool = False  # overflow gives the largest value, and NaN gives 0
    has_float32_matmul: bool = True  # else its inputs are rounded to float16
    has_masked_index_put: bool = True
    max_block_table_columns: int | None = None
    max_head_size: int = 256
    max_block_elements: int | None = None  # block size times head size
    splitfuse_max_block_size: int = 128
    splitfuse_max_cache_bytes: int = 8 * 2**30  # of K or V, whose offsets have 32 bits
    splitfuse_max_requests: int = 2000
    splitfuse_max_heads: int = 256
    splitfuse_max_width: int = 16384  # query heads times head size
    rotary_head_sizes: tuple[int, ...] = (64, 128)
    min_norm_bytes: int = 1
    swiglu_alignment: int = 2


CHIPS = {
    "310p": Chip(
        device_name="Ascend310P3",
        soc_version=202,
        has_bfloat16=False,
        has_all_collectives=False,
        internal_format_by_default=True,
        tiled_cache=True,
        context_lens_on_device=True,
        limited_experts=True,
        operators=(
            *_EVERY_CHIP,
            "_npu_flash_attention",
            "_npu_flash_attention_unpad",
            "_npu_flash_attention_v3",
            "_npu_paged_attention_splitfuse",
            "_npu_paged_attention_splitfuse_v2",
            "npu_matmul_compress_dequant",
            "npu_quant_grouped_matmul_dequant",
        ),
        saturates=True,
        has_float32_matmul=False,
        has_masked_index_put=False,
        max_block_table_columns=5119,
        max_block_elements=16384,
        min_norm_bytes=32,
        swiglu_alignment=32,
    ),
    "a2": Chip(
        device_name="Ascend910B3",
        soc_version=223,
        has_bfloat16=True,
        has_all_collectives=True,
        internal_format_by_default=False,
        tiled_cache=False,
        context_lens_on_device=False,
        limited_experts=False,
        operators=(
            *_EVERY_CHIP,
            "npu_dynamic_quant",
            "npu_fused_infer_attention_score",
            "npu_lightning_indexer",
            "npu_recurrent_gated_delta_rule",
            "npu_scatter_pa_kv_cache",
            "npu_sparse_flash_attention",
        ),
    ),
}
