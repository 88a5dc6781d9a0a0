"""What cannot be served is refused at start-up, by name."""

import re
from functools import partial

import pytest

from ascend_overlay.errors import OverlayError
from tests.support import offline
from tests.support.models import tiny_config
from tests.support.processes import BIN, overlay_on, refusal, run

pytestmark = pytest.mark.serving

QWEN3 = ["Qwen3ForCausalLM"]
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}


def _refused(driver, model, expected, **options):
    with pytest.raises(OverlayError, match=expected):
        driver("sim-310p")(offline.start, str(model), **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"block_size": 24},
            "--block-size 24 at head size 128.*it takes multiples of 16 up to 128",
        ),
        ({"block_size": 256}, "--block-size 256"),
        ({"dtype": "bfloat16"}, "310P cannot compute in bfloat16.*use float16"),
        ({"dtype": "float32"}, "310P cannot compute in float32"),
        ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8"),
        ({"kv_cache_dtype": "bfloat16"}, "--kv-cache-dtype bfloat16"),
        ({"quantization": "fp8"}, "--quantization"),
        ({"prefix_match_unit": 16}, "--prefix-match-unit"),
        ({"max_model_len": 1}, "no room for an answer"),
        ({"enable_lora": True, "fully_sharded_loras": True}, "-lora.*with --fully-sharded-loras"),
        ({"enable_lora": True, "lora_dtype": "bfloat16"}, "--lora-dtype that is not the model's"),
        ({"enable_lora": True, "lora_target_modules": ["lm_head"]}, "lm_head in --lora-target"),
        ({"kv_transfer_config": CONNECTOR}, "--kv-transfer-config names ExampleConnector"),
        ({"kv_offloading_size": 1}, "--kv-offloading-size"),
        ({"use_replayssm": True}, "--use-replayssm"),
        ({"enable_prompt_embeds": True, "runner": "pooling"}, "--enable-prompt-embeds.*pools"),
        ({"enable_nccl_comm_suspend": True}, "--enable-nccl-comm-suspend"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"attention_backend": "FLASH_ATTN"}, "--attention-backend"),
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_flags(driver, checkpoint, options, expected):
    _refused(driver, checkpoint("qwen3"), expected, **options)


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"head_dim": 72}, {}, "head size is 72.*multiples of 16"),
        ({"head_dim": 512}, {}, "head size is 512.*up to 256"),
        ({"head_dim": 256}, {"block_size": 128}, "--block-size 128 at head size 256.* up to 64"),
        ({"num_attention_heads": 256}, {}, "256 attention heads of size 128.*takes 128"),
        (
            {"max_position_embeddings": 2**20},
            {"block_size": 16, "max_model_len": 90000},
            "81904 tokens a request at --block-size 16.*or use --block-size 128",
        ),
        ({"max_position_embeddings": 2**20}, {}, r"Set --max-model-len to 655232 or less\.$"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"quantization_config": {"quant_method": "quark"}}, {}, r"Quantization \(quark\)"),
    ],
)
def test_model_shapes(driver, tmp_path, changes, options, expected):
    tiny_config("qwen3", architectures=QWEN3, **changes).save_pretrained(tmp_path)
    _refused(driver, tmp_path, expected, **options)


def _plan(model, num_blocks, **options):
    """The length and the number of blocks that the 310P gets, with no engine."""
    import torch
    from vllm import EngineArgs

    from ascend_overlay.patches.cache_probing import attention_group
    from ascend_overlay.runner.kv_cache_config import CachePlanner

    config = EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()
    sizes = {"block_size": 128, "num_kv_heads": 2, "head_size": 128, "dtype": torch.float16}
    groups = [attention_group("layer", sizes=sizes)]
    plan = CachePlanner().get_kv_cache_config_from_groups(config, groups, num_blocks)
    return config.model_config.max_model_len, plan.num_blocks


def test_sizes_that_nobody_asked_for_are_lowered_to_the_310ps_limits(driver, tmp_path):
    config = tiny_config("qwen3", architectures=QWEN3, max_position_embeddings=2**20)
    config.save_pretrained(tmp_path)
    plan, most = partial(driver("sim-310p"), _plan, str(tmp_path)), 8 * 2**30 // (128 * 256 * 2)
    assert plan(most + 1, max_model_len=-1) == (5119 * 128, most)
    assert plan(most, max_model_len=64, num_gpu_blocks_override=most) == (64, most)
    with pytest.raises(
        OverlayError, match=f"--num-gpu-blocks-override to {most} or less.*8.00 GiB"
    ):
        plan(most + 1, max_model_len=64, num_gpu_blocks_override=most + 1)


def _why_not(model):
    try:
        offline.start(model, model_impl="vllm")  # or 0.35 takes transformers' code for its type
    except ValueError as error:
        return str(error)


def test_an_architecture_that_vllm_does_not_know(driver, tmp_path):
    tiny_config("qwen3", architectures=["Nonesuch"]).save_pretrained(tmp_path)
    assert re.search("Nonesuch.* not supported", driver("sim-310p")(_why_not, str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("gemma3", {}, "Gemma3ForCausalLM, which vLLM bars from float16.*310P has nothing wider"),
        ("gemma3", {"dtype": "float16"}, "vLLM bars from float16"),
        ("deepseek-v3.2", {}, "Sparse MLA needs the compressed cache, which the Ascend 310P lacks"),
        ("glm5-shared", {}, "Sparse MLA needs the compressed cache, which the Ascend 310P lacks"),
        ("qwen3-moe", {"enable_expert_parallel": True}, "310P cannot take --enable-expert-par"),
    ],
)
def test_what_a_family_cannot_do_on_the_310p(driver, checkpoint, name, options, expected):
    _refused(driver, checkpoint(name), expected, **options)


def test_the_310p_spreads_no_whole_experts_over_engines(driver, checkpoint):
    options = {"data_parallel_size": 2, "enable_expert_parallel": True}
    with pytest.raises(OverlayError, match="310P cannot take --enable-expert-parallel"):
        driver("sim-310p")(_configure, str(checkpoint("qwen3-moe")), **options)


def test_mla_through_the_transformers_backend(driver, checkpoint):
    with pytest.raises(OverlayError, match="--model-impl transformers cannot serve MLA"):
        driver("sim-a2")(_configure, str(checkpoint("deepseek-v3")), model_impl="transformers")


def _configure(model, **options):
    from vllm import EngineArgs

    EngineArgs(model, skip_tokenizer_init=True, **options).create_engine_config()


def test_a_worker_with_other_patches_than_its_driver(driver, checkpoint):
    drivers = {"additional_config": {"ascend_overlay": {"patches": "host-ops"}}}
    _refused(driver, checkpoint("qwen3"), "differs from its driver.*'host-ops' there", **drivers)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        pytest.param("--block-size=24", "cannot take --block-size 24", id="front-end"),
        pytest.param("--kv-cache-memory-bytes=9G", "Lower or drop the flag", id="spawned-engine"),
    ],
)
def test_vllm_serve_prints_one_message_and_no_traceback(checkpoint, flag, expected):
    flags = "--host=127.0.0.1", "--port=0", "--skip-tokenizer-init", "--max-model-len=64", flag
    result = run(BIN / "vllm", "serve", checkpoint("qwen3"), *flags, env=overlay_on("sim-310p"))
    assert expected in refusal(result)
