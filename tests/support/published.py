"""Published models at their real sizes: a config and a quantization description, and no weights.

The configs' figures were written from memory of the models' repositories, and not fetched. Each is
checked against the model's published number of parameters, through the weights that a plan finds.
The flags follow the deployments that vllm-ascend's users have published.
"""

import json
import math
import re
import shlex
from typing import NamedTuple

from tests.support import deepseek_v4_exports
from tests.support.exports import DESCRIPTION

_DYNAMIC = "W8A8_DYNAMIC"
_MLP = "gate_proj", "up_proj", "down_proj"
_ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
_V4_ATTENTION = "wq_a", "wq_b", "wkv", "indexer.wq_b"
_MLA = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"


class Published(NamedTuple):
    config: dict
    billions: float  # of parameters, as published, less any tower or MTP layer
    flags: dict  # by chip. The A3 has the A2's operators and memory, so "a2" stands for both.
    attention_label: str | None = None  # ModelSlim's
    mlp_label: str | None = None

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        if self.mlp_label:
            (folder / DESCRIPTION).write_text(json.dumps(dict(self._labels())))
        return folder

    def serve_args(self, folder, chip):
        return [str(self.save(folder)), *shlex.split(self.flags[chip])]

    def devices(self, chip):
        return math.prod(map(int, re.findall(r"-[tpd]p (\d+)", self.flags[chip])))

    def stored_bytes(self, chip):
        """The parameters' bytes alone. The 310P widens int4 to int8 if it has room."""
        is_awq = self.config.get("quantization_config", {}).get("quant_method") == "awq"
        each = 0.5 if is_awq and chip != "310p" else 1 if is_awq or self.mlp_label else 2
        return each * self.billions * 1e9

    def _labels(self):
        c = self.config
        experts = c.get("n_routed_experts") or c.get("num_experts", 0)
        for number in range(c["num_hidden_layers"] + c.get("num_nextn_predict_layers", 0)):
            layer, mlps = f"model.layers.{number}", ["mlp"]
            for part in (
                _V4_ATTENTION if "o_groups" in c else _MLA if "kv_lora_rank" in c else _ATTENTION
            ):
                yield f"{layer}.self_attn.{part}.weight", self.attention_label
            if experts and number >= c.get("first_k_dense_replace", 0):
                mlps = ["mlp.shared_experts"] * c.get("n_shared_experts", 0)
                mlps += [f"mlp.experts.{expert}" for expert in range(experts)]
            for mlp in mlps:
                label = self.mlp_label if ".experts." in mlp else _DYNAMIC
                yield from ((f"{layer}.{mlp}.{part}.weight", label) for part in _MLP)


def _config(kind, name, layers, hidden, inner, heads, kv_heads, vocabulary, length, **others):
    return {
        "model_type": kind,
        "architectures": [f"{name}ForCausalLM"],
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": length,
        "tie_word_embeddings": False,
    } | others


def _qwen3(*sizes, kind="qwen3", name="Qwen3", **others):
    return _config(kind, name, *sizes, 151936, 40960, head_dim=128, rope_theta=1e6, **others)


def _qwen3_moe(*sizes, width):
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": width}
    return _qwen3(*sizes, kind="qwen3_moe", name="Qwen3Moe", norm_topk_prob=True, **experts)


def _deepseek(kind, name, *sizes, **others):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
    mla = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    return _config(kind, name, *sizes, 163840, rope_theta=1e4, rope_scaling=yarn, **mla | others)


_V3_EXPERTS = {
    "first_k_dense_replace": 3,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "num_nextn_predict_layers": 1,
}
_V3 = _deepseek(
    "deepseek_v3", "DeepseekV3", 61, 7168, 18432, 128, 128, 129280, q_lora_rank=1536, **_V3_EXPERTS
)
_V32 = _V3 | {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
_V32 |= {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_V2_LITE = _deepseek("deepseek_v2", "DeepseekV2", 27, 2048, 10944, 16, 16, 102400, q_lora_rank=None)
_V2_LITE |= {"first_k_dense_replace": 1, "n_routed_experts": 64, "n_shared_experts": 2}
_V2_LITE |= {"num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_group": 1, "topk_group": 1}
_GLM = _config("glm4_moe", "Glm4Moe", 92, 5120, 12288, 96, 8, 151552, 131072, **_V3_EXPERTS)
_GLM |= {"n_routed_experts": 160, "moe_intermediate_size": 1536, "n_group": 1, "topk_group": 1}
_GLM |= {"head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True, "use_qk_norm": True}
_NEXT = _config("qwen3_next", "Qwen3Next", 48, 2048, 5120, 16, 2, 151936, 262144, head_dim=256)
_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "partial_rotary_factor": 0.25}
_NEXT |= {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512}
_NEXT |= {"shared_expert_intermediate_size": 512}
_GPT_OSS = _config("gpt_oss", "GptOss", 24, 2880, 2880, 64, 8, 201088, 131072, head_dim=64)
_GPT_OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128}
_GPT_OSS |= {"swiglu_limit": 7.0, "quantization_config": {"quant_method": "mxfp4"}}
_V4 = deepseek_v4_exports.CONFIG | {"vocab_size": 129280, "hidden_size": 4096, "index_topk": 512}
_V4 |= {"num_hidden_layers": 43, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "o_groups": 8}
_V4 |= {"num_attention_heads": 64, "q_lora_rank": 1024, "o_lora_rank": 1024, "index_n_heads": 64}
_V4 |= {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
_V4 |= {"num_hash_layers": 3, "swiglu_limit": 10.0, "max_position_embeddings": 2**20}
_V4["rope_scaling"] = _V4["rope_scaling"] | {"original_max_position_embeddings": 65536}
_AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
_QWEN3_32B = _qwen3(64, 5120, 25600, 64, 8)
_SMALL = "--max-model-len 16384 --max-num-seqs 16"
_EXPERTS = "--enable-expert-parallel --max-model-len 32768 --max-num-seqs 16"
_MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""


def _usual(on_310p, on_a2):
    """The flags for so many devices of each chip."""
    usual = {"310p": _SMALL, "a2": "--max-model-len 32768 --max-num-seqs 32"}
    devices = {"310p": on_310p, "a2": on_a2}
    return {chip: f"-tp {n} " * (n > 1) + usual[chip] for chip, n in devices.items()}


PUBLISHED = {
    "Qwen3-8B": Published(_qwen3(36, 4096, 12288, 32, 8), 8.19, _usual(on_310p=1, on_a2=1)),
    "Llama-3.1-8B": Published(
        _config("llama", "Llama", 32, 4096, 14336, 32, 8, 128256, 131072),
        8.03,
        _usual(on_310p=1, on_a2=1),
    ),
    "Qwen3-32B": Published(_QWEN3_32B, 32.8, _usual(on_310p=4, on_a2=2)),
    "Qwen3-32B-W8A8": Published(_QWEN3_32B, 32.8, _usual(on_310p=2, on_a2=1), "W8A8", _DYNAMIC),
    "Qwen2.5-32B-AWQ": Published(
        _config("qwen2", "Qwen2", 64, 5120, 27648, 40, 8, 152064, 32768, **_AWQ),
        32.8,
        _usual(on_310p=2, on_a2=1),
    ),
    "Qwen2.5-72B": Published(
        _config("qwen2", "Qwen2", 80, 8192, 29568, 64, 8, 152064, 32768),
        72.7,
        _usual(on_310p=8, on_a2=4),
    ),
    "Qwen3-30B-A3B": Published(
        _qwen3_moe(48, 2048, 6144, 32, 4, width=768), 30.5, _usual(on_310p=2, on_a2=2)
    ),
    "Qwen3-Next-80B-A3B": Published(_NEXT, 79.7, _usual(on_310p=8, on_a2=4)),
    "gpt-oss-20b": Published(_GPT_OSS, 20.9, _usual(on_310p=2, on_a2=1)),
    "DeepSeek-V2-Lite": Published(_V2_LITE, 15.7, _usual(on_310p=2, on_a2=1)),
    "Qwen3-235B-A22B-W8A8": Published(
        _qwen3_moe(94, 4096, 12288, 64, 4, width=1536),
        235,
        {"310p": f"-tp 8 {_SMALL}", "a2": f"-tp 8 {_EXPERTS}"},
        "W8A8",
        _DYNAMIC,
    ),
    "GLM-4.5-W8A8": Published(_GLM, 353, {"a2": f"-tp 8 {_EXPERTS}"}, "W8A8", _DYNAMIC),
    "DeepSeek-V3-W8A8": Published(
        _V3,
        671,
        {"a2": f"-dp 4 -tp 4 {_EXPERTS} {_MTP}"},
        "W8A8",
        _DYNAMIC,
    ),
    "DeepSeek-V3.2-W8A8": Published(_V32, 672, {"a2": f"-dp 2 -tp 8 {_EXPERTS}"}, "W8A8", _DYNAMIC),
    "DeepSeek-V4-Flash-W8A8": Published(_V4, 284, {"a2": f"-tp 8 {_EXPERTS}"}, _DYNAMIC, _DYNAMIC),
}
