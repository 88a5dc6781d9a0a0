"""A tiny DeepSeek-V4 with its MTP layer, as DeepSeek stores it and as ModelSlim exports it."""

import json
import re

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.exports import edited, put
from tests.support.models import VOCABULARY, unsettle
from tests.support.modelslim import (
    command_line,
    published_steps,
    run_tool,
    save_tokenizer_for_the_tool,
)

FLOATS, W8A8, W4A8 = "deepseek-v4-mtp", "deepseek-v4-w8a8", "deepseek-v4-w4a8"
TOOLS_W8A8, TOOLS_W4A8 = f"{W8A8}-by-the-tool", f"{W4A8}-by-the-tool"
NAMES = FLOATS, W8A8, W4A8, TOOLS_W8A8, TOOLS_W4A8
_RECIPES = {TOOLS_W8A8: "deepseek_v4_flash_w8a8.yaml", TOOLS_W4A8: "deepseek_v4_pro_w4a8.yaml"}
# Under the keys of the published config.json. The last ratio is the MTP layer's.
CONFIG = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 4, 128, 0],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 128,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 32,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "hidden_act": "silu",
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_hash_layers": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 1.0,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 256,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "tie_word_embeddings": False,
    "initializer_range": 0.05,
}
# From transformers' names to DeepSeek's, in this order.
_RENAMED = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "self_attn": "attn",
    "mlp": "ffn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"compressor\.indexer\.(?:scorer\.|(?=q_b))": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    r"\b(q_a|q_b|kv|o_a|o_b)_proj": r"w\1",
    "e_score_correction_bias": "bias",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
# The tool has the published model's numbers for these, whatever config.json says.
_TOOL_SIZES = {
    "vocab_size": VOCABULARY,
    "n_hash_layers": CONFIG["num_hash_layers"],
    "n_activated_experts": CONFIG["num_experts_per_tok"],
    "o_lora_rank": CONFIG["o_lora_rank"],
    "index_n_heads": CONFIG["index_n_heads"],
}
# Its adapter for this model also names an NPU, and multiplies bfloat16 by float32.
_TOOL_SETUP = f"""
import functools, torch
from msmodelslim.model.deepseek_v4 import model_adapter
model_adapter.ModelArgs = functools.partial(model_adapter.ModelArgs, **{_TOOL_SIZES})
def on_the_host(to):
    return lambda x, *args, **kwargs: x if args == ("npu",) else to(x, *args, **kwargs)
for kind in torch.Tensor, torch.nn.Module:
    kind.to = on_the_host(kind.to)
def of_any_dtypes(product):
    return lambda x, weight, *bias: product(x.to(weight.dtype), weight, *bias)
torch.matmul = of_any_dtypes(torch.matmul)
torch.nn.functional.linear = of_any_dtypes(torch.nn.functional.linear)
"""


def stored_name(path, is_mtp=False):
    """Return DeepSeek's name for a module or a tensor of `in_transformers`."""
    for pattern, replacement in _RENAMED.items():
        path = re.sub(pattern, replacement, path)
    if is_mtp:
        return "mtp.0." + re.sub(r"^layers\.0\.", "", re.sub("^embed", "emb.tok_emb", path))
    return path


def in_transformers(config, is_mtp=False):
    """Return a random model, or one whose only layer is like the MTP layer."""
    own = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0} if is_mtp else {}
    config = AutoConfig.for_model(**json.loads(json.dumps(config | own)))
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def save_floats(folder, **changes):
    config, tensors = CONFIG | changes, {}
    torch.manual_seed(0)
    for is_mtp in False, True:
        for path, tensor in unsettle(in_transformers(config, is_mtp)).state_dict().items():
            tensors |= _as_stored(stored_name(path, is_mtp), path, tensor, config)
    del tensors["mtp.0.emb.tok_emb.weight"], tensors["mtp.0.head.weight"]  # the target's serve
    size = config["hidden_size"]
    for part in "eh":  # small, so that attention decides much of a draft
        tensors[f"mtp.0.{part}_proj.weight"] = (0.02 * torch.randn(size, size)).bfloat16()
        tensors[f"mtp.0.{part}norm.weight"] = (1 + 0.2 * torch.randn(size)).bfloat16()
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "model.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _as_stored(name, path, tensor, config):
    if name.endswith("tid2eid"):
        order = torch.rand(len(tensor), config["n_routed_experts"]).argsort(1)
        return {name: order[:, : tensor.shape[1]].contiguous()}
    if tensor.dim() == 3:
        experts, parts = name.rpartition(".")[0], ["w1", "w3"] if "gate_up" in path else ["w2"]
        return {
            f"{experts}.{number}.{part}.weight": matrix.bfloat16()
            for number, stacked in enumerate(tensor)
            for part, matrix in zip(parts, stacked.chunk(len(parts)), strict=True)
        }
    if name.endswith(".ape"):
        tensor.normal_()
    return {name: tensor.bfloat16() if name.endswith(".weight") else tensor}


def build(name, folder):
    """Write one of NAMES to a folder of its name. The tool makes both its exports at once."""
    if name == FLOATS:
        save_floats(folder / name)
    elif name in _RECIPES:
        _export_by_the_tool(folder)
    else:
        with edited(save_floats(folder / f"{name}-floats"), folder / name) as found:
            _quantize(found, has_int4_experts=name == W4A8)


def _export_by_the_tool(folder):
    floats = save_floats(folder / "deepseek-v4-for-the-tool")
    save_tokenizer_for_the_tool(floats)
    commands = [
        command_line(floats, folder / name, "DeepSeek-V4-Pro", published_steps(f"deepseek_v4/{x}"))
        for name, x in _RECIPES.items()
    ]
    run_tool(*commands, setup=_TOOL_SETUP)


def _quantize(found, has_int4_experts):
    """Give the tensors that the recipes give, in a fraction of the tool's time."""
    # The tool folds each final norm into a head, so the MTP layer's is not the target's.
    put(found, "mtp.0.head.weight", "FLOAT", found.tensors["head.weight"].roll(1, 1))
    put(found, "mtp.0.emb.tok_emb.weight", "FLOAT", found.tensors["embed.weight"].clone())
    for name, weight in list(found.tensors.items()):
        if name.endswith("tid2eid"):
            found.tensors[name] = weight.int()
        if not re.search(r"\.(wq_a|wq_b|attn\.wkv|w[123])\.weight", name):
            continue
        is_int4 = has_int4_experts and ".experts." in name
        label, largest = ("W4A8_DYNAMIC", 7) if is_int4 else ("W8A8_DYNAMIC", 127)
        scale = weight.float().abs().amax(1, keepdim=True) / largest
        values = (weight / scale).round().to(torch.int8)
        if is_int4:
            pieces = 16 if ".w2." in name else 1  # of the columns, which workers may divide
            bias = 8 * (values * scale).unflatten(1, (pieces, -1)).sum(2)
            put(found, name.replace("weight", "scale_bias"), label, bias)
            values = values[::2] & 15 | values[1::2] << 4
        put(found, name, label, values)
        put(found, f"{name}_scale", label, scale)
        put(found, f"{name}_offset", label, torch.zeros_like(scale))
