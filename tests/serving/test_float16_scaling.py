"""In float16, vLLM scales some models' results down against overflow. No answer may change."""

import json
import shutil
from importlib.metadata import version

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.serving.scenarios import case
from tests.support import harness, offline
from tests.support.models import random_prompts

_PANGU = {"architectures": ["PanguUltraMoEForCausalLM"]}
# Each has a tiny model to start from, changes to its config, and further norms in each layer.
MODELS = {
    "glm4-moe": ("glm4-moe", {}, []),
    "deepseek-v3": ("deepseek-v3", {}, []),
    "deepseek-mha": ("deepseek-v3", {"qk_nope_head_dim": 0, "qk_rope_head_dim": 0}, []),
    "deepseek-unshared": ("deepseek-v3", {"n_shared_experts": 0}, []),
    "pangu": ("deepseek-v3", _PANGU, []),
    "pangu-sandwich": ("deepseek-v3", _PANGU | {"sandwich_norm": True}, ["pre_mlp", "post_mlp"]),
}
if version("vllm").startswith("0.34."):  # later ones leave it to transformers, which we refuse
    MODELS["axk1"] = "deepseek-v3", {"architectures": ["AXK1ForCausalLM"]}, ["post_mlp"]
IN_CI = "glm4-moe", "deepseek-v3", "pangu-sandwich"


def _save(source, changes, norms, folder):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text()) | changes
    assert config["routed_scaling_factor"] == 2.5
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    has_mla, size = config.get("qk_nope_head_dim") != 0, config["hidden_size"]
    unused = {
        "correction_bias": "Pangu" in config["architectures"][0],
        "self_attn": not has_mla,
        "shared_experts": config["n_shared_experts"] == 0,
    }
    tensors = {x: y for x, y in tensors.items() if not any(unused[z] for z in unused if z in x)}
    generator = torch.Generator().manual_seed(0)
    for layer in range(config["num_hidden_layers"]):
        for letter in "" if has_mla else "qkvo":
            weight = 0.05 * torch.randn(size, size, generator=generator)
            tensors[f"model.layers.{layer}.self_attn.{letter}_proj.weight"] = weight
        for norm in norms:
            weight = torch.full([size], 0.1 if norm == "post_mlp" else 1.0)
            tensors[f"model.layers.{layer}.{norm}_layernorm.weight"] = weight
    save_file(tensors, folder / "model.safetensors")


def _none_for_no_shared_experts(config):
    """A checkpoint's own config class may say None, which transformers' class refuses."""
    if getattr(config, "n_shared_experts", None) == 0:
        vars(config)["n_shared_experts"] = None
    return config


@pytest.mark.parametrize(
    "way", [case(name, full=name not in IN_CI, serving=name in IN_CI) for name in MODELS]
)
def test_float16_gives_the_logprobs_of_float32(driver, checkpoint, tmp_path, way):
    source, changes, norms = MODELS[way[0]]
    _save(checkpoint(source), changes, norms, model := tmp_path / "model")

    def logprobs(dtype):
        options = {"dtype": dtype, "max_model_len": 128, "kv_cache_memory_bytes": 2**24}
        options["hf_overrides"] = _none_for_no_shared_experts
        with harness.load(driver("cpu"), model, **options) as call:
            (answer,) = call(offline.generate, random_prompts([64], seed=0), 1, prompt_logprobs=0)
        return torch.tensor(answer.prompt_logprobs)

    # The median, as rounding may send a few tokens to other experts.
    assert (logprobs("float16") - logprobs("float32")).abs().median() < 0.002
