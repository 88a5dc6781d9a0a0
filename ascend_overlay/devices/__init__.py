"""One interface, with the host CPU and the NPUs behind it. Only here is torch_npu called."""
