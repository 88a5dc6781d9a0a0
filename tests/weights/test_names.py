import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_overlay.weights.names import fuse, normalize

SEGMENTS = (
    *("model", "language_model", "visual", "lm_head", "layers", "0", "mla_attn", "routed_experts"),
    *("experts", "shared_experts", "q_proj", "qkv_proj", "gate_proj", "gate_up_proj", "down_proj"),
    *("wk", "weight", "w13_weight"),
)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(SEGMENTS), min_size=1, max_size=7).map(".".join))
def test_mapping_twice_equals_mapping_once(name):
    assert normalize(normalize(name)) == normalize(name)
    assert fuse(fuse(name)) == fuse(name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model.layers.0.self_attn.v_proj.bias", "model.layers.0.self_attn.qkv_proj.bias"),
        (
            "model.language_model.layers.3.mlp.up_proj.weight",
            "model.layers.3.mlp.gate_up_proj.weight",
        ),
        ("language_model.lm_head.weight", "lm_head.weight"),
        ("model.visual.blocks.0.attn.qkv.weight", "visual.blocks.0.attn.qkv.weight"),
        ("mlp.experts.12.up_proj.weight", "mlp.experts.w13_weight"),
        ("mlp.shared_experts.up_proj.weight", "mlp.shared_experts.gate_up_proj.weight"),
        # Each of these only ends in, or holds, a name of the table.
        ("self_attn.qkv_proj.weight", "self_attn.qkv_proj.weight"),
        ("mlp.gate_up_proj.weight", "mlp.gate_up_proj.weight"),
        ("my_model.language_model.weight", "my_model.language_model.weight"),
    ],
)
def test_rules_match_whole_segments(name, expected):
    assert fuse(name) == expected
