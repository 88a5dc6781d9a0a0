"""vLLM's layers receive their finished tuples."""

import pytest

from tests.support.processes import last_line, overlay_on

BIND = """
    import torch
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
    from vllm.v1.worker.cpu.attn_utils import bind_kv_cache_to_layers

    kinds = {"attn": MLAAttention, "indexer": DeepseekV32IndexerCache, "mixer": MambaMixer2}
    layers = {f"layers.0.{name}": object.__new__(kind) for name, kind in kinds.items()}
    caches = {name: (torch.ones(2, 1, 4), torch.ones(3)) for name in layers}
    # One tensor still goes through the layer's own method, which squeezes it.
    layers["single"] = object.__new__(DeepseekV32IndexerCache)
    caches["single"] = torch.ones(2, 1, 4)
    for layer in layers.values():
        torch.nn.Module.__init__(layer)
    bind_kv_cache_to_layers(caches, layers)
    print([layer.kv_cache is caches[name] for name, layer in layers.items()], layer.kv_cache.dim())
"""


@pytest.mark.serving
def test_several_kinds_on_one_layer_index():
    assert last_line(BIND, env=overlay_on()) == "[True, True, True, False] 2"
