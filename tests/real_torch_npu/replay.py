"""Makes recorded calls again, on the real torch_npu. Runs where a card has been opened."""

from operator import attrgetter

import torch

from tests.real_torch_npu.calls import ANY, TensorSpec, map_nested, outline


def replay(calls):
    """What went wrong, and the operators that a meta kernel has checked as well."""
    import torch_npu

    faults, with_meta = [], set()
    for call in calls:
        # On the card, the schema is checked and then torch_npu's own host code runs.
        ways = {"on the card": (lambda name: attrgetter(name)(torch_npu), _on_card)}
        if _has_meta_kernel(call.name):
            ways["in its meta kernel"] = lambda name: getattr(torch.ops.npu, name), _on_meta
            with_meta.add(call.name)
        for where, (find, make) in ways.items():
            if fault := _fault(call, find, make):
                faults.append(f"{call.name} {where} {fault}\n{call}")
    return faults, with_meta


def _fault(call, find, make):
    args, keywords = map_nested(
        lambda x: make(x) if isinstance(x, TensorSpec) else x, (call.args, call.keywords)
    )
    try:
        result = outline(find(call.name)(*args, **dict(keywords)))
    except Exception as error:
        return f"raised {error!r}"
    return (
        None if call.result in (result, ANY) else f"gave {result}, and the simulator {call.result}"
    )


def _has_meta_kernel(name):
    # That one gives the A2's results on any chip, unlike the operator itself.
    if name == "npu_moe_init_routing_v2" and "310P" in torch.npu.get_device_name(0):
        return False
    # This one gives its two unused results another shape than the operator does.
    if name == "npu_add_rms_norm_dynamic_quant":
        return False
    # And this one leaves `expand_scales` empty, which only goes on to the combining operator.
    if name == "npu_moe_distribute_dispatch_v2":
        return False
    if "." in name or "workspace" in name:
        return False
    operator = getattr(torch.ops.npu, name, None)
    return operator is not None and operator.default.has_kernel_for_dispatch_key("Meta")


def _on_meta(spec):
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device="meta")


def _on_card(spec):
    import torch_npu

    if spec.place == "NZ":  # a whole tensor, though it may be seen transposed
        order = sorted(range(len(spec.shape)), key=lambda dim: -spec.strides[dim])
        size = [spec.shape[dim] for dim in order]
        whole = torch_npu.empty_with_format(size, dtype=spec.dtype, device="npu", acl_format=29)
        assert torch_npu.get_npu_format(whole) == 29
        return whole.as_strided(spec.shape, spec.strides)
    device = "cpu" if spec.place == "host" else "npu"
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
    if spec.values is not None:
        tensor.copy_(torch.tensor(spec.values).view(spec.shape))
    return tensor
