"""The format's arithmetic, written plainly into a transformers model. No code is the overlay's."""

import inspect
import json
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache

from tests.support.format_reference import Checkpoint

_MIXTRAL = {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."}


def plain(name):
    """As a model with no vision tower would name it, and transformers a mixture of experts."""
    for old, new in {".block_sparse_moe": ".mlp", **_MIXTRAL, "language_model.": ""}.items():
        name = name.replace(old, new)
    return name


class Export:
    def __init__(self, folder, rename=plain):
        self.folder = Path(folder)
        description = self.folder / "quant_model_description.json"
        is_float = not description.exists()
        files = self.folder.glob(f"{'model' if is_float else 'quant_model_weights'}*.safetensors")
        self.tensors = {rename(name): x for file in files for name, x in load_file(file).items()}
        self.labels = dict.fromkeys(self.tensors, "FLOAT")
        if not is_float:
            self.labels = {rename(x): y for x, y in json.loads(description.read_bytes()).items()}

    def linear(self, layer, x):
        def part(suffix):
            return self.tensors[f"{layer}.{suffix}"].double()

        label, weight, x = self.labels[f"{layer}.weight"], part("weight"), x.float()
        if label in ("W8A8", "W8A8S"):
            step = self.tensors[f"{layer}.deq_scale"]
            if step.dtype == torch.int64:
                step = step.view(torch.float32)[::2]
            rounded = _to_int8(x, part("input_scale").float(), part("input_offset").float())
            return ((rounded.double() @ weight.T + part("quant_bias")) * step).float()
        if label == "W4A8_DYNAMIC":
            nibbles = torch.stack((weight % 16, weight // 16), 1).flatten(0, 1)
            weight = (nibbles + 8) % 16 - 8
        if label != "FLOAT":
            weight = weight * part("weight_scale")
        rounds = label.endswith(("_DYNAMIC", "_MIX")) and not layer.endswith(_KEPT_IN_FLOATS)
        if f"{layer}.weight_scale_second" in self.tensors:
            second = part("weight_scale_second")
            weight = weight * second.repeat_interleave(weight.shape[1] // second.shape[1], 1)
            # In groups, only experts on the A2 round their inputs; see the docs.
            rounds = ".experts." in layer or second.shape[1] == 1
        if rounds:
            step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127  # a pad token's row is 0
            x = _to_int8(x, step, 0) * step
        bias = part("bias") if f"{layer}.bias" in self.tensors else 0
        return (x.double() @ weight.T + bias).float()

    def input_range(self, layer):
        return (self.tensors[f"{layer}.input_{end}"].float() for end in ("scale", "offset"))

    def through_int8(self, name, x):
        """`name` lacks "scale" or "offset". The last dimension of `x` is the channel."""
        if f"{name}scale" not in self.tensors:
            return x
        scale, offset = (self.tensors[name + end].flatten().float() for end in ("scale", "offset"))
        return (_to_int8(x, scale, offset) - offset) * scale


_KEPT_IN_FLOATS = (".kv_b_proj", ".wk")  # their inputs are never rounded; see the docs


def _to_int8(x, step, offset):
    return (x / step + offset).round().clamp(-128, 127)


class _Experts(nn.Module):
    def __init__(self, export, name):
        super().__init__()
        self._linear = lambda expert, part, x: export.linear(f"{name}.{expert}.{part}_proj", x)

    def forward(self, x, chosen, shares):
        out = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, places = torch.where(chosen == expert)
            gate, up = (self._linear(expert, part, x[tokens]) for part in ("gate", "up"))
            down = self._linear(expert, "down", nn.functional.silu(gate) * up)
            out[tokens] += down * shares[tokens, places, None]
        return out


class _Int8Cache(DynamicCache):
    def __init__(self, export, config):
        super().__init__(config=config)
        self._export = export

    def update(self, key, value, layer, *args, **kwargs):
        def rounded(letter, x):
            name = f"model.layers.{layer}.self_attn.{letter}_proj.kv_cache_"
            by_token = x.transpose(1, 2)
            channels = self._export.through_int8(name, by_token.flatten(2))
            return channels.reshape(by_token.shape).transpose(1, 2)

        return super().update(rounded("k", key), rounded("v", value), layer, *args, **kwargs)


@cache
def reference(folder, int8_cache):
    is_modelslim = Path(folder, "quant_model_description.json").exists()
    export = Export(folder) if is_modelslim else Checkpoint(folder)
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    model = auto.from_config(config).float().eval()
    if getattr(config, "attn_logit_softcapping", None):  # which its default ignores
        model.set_attn_implementation("eager")
    for path, module in list(model.named_modules()):
        name = plain(path)
        if name.endswith(".experts") and f"{name}.0.up_proj.weight" in export.labels:
            model.set_submodule(path, _Experts(export, name))
        elif isinstance(module, nn.Linear) and f"{name}.weight" in export.labels:
            module.forward = partial(export.linear, name)
        elif name.endswith("kv_a_layernorm") and int8_cache:
            ranges = name.replace("kv_a_layernorm", "fa_k.")
            module.register_forward_hook(lambda _, __, x, at=ranges: export.through_int8(at, x))
        elif type(module).__name__.endswith("RMSNorm") and f"{name}.bias" in export.tensors:
            bias = export.tensors[f"{name}.bias"]
            module.register_forward_hook(lambda _, __, x, bias=bias: x + bias)
    for path, tensor in model.state_dict().items():
        if export.labels.get(plain(path)) == "FLOAT":
            tensor.copy_(export.tensors[plain(path)])
    return export, model


@torch.inference_mode()
def reference_logprobs(folder, answer, int8_cache):
    export, model = reference(str(folder), int8_cache)
    past = _Int8Cache(export, model.config) if int8_cache else None
    tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
    # Transformers renamed it, and takes the wrong name without a word.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    logits = model(tokens, logits_to_keep=len(answer.tokens), **{name: past}).logits
    return logits[0].log_softmax(-1)
