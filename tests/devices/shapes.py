"""Small shapes, and the kernels that a device gets for them."""

from ascend_overlay.devices.ops import all_ops
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.shapes import AttentionShape, SampleModel
from ascend_overlay.devices.verification.confirm import FirstCandidates, KernelResolver

OPS = {op.role: op for op in all_ops()}
HIDDEN_SIZE = 128


def shape_for(device, **changes):
    sizes = {"num_heads": 4, "num_kv_heads": 2, "head_size": 64, "block_size": 16}
    return AttentionShape(**{"dtype": device.dtypes[0]} | sizes | changes)


def model_for(device, **changes):
    """`changes` are fields of the model, or of its attention."""
    layers = {name: changes.pop(name) for name in SampleModel._fields if name in changes}
    return SampleModel(HIDDEN_SIZE, 64, shape_for(device, **changes), **layers)


def confirm(device, **changes):
    """Return a resolver that has chosen every kernel of such a model."""
    model, resolver = model_for(device, **changes), KernelResolver(device)
    for op in OPS.values():
        if (shape := op.selftest_shape(model)) and device.uses(op, shape):
            resolver.resolve(op, shape)
    return resolver


def candidates(device, role, shape):
    """Return every candidate for a role, with plain torch last."""
    return OPS[role].candidates(FirstCandidates(device), shape)


def block_kernel(device):
    """Return the kernel that moves the device's blocks, with no trial to add to the counters."""
    return FirstCandidates(device).resolve(BLOCKS, shape_for(device).page)
