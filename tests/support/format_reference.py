"""The arithmetic of each format that is not ModelSlim's, with no code of the overlay's."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file


def _fields(words, bits):
    """Each word's unsigned fields along a new last dimension, the lowest first."""
    return np.stack([words.numpy() >> at & 2**bits - 1 for at in range(0, 32, bits)], -1)


def _awq(part, settings):
    def by_output(words):
        fields = _fields(words, 4)
        out = np.empty_like(fields)
        out[..., [0, 2, 4, 6, 1, 3, 5, 7]] = fields
        return out.reshape(len(words), -1)

    values, zeros = by_output(part("qweight")), by_output(part("qzeros"))
    group = np.arange(len(values)) * len(zeros) // len(values)
    return ((values - zeros[group]) * part("scales").double().numpy()[group]).T


def _gptq(part, settings):
    bits, scales = settings["bits"], part("scales").double().numpy()
    values = _fields(part("qweight"), bits).transpose(0, 2, 1).reshape(-1, scales.shape[1])
    zeros = _fields(part("qzeros"), bits).reshape(scales.shape)
    if settings.get("checkpoint_format") != "gptq_v2":
        zeros = zeros + 1
    group = np.arange(len(values)) * len(zeros) // len(values)
    group = group if part("g_idx") is None else part("g_idx").numpy()
    return ((values - zeros[group]) * scales[group]).T


def _spread(scale, shape, block=None):
    """Give each value of a matrix the scale of its block."""
    scale = np.atleast_2d(scale)
    height, width = block or (shape[0] // scale.shape[0], shape[1] // scale.shape[1])
    return scale[np.arange(shape[0]) // height][:, np.arange(shape[1]) // width]


def _compressed(part, group):
    bits, zeros = group["weights"]["num_bits"], part("weight_zero_point")
    if part("weight_packed") is None:
        values = part("weight").double().numpy()
    else:
        values = _fields(part("weight_packed"), bits).reshape(part("weight_shape").tolist())
        values = values - 2 ** (bits - 1)
    scale = part("weight_scale").double().numpy()
    if zeros is not None:
        zeros = _fields(zeros, bits).transpose(0, 2, 1).reshape(scale.shape) - 2 ** (bits - 1)
        values = values - _spread(zeros, values.shape)
    return values * _spread(scale, values.shape)


def _fp8(part, settings):
    values, scale = (part(leaf).double().numpy() for leaf in ("weight", "weight_scale_inv"))
    return values * _spread(scale, values.shape, settings["weight_block_size"])


def _modelslim(part, settings):
    """Of W8A16 and W8A8_DYNAMIC, and of W4A8 by group, packed or not."""
    values, scale = part("weight").numpy().astype(int), part("weight_scale").double().numpy()
    if len(values) < len(scale):
        values = np.stack(((values + 8) % 16 - 8, values // 16), 1).reshape(len(scale), -1)
    if part("weight_scale_second") is not None:
        scale = scale * part("weight_scale_second").double().numpy()
    return values * _spread(scale, values.shape)


def _stack_experts(tensors):
    """For a model whose experts transformers reads only as two stacks."""
    for name in [name for name in tensors if name.endswith("experts.0.up_proj.weight")]:
        experts = name.removesuffix(".0.up_proj.weight")
        count = sum(x.startswith(f"{experts}.") for x in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{n}.{part}_proj.weight") for n in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj"] = torch.cat((gate, up), 1)
        tensors[f"{experts}.down_proj"] = down


class Checkpoint:
    """Holds a checkpoint's `tensors` as the floats that they stand for."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.config = json.loads((self.folder / "config.json").read_text())
        self.settings = self.config.pop("quantization_config", {})
        files = self.folder.glob("*.safetensors")
        self.stored = {name: x for file in files for name, x in load_file(file).items()}
        self.tensors, self.quantized = {}, []
        for name, tensor in self.stored.items():
            layer, _, leaf = name.rpartition(".")
            if leaf.endswith("_blocks"):
                from transformers.integrations.mxfp4 import convert_moe_packed_tensors

                name = name.removesuffix("_blocks")
                floats = convert_moe_packed_tensors(tensor, self.stored[f"{name}_scales"])
                self.tensors[name] = floats.float()
            elif leaf in ("qweight", "weight_packed") or (
                leaf == "weight" and tensor.itemsize == 1
            ):
                self.quantized.append(layer)
                self.tensors[f"{layer}.weight"] = torch.tensor(self._dequantize(layer)).float()
            elif leaf == "bias" or not self._is_range(layer, leaf):
                self.tensors[name] = tensor.float()
        self.labels = dict.fromkeys(self.tensors, "FLOAT")

    def _is_range(self, layer, leaf):
        is_quantized = any(f"{layer}.{x}" in self.stored for x in ("qweight", "weight_scale"))
        return leaf != "weight" and (is_quantized or leaf.endswith(("_scale_inv", "_proj_scales")))

    def _dequantize(self, layer):
        method = self.settings.get("quant_method")
        read = {"awq": _awq, "gptq": _gptq, "fp8": _fp8, None: _modelslim}.get(method, _compressed)
        return read(lambda leaf: self.stored.get(f"{layer}.{leaf}"), self.group_of(layer))

    def group_of(self, layer):
        for group in self.settings.get("config_groups", {}).values():
            if any(at == "Linear" or re.match(at[3:], layer) for at in group["targets"]):
                return group
        return self.settings

    def input_range(self, layer):
        return (self.stored[f"{layer}.input_{end}"].float() for end in ("scale", "zero_point"))

    def linear(self, layer, x):
        inputs = layer in self.quantized and self.group_of(layer).get("input_activations")
        x = x.float()
        if inputs and inputs["type"] == "int":
            step, zero = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127, 0
            if not inputs["dynamic"]:
                step, zero = self.input_range(layer)
            x = ((x / step + zero).round().clamp(-128, 127) - zero) * step
        weight, bias = self.tensors[f"{layer}.weight"], self.tensors.get(f"{layer}.bias", 0)
        return (x.double() @ weight.double().T + bias).float()

    def save_in_floats(self):
        """Write what a model gives that quantizes only its weights, and return its folder."""
        twin = Path(f"{self.folder}-dequantized")
        if not twin.exists():
            ignored = shutil.ignore_patterns("*.safetensors*", "quant*")
            shutil.copytree(self.folder, twin, ignore=ignored)
            kept = {n: x.contiguous() for n, x in self.tensors.items() if x.any() or x.dim() > 1}
            if self.config["model_type"] == "gemma4_text":
                _stack_experts(kept)
            save_file(kept, twin / "model.safetensors", {"format": "pt"})
            (twin / "config.json").write_text(json.dumps(self.config))
        return twin
