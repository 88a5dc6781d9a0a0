"""Holds an engine to the reference: each layer on the input that it really got, and end to end."""

from functools import partial

import torch

from tests.support import offline
from tests.support.quantized_reference import plain, reference, reference_logprobs

MEAN_LOGPROB_ERROR = 0.06  # another rounding of the same activations gives about 0.04
# Of a layer's output, relative to its norm: the rounding of that output, and of W8A16's weights.
_LAYER_ERROR = {torch.float32: 2e-4, torch.float16: 1e-3, torch.bfloat16: 5e-3}
_EXPERTS_ERROR = 0.02  # what passes between their two products is rounded to int8 again
# In steps of int8: half of one, and the rounding of the sum, the weight and the bias to 16 bits.
_NORM_ERROR = {torch.float16: 0.5 + 3 * 128 * 2**-11, torch.bfloat16: 0.5 + 2 * 128 * 2**-8}
_NORM_BEFORE = {"qkv_proj": "input_layernorm", "gate_up_proj": "post_attention_layernorm"}
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_WRAPPED_SHARED = "experts._shared_experts._layer.shared_experts"  # by the Transformers backend
_seen, _sums, _hooks = {}, {}, []


def end_to_end_error(folder, answers, int8_cache):
    errors = [
        reference_logprobs(folder, answer, int8_cache)[range(len(answer.tokens)), answer.tokens]
        - torch.tensor(answer.logprobs)
        for answer in answers
    ]
    return torch.cat(errors).abs().mean().item()


@torch.inference_mode()
def layer_errors(call, folder, prompt):
    """By layer, as a share of what is allowed."""
    call(offline.in_worker, _watch_layers)
    call(offline.generate, [prompt], 1)
    export, model = reference(str(folder), False)
    errors = {}
    seen, sums = call(offline.in_worker, _take_seen)
    for name, (dtype, form, *pair) in seen.items():
        x, out = map(torch.tensor, pair)
        name = (
            name.replace(".attn.", ".self_attn.") if "gpt_oss" in type(model).__module__ else name
        )
        parent, _, leaf = plain(name).replace(_WRAPPED_SHARED, "shared_expert").rpartition(".")
        if leaf == "mlp":
            block, allowed = model.get_submodule(name), _EXPERTS_ERROR
            clear = _has_clear_route(block.gate, x, getattr(torch, dtype))
            expected, out = block(x[None])[0][clear], out[clear]
            # vLLM scales DeepSeek's layers down, against overflow.
            if dtype == "float16" and "deepseek" in model.config.model_type:
                expected /= getattr(model.config, "routed_scaling_factor", 1)
        else:
            names = [leaf] if f"{parent}.{leaf}.weight" in export.labels else _FUSED[leaf]
            if form != "floats":
                block, norm = name.rsplit(".", 2)[0], _NORM_BEFORE[leaf]
                normed = model.get_submodule(f"{block}.{norm}")(
                    torch.tensor(sums[f"{block}.{norm}"])
                )
                x, error = _against_the_norm(export, f"{parent}.{names[0]}", x, form, normed)
                errors[f"{block}.{norm}"] = error / _NORM_ERROR[getattr(torch, dtype)]
            parts = [export.linear(f"{parent}.{part}", x) for part in names]
            expected, allowed = torch.cat(parts, -1), _LAYER_ERROR[getattr(torch, dtype)]
        errors[name] = ((out - expected).norm() / expected.norm()).item() / allowed
    return errors


def _against_the_norm(export, layer, x, form, normed):
    """The floats that a norm's int8 result stands for, and its largest error in steps of int8."""
    if form == "rounded":
        return x, ((x - normed).abs().amax(1) / normed.abs().amax(1) * 127).max().item()
    step, offset = export.input_range(layer)
    return (x - offset) * step, (x - (normed / step + offset).clamp(-128, 127)).abs().max().item()


def _has_clear_route(gate, x, dtype):
    """Where rounding makes two experts tie, either may be chosen."""
    last, runner_up = (x @ gate.weight.T).topk(gate.top_k + 1).values[:, -2:].T
    clear = last - runner_up > torch.finfo(dtype).eps * last.abs()
    assert clear.float().mean() > 0.8
    return clear


def _watch_layers(worker):
    from ascend_overlay.weights.linear import QuantizedLinear

    for name, layer in worker.get_model().named_modules():
        has_experts = name.endswith(".mlp") and hasattr(layer, "experts") and hasattr(layer, "gate")
        if has_experts or isinstance(getattr(layer, "quant_method", None), QuantizedLinear):
            _hooks.append(layer.register_forward_pre_hook(partial(_keep_input, name)))
            _hooks.append(layer.register_forward_hook(partial(_keep_output, name)))
        elif name.endswith(tuple(_NORM_BEFORE.values())):
            _hooks.append(layer.register_forward_hook(partial(_keep_sum, name)))


def _keep_input(name, layer, inputs):
    x = getattr(inputs[0], "rows", inputs[0])  # a norm may have rounded it to int8
    dtype = str(x.dtype).removeprefix("torch.")
    if torch.is_tensor(x):
        _seen[name] = [dtype, "floats", _rows(x)]
    elif x.scale is None:
        _seen[name] = [dtype, "steps", _rows(x.values)]
    else:
        _seen[name] = [dtype, "rounded", _rows(x.values.cpu() * x.scale.cpu()[:, None])]


def _keep_sum(name, norm, inputs, out):
    _sums[name] = _rows(out[1] if isinstance(out, tuple) else inputs[0])


def _keep_output(name, layer, inputs, out):
    _seen[name].append(_rows(out[0] if isinstance(out, tuple) else out))


def _rows(tensor):
    return tensor.cpu().flatten(0, -2).tolist()


def _take_seen(worker):
    while _hooks:
        _hooks.pop().remove()
    return {name: _seen.pop(name) for name in list(_seen)}, dict(_sums)
