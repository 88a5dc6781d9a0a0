from ascend_overlay.devices.shapes import ModelShape


def shape_for(device, **changes):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 64,
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_size": 64,
        "block_size": 16,
    }
    return ModelShape(**{"dtype": device.dtypes[0]} | sizes | changes)
