"""Tiny ModelSlim exports, by name."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.models import tiny_config, tiny_model
from tests.support.modelslim import C8, command_line, linear_step, run_tool, save_for_the_tool
from tests.support.vision import VISION, save_vision_model

DESCRIPTION = "quant_model_description.json"
_MIXED = [
    linear_step("W8A8_MIX", "*.0.self_attn.*"),
    linear_step("W8A16", "*.0.mlp.*"),
    linear_step("W4A8_DYNAMIC", "*.1.mlp.*", "*.1.self_attn.o_proj"),
    C8,
]
# Each is a tiny model, its dtype, the tool's adapter and a recipe.
BY_THE_TOOL = {
    "llama-c8": ("llama-mild", torch.bfloat16, "default", [linear_step("W8A8"), C8]),
    "qwen2-biases": (
        "qwen2-mild",
        torch.float16,
        "Qwen2-7B",
        [linear_step("W8A8", "*.0.*"), linear_step("W8A8_DYNAMIC", "*.1.*")],
    ),
    "qwen3-mixed": ("qwen3-mild", torch.float32, "Qwen3-8B", _MIXED),
    "qwen3-moe": (
        "qwen3-moe",
        torch.float16,
        "Qwen3-30B",
        [
            linear_step("W8A8", "*.self_attn.*"),
            linear_step("W8A8_DYNAMIC", "*.0.mlp.*"),
            linear_step("W4A8_DYNAMIC", "*.1.mlp.*"),
        ],
    ),
    "glm4-moe-c8": (
        "glm4-moe",
        torch.float32,  # in bfloat16 the tool fails on a static layer's bias
        "default",
        [linear_step("W8A8", "*.self_attn.*"), linear_step("W8A8_DYNAMIC", "*.mlp.*"), C8],
    ),
    "qwen3-moe-rare": (
        "qwen3-moe",
        torch.float32,
        "Qwen3-30B",
        [
            linear_step("W4A8_DYNAMIC", "*.self_attn.*"),
            linear_step("W8A8", "*.0.mlp.*"),
            linear_step("W8A16", "*.1.mlp.*"),
        ],
    ),
}
# The tool's transformers lacks these models, or its FA step needs their remote code.
FROM_THE_FORMAT = ("deepseek-v3", "deepseek-v3.2", "qwen3-next", "qwen3.5", "qwen3-vl")


def export_by_the_tool(folder):
    """Each gets a folder of its name."""
    commands = []
    for name, (model, dtype, adapter, steps) in BY_THE_TOOL.items():
        floats, in_parts = folder / f"{name}-floats", name != "qwen3-mixed"
        save_for_the_tool(tiny_model(model).to(dtype), floats)
        commands.append(command_line(floats, folder / name, adapter, steps, in_parts=in_parts))
    run_tool(*commands)
    add_buffers(folder / "glm4-moe-c8-floats", folder / "glm4-moe-c8")


def add_buffers(floats, export):
    """Add the tensors that the tool has left out, which are buffers. Returns their names."""
    labels = json.loads((export / DESCRIPTION).read_text())
    tensors = {x: y for x, y in load_file(floats / "model.safetensors").items() if x not in labels}
    if tensors:
        save_file(tensors, export / (name := "quant_model_weights-buffers.safetensors"))
        index = json.loads((file := next(export.glob("*.index.json"))).read_text())
        index["weight_map"] |= dict.fromkeys(tensors, name)
        file.write_text(json.dumps(index))
        (export / DESCRIPTION).write_text(json.dumps(labels | dict.fromkeys(tensors, "FLOAT")))
    return list(tensors)


def build_from_the_format(name, folder):
    floats, target = folder / f"{name}-floats", folder / name
    if name in VISION:
        save_vision_model(name, floats)
    else:
        tiny_model(name).bfloat16().save_pretrained(floats)
    with edited(floats, target) as found:
        quantize_by_token(found)
        add_latent_ranges(found)
        if name == "deepseek-v3":
            _fix_attentions_input_range(found)
    return target


def build_compressed(folder):
    """W8A8SC for one rank. Only the compressor could make its stream, so zeros stand there."""
    config = tiny_config("qwen3", architectures=["Qwen3ForCausalLM"], dtype="float16")
    config.save_pretrained(folder)
    tensors = tiny_model("qwen3").half().state_dict()
    fused = {"q_proj": ("qkv_proj", 1024), "gate_proj": ("gate_up_proj", 512)}
    labels = {name: "FLOAT" for name in tensors if "_proj" not in name}
    for name in tensors.keys() - labels:
        (rows, columns), (path, part, _) = tensors.pop(name).shape, name.rsplit(".", 2)
        if part not in ("k_proj", "v_proj", "up_proj"):
            part, rows = fused.get(part, (part, rows))
            parts = {
                "weight": torch.zeros(rows * columns // 2, dtype=torch.int8),
                "index": torch.zeros(8 * -(-columns // 256) * -(-rows // 128), dtype=torch.int8),
                "info": torch.tensor([8, 8, columns, rows, 1]),
                "deq_scale": torch.ones(rows).view(torch.int32).long(),
                "quant_bias": torch.zeros(rows, dtype=torch.int32),
                "input_scale": torch.ones(1).half(),
                "input_offset": torch.zeros(1, dtype=torch.int8),
            }
            tensors |= {f"{path}.{part}.{suffix}": x for suffix, x in parts.items()}
    save_file(tensors, folder / "model-rank-0-part-0.safetensors")
    (folder / DESCRIPTION).write_text(json.dumps(dict.fromkeys(tensors, "W8A8SC") | labels))
    return folder


def build_at_random(folder, config, label):
    """An export of any size, quickly: every projection has this label, and random numbers.

    Returns the bytes of each weight.
    """
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {}
    for name, tensor in model.state_dict().items():
        experts, _, stacked = name.rpartition(".")
        if tensor.dim() < 3:
            shapes[name] = tensor.shape
            continue
        parts = [f"{part}_proj" for part in stacked.split("_")[:-1]]  # gate and up, or down
        count, rows, columns = tensor.shape
        names = (f"{experts}.{n}.{part}.weight" for n in range(count) for part in parts)
        shapes |= dict.fromkeys(names, (rows // len(parts), columns))
    found, random = SimpleNamespace(tensors={}, labels={}), np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            put(found, name, "FLOAT", torch.ones(shape).half())
            continue
        rows, columns = shape
        own = label if "_proj" in name else "FLOAT"
        is_int4 = own.startswith("W4")
        data = bytearray(random.bytes(rows * columns // (1 + is_int4)))
        weight = torch.frombuffer(data, dtype=torch.int8).view(-1, columns)
        step = (1 if "embed" in name else columns**-0.5) / (8 if is_int4 else 128)
        stored = {"weight": weight, "weight_scale": torch.full((rows, 1), step)}
        if own == "FLOAT":
            stored = {"weight": weight.half() * step}
        elif own == "W8A8":
            stored = {
                "weight": weight,
                "input_scale": torch.tensor([2**-5]),
                "input_offset": torch.zeros(1),
                "deq_scale": torch.full((rows,), step * 2**-5),
                "quant_bias": torch.zeros(rows, dtype=torch.int32),
            }
        for suffix, tensor in stored.items():
            put(found, name.removesuffix("weight") + suffix, own, tensor)
    save_file(found.tensors, folder / "quant_model_weights.safetensors")
    (folder / DESCRIPTION).write_text(json.dumps(found.labels))
    return {name: x.nbytes for name, x in found.tensors.items() if name.endswith(".weight")}


@contextmanager
def edited(source, target):
    """Yields the `tensors`, `labels` and `config` of `source`, and saves them as one export."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    files = source.glob("*.safetensors")
    tensors = {name: x for file in files for name, x in load_file(file).items()}
    labels = dict.fromkeys(tensors, "FLOAT")
    if (source / DESCRIPTION).exists():
        labels = json.loads((source / DESCRIPTION).read_text())
    config = json.loads((source / "config.json").read_text())
    yield SimpleNamespace(tensors=tensors, labels=labels, config=config)
    save_file(
        {n: x.contiguous() for n, x in tensors.items()}, target / "quant_model_weights.safetensors"
    )
    (target / DESCRIPTION).write_text(json.dumps(labels))
    (target / "config.json").write_text(json.dumps(config))


def put(found, name, label, tensor):
    found.tensors[name], found.labels[name] = tensor, label


def quantize_by_token(found):
    floats = ("embed", "lm_head", ".gate.", "_gate.", "weights_proj", "linear_fc2", "router")
    for name, weight in list(found.tensors.items()):
        if name.endswith(".weight") and weight.dim() == 2 and not any(f in name for f in floats):
            scale = weight.float().abs().amax(1, keepdim=True) / 127
            put(found, name, "W8A8_DYNAMIC", (weight / scale).round().to(torch.int8))
            put(found, f"{name}_scale", "W8A8_DYNAMIC", scale)
            put(found, f"{name}_offset", "W8A8_DYNAMIC", torch.zeros_like(scale))


def quantize_only_weights(found):
    """W8A16, whose model equals the dequantized one."""
    quantize_by_token(found)
    found.labels.update({n: "W8A16" for n, label in found.labels.items() if label != "FLOAT"})


def unstack_experts(found, *, inputs_first=False):
    """Give each expert its own three matrices, as a tool must before it can quantize them."""
    for name in [name for name, x in found.tensors.items() if ".experts." in name and x.dim() == 3]:
        stacked, (experts, _, leaf) = found.tensors.pop(name), name.rpartition(".")
        parts = [f"{part}_proj" for part in leaf.split("_")[:-1]]  # gate and up, or down
        for number, matrix in enumerate(stacked.mT if inputs_first else stacked):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                found.tensors[f"{experts}.{number}.{part}.weight"] = rows.contiguous().clone()
    if hasattr(found, "labels"):
        found.labels.clear()
        found.labels |= dict.fromkeys(found.tensors, "FLOAT")


def _fix_attentions_input_range(found):
    """Huawei's recipes for DeepSeek have W8A8 in attention, and W8A8_DYNAMIC elsewhere."""
    step, offset = 2**-5, 3
    for part in "q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj":
        layer = f"model.layers.0.self_attn.{part}"
        for suffix in "weight_offset", "weight_scale":
            del found.labels[f"{layer}.{suffix}"]
            scale = found.tensors.pop(f"{layer}.{suffix}")
        weight = found.tensors[f"{layer}.weight"]
        stored = {
            "weight": weight,
            "input_scale": torch.tensor([step]).bfloat16(),
            "input_offset": torch.tensor([offset]).bfloat16(),
            "deq_scale": scale.flatten() * step,
            "quant_bias": -offset * weight.sum(1, dtype=torch.int32),
        }
        for suffix, tensor in stored.items():
            put(found, f"{layer}.{suffix}", "W8A8", tensor)


def add_latent_ranges(found):
    config, generator = found.config, torch.Generator().manual_seed(0)
    # Huawei's recipes leave some layers' caches in floats.
    first = int(config["model_type"] == "deepseek_v3")
    for layer in range(first, config["num_hidden_layers"] if "kv_lora_rank" in config else 0):
        attention = f"model.layers.{layer}.self_attn"
        found.labels[f"{attention}.quant_type"] = "INT8"
        for part, heads in ("q", config["num_attention_heads"]), ("k", 1), ("v", 1):
            # So narrow that a cache which stayed in floats would give other answers.
            put(found, f"{attention}.fa_{part}.scale", "FAQuant", torch.full((heads, 1), 0.012))
            put(found, f"{attention}.fa_{part}.offset", "FAQuant", torch.zeros(heads, 1).char())
        if size := config.get("index_topk") and config["index_head_dim"]:
            rotation = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q
            for part in "qk":
                put(found, f"{attention}.indexer.{part}_rot", "FLOAT", rotation.clone())
