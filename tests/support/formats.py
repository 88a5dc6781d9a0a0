"""Tiny checkpoints in the formats that are not ModelSlim's, and its W4A8 by group.

The compressed-tensors package rounds and packs its own format. The others are built here, as their
tools take long to start: `quantizers` runs those.
"""

import json
import shutil
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import exports
from tests.support.models import tiny_config, unsettle

_FLOATS = ("embed", "lm_head", ".gate.", "_gate.", "router", "weights_proj", "eh_proj", "vision")
# A dense layer and one of experts, with biases, whose every matrix has several groups.
_SIZES = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_SIZES |= {"mlp_only_layers": [0], "num_experts": 4, "num_experts_per_tok": 2}


def save_floats(folder, name="qwen2-moe", dtype=torch.float16, **changes):
    torch.manual_seed(0)
    sizes = _SIZES | {"initializer_range": 0.05} if name == "qwen2-moe" else {}
    model = AutoModelForCausalLM.from_config(tiny_config(name, **sizes | changes))
    unsettle(model).to(dtype).save_pretrained(folder)
    return folder


@contextmanager
def rewritten(source, target):
    """Yields the `tensors` and `config` of `source`, and saves them in `target`."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {n: x for file in source.glob("*.safetensors") for n, x in load_file(file).items()}
    config = json.loads((source / "config.json").read_text())
    yield SimpleNamespace(tensors=tensors, config=config)
    stored = {name: x.contiguous().clone() for name, x in tensors.items()}
    save_file(stored, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))


def matrices(tensors):
    return [
        name.removesuffix(".weight")
        for name, x in tensors.items()
        if name.endswith(".weight") and x.dim() == 2 and not any(f in name for f in _FLOATS)
    ]


def _replace_matrices(found, store):
    for layer in matrices(found.tensors):
        stored = store(layer, found.tensors.pop(f"{layer}.weight"))
        found.tensors |= {f"{layer}.{leaf}": x for leaf, x in stored.items()}


def _round_by_group(weight, bits, size):
    """Return unsigned values [outputs, inputs], and scales and zero points [outputs, groups]."""
    groups = weight.float().unflatten(1, (-1, size if size > 0 else weight.shape[1]))
    low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
    scale = ((high - low) / (2**bits - 1)).half().float()
    zero = (-low / scale).round()
    values = (groups / scale[..., None] + zero[..., None]).round().clamp(0, 2**bits - 1)
    return values.flatten(1).long(), scale.half(), zero.long()


def _words(values, bits, places=None):
    """Pack along the last dimension. A value of -1 borrows from the next, as GPTQModel has it."""
    count = 32 // bits
    shifts = torch.tensor(places or range(count)) * bits
    return (values.unflatten(-1, (-1, count)) << shifts).sum(-1).int()


def awq(found, group_size=64):
    def store(layer, weight):
        values, scale, zero = _round_by_group(weight, 4, group_size)
        pack = partial(_words, bits=4, places=[0, 4, 1, 5, 2, 6, 3, 7])
        return {"qweight": pack(values.T), "qzeros": pack(zero.T), "scales": scale.T}

    _replace_matrices(found, store)
    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    found.config["quantization_config"] = {"quant_method": "awq"} | settings


def gptq(found, bits=4, group_size=32, desc_act=False, checkpoint_format="gptq"):
    def store(layer, weight):
        outputs, inputs = weight.shape
        order = torch.arange(inputs)
        if desc_act:  # layers with the same input have the same order
            order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        values, scale, zero = _round_by_group(weight[:, order], bits, group_size)
        groups = torch.arange(inputs) // (inputs // scale.shape[1])
        stored = {
            "qweight": _words(values[:, order.argsort()], bits).T,
            "qzeros": _words(zero.T - int(checkpoint_format == "gptq"), bits),
            "scales": scale.T,
            "g_idx": groups[order.argsort()].int(),
        }
        # AutoGPTQ gave every layer a bias.
        has_bias = f"{layer}.bias" in found.tensors
        return stored if has_bias else stored | {"bias": torch.zeros(outputs).half()}

    _replace_matrices(found, store)
    found.config["quantization_config"] = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": desc_act,
        "sym": False,
        "checkpoint_format": checkpoint_format,
    }


def compressed(found, groups):
    """`groups` gives each pattern of layers a preset of the package, and changes to its weights."""
    import re

    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme

    schemes = {}
    for target, (preset, changes) in groups.items():
        scheme = schemes[target] = preset_name_to_scheme(preset, [target])
        changes = dict(changes)
        if inputs := changes.pop("inputs", None):
            scheme.input_activations = QuantizationArgs(**inputs)
        scheme.weights = scheme.weights.model_copy(update=changes)
        kind = "int" if scheme.input_activations else "pack"
        scheme.format = f"{'float' if scheme.weights.type == 'float' else kind}-quantized"

    def store(layer, weight):
        scheme = next(x for at, x in schemes.items() if at == "Linear" or re.match(at[3:], layer))
        state = {"weight": weight} | _calibrate(weight, scheme)
        return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)

    _replace_matrices(found, store)
    named = {f"group_{number}": scheme for number, scheme in enumerate(schemes.values())}
    config = QuantizationConfig(config_groups=named, format="mixed-precision", ignore=["lm_head"])
    found.config["quantization_config"] = config.model_dump(mode="json")


def _calibrate(weight, scheme):
    from compressed_tensors.quantization.utils import calculate_qparams

    weights, inputs = scheme.weights, scheme.input_activations
    rows, columns = weight.shape
    height, width = weights.block_structure or (1, weights.group_size or columns)
    blocks = weight.reshape(rows // height, height, -1, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights)
    state = {"weight_scale": scale, "weight_zero_point": zero}
    if inputs and not inputs.dynamic:  # narrow enough that some inputs are clamped
        step, zero = calculate_qparams(torch.tensor([-2.5]), torch.tensor([3.0]), inputs)
        state |= {"input_scale": step.to(weight.dtype), "input_zero_point": zero}
    return state


def fp8(found, block=(128, 128)):
    """As DeepSeek's: the last block of a side may be short."""

    def store(layer, weight):
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
        blocks = padded.float().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        values = (blocks / scale).reshape(padded.shape)[:rows, :columns]
        return {"weight": values.to(torch.float8_e4m3fn), "weight_scale_inv": scale[:, 0, :, 0]}

    _replace_matrices(found, store)
    settings = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": list(block)}
    found.config["quantization_config"] = {"quant_method": "fp8"} | settings


def mxfp4(found):
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in found.tensors if name.endswith("_proj")]:
        blocks = found.tensors.pop(name).mT.float().unflatten(2, (-1, 32))
        exponent = (blocks.abs().amax(3) / 6).log2().ceil()
        scaled = blocks / exponent.exp2()[..., None]
        codes = (scaled.abs()[..., None] - levels).abs().argmin(-1) + 8 * (scaled < 0)
        found.tensors[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
        found.tensors[f"{name}_scales"] = (exponent + 127).byte()
    found.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": []}


_STATIC = {"inputs": {"num_bits": 8, "strategy": "tensor", "symmetric": False}}
RECIPES = {
    "awq": awq,
    "gptq": gptq,
    "gptq-ordered": partial(gptq, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-int8": partial(gptq, bits=8, group_size=-1),
    "compressed-mixed": partial(
        compressed,
        groups={
            r"re:.*\.0\.self_attn": ("W8A8", _STATIC),
            r"re:.*\.1\.self_attn": ("W4A16_ASYM", {"group_size": 64}),
            r"re:.*\.experts\.": ("W4A16", {"group_size": 32}),
            r"re:.*shared_expert\.": ("W8A16", {"group_size": 64}),
            "Linear": ("W8A8", {}),
        },
    ),
    "compressed-w8a8": partial(compressed, groups={"Linear": ("W8A8", {})}),
    "compressed-w4a16": partial(compressed, groups={"Linear": ("W4A16", {"group_size": 32})}),
    "compressed-w4a8": partial(
        compressed, groups={"Linear": ("W4A8", {"strategy": "channel", "group_size": None})}
    ),
    "compressed-fp8": partial(
        compressed, groups={"re:.*self_attn": ("FP8_DYNAMIC", {}), "Linear": ("FP8_BLOCK", {})}
    ),
    "fp8": fp8,
    "mxfp4": mxfp4,
}


def quantize(floats, target, recipe):
    with rewritten(floats, target) as found:
        RECIPES[recipe](found)
    return target


def int4_by_group(found, layers, group_size):
    """Turn W8A8_DYNAMIC layers of a ModelSlim export into W4A8 by group, as its two stages do."""
    for layer in layers:
        groups = found.tensors[f"{layer}.weight"].float().unflatten(1, (-1, group_size))
        second = groups.abs().amax(2) / 7
        values = (groups / second[..., None]).round().flatten(1)
        stored = {
            "weight": (values[0::2] % 16 + 16 * values[1::2]).char(),
            "weight_scale": found.tensors[f"{layer}.weight_scale"],
            "weight_offset": found.tensors[f"{layer}.weight_offset"],
            "weight_scale_second": second,
            "weight_offset_second": torch.zeros_like(second),
        }
        for leaf, tensor in stored.items():
            exports.put(found, f"{layer}.{leaf}", "W4A8_DYNAMIC", tensor)
    found.labels |= {"version": "1.0.0", "group_size": group_size}
