"""A model is admitted by its layers and their options, before any weight is read."""

import logging
import re

import pytest
from transformers import AutoConfig

from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.admission.compared import caution_for
from tests.support import offline
from tests.support.models import COMMON, tiny_config

pytestmark = pytest.mark.serving


@pytest.fixture(scope="module")
def build(driver, tmp_path_factory):
    """Builds a model from its config alone, and gives the refusal or else our warnings."""
    with driver("cpu").borrow() as call:

        def build(config, architecture, change=None):
            config.architectures = [architecture]
            config.save_pretrained(folder := tmp_path_factory.mktemp("config"))
            return call(_build, str(folder), change)

        yield build


def _build(folder, change):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model

    from ascend_overlay.logger import logger
    from ascend_overlay.patches.layer_probing import _one_rank

    offline.import_what_workers_need()
    options = {"skip_tokenizer_init": True, "max_model_len": 64, "dtype": "float32"}
    config = EngineArgs(folder, **options).create_engine_config()

    class Changed(get_model_cls(config.model_config)):
        def __init__(self, vllm_config, prefix):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
            if change:
                change(self)

    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        with set_current_vllm_config(config), _one_rank():
            initialize_model(config, model_class=Changed)
    except OverlayError as error:
        return str(error).replace(folder, "It")
    finally:
        logger.removeHandler(handler)
    return lines


def _add_made_up_option(model):
    from vllm.model_executor.layers.attention import Attention

    model.extra = Attention(2, 64, 1.0, prefix="extra", made_up_gain=0.5)


def _add_made_up_layer(model):
    from vllm.model_executor.layers.attention import Attention

    class MadeUpCache(Attention):
        """Has our backend, and so would run, whatever it was meant to compute."""

    model.first, model.second = (MadeUpCache(2, 64, 1.0, prefix=name) for name in ("1", "2"))


def _add_cuda_code(model):
    import torch

    model.fused = type("Fused", (torch.nn.Module,), {"__module__": "vllm.models.new.nvidia.ops"})()


def _add_both(model):
    _add_made_up_option(model)
    _add_made_up_layer(model)


OPTION = "its attention uses made_up_gain=0.5 (extra)"
LAYER = "it has a layer of the kind MadeUpCache (first and 1 more)"


@pytest.mark.parametrize(
    ("change", "reasons"),
    [(_add_made_up_option, OPTION), (_add_made_up_layer, LAYER), (_add_both, f"{OPTION}; {LAYER}")],
    ids=["option", "layer", "both"],
)
def test_what_is_made_up_is_refused_by_name(build, change, reasons):
    found = build(tiny_config("qwen3"), "Qwen3ForCausalLM", change)
    assert found == f"It is not supported yet: {reasons}. Serve another model."


def _add_gated_mla(model):
    from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

    from ascend_overlay.runner.admission.options import options_of

    layer = model.model.layers[0].self_attn
    options = options_of(layer.mla_attn) | {"q_lora_rank": layer.q_lora_rank, "prefix": "gated"}
    options["mla_modules"].g_proj = layer.o_proj
    model.gated = MultiHeadLatentAttentionWrapper(**options)


def _add_odd_experts(model):
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory

    options = {"swiglu_alpha": 1.0, "apply_router_weight_on_input": True}
    model.odd = FusedMoEFactory(4, 1, 128, 32, prefix="odd", **options)


def _add_gelu_mamba(model):
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    sizes = {"num_heads": 4, "activation": "gelu"}
    model.mamba = MambaMixer2(128, 128, 4, 256, True, False, prefix="mamba", **sizes)


def _attend_both_ways_in_images(model):
    from vllm.config import get_current_vllm_config

    get_current_vllm_config().model_config.is_mm_prefix_lm = True


def _drop_the_first_layer(model):
    del model.model.layers[0]


@pytest.mark.parametrize(
    ("name", "architecture", "change", "expected"),
    [
        ("deepseek-v3", "DeepseekV3ForCausalLM", _add_gated_mla, "its MLA uses g_proj"),
        (
            "qwen3",
            "Qwen3ForCausalLM",
            _add_odd_experts,
            "swiglu_alpha=1.0.*experts uses apply_router_weight_on_input",
        ),
        ("qwen3", "Qwen3ForCausalLM", _add_gelu_mamba, "Mamba 2 layer uses activation=gelu"),
        ("qwen3", "Qwen3ForCausalLM", _add_cuda_code, "written for NVIDIA's GPUs"),
        ("glm5-shared", "GlmMoeDsaForCausalLM", _drop_the_first_layer, "VLLM_PP_LAYER_PARTITION"),
    ],
    ids=["mla-gate", "experts", "mamba", "cuda", "stage-without-selection"],
)
def test_options_that_vllm_has_and_no_kernel_reads(build, name, architecture, change, expected):
    assert re.search(expected, build(tiny_config(name), architecture, change))


def test_mla_is_refused_where_an_images_tokens_attend_both_ways(build):
    found = build(tiny_config("deepseek-v3"), "DeepseekV3ForCausalLM", _attend_both_ways_in_images)
    assert re.search("its MLA uses is_mm_prefix_lm .* --language-model-only", found)


def test_real_architectures_are_refused_for_their_layers(build):
    bloom = AutoConfig.for_model("bloom", vocab_size=512, hidden_size=128, n_head=2)
    assert "its attention uses alibi_slopes" in build(bloom, "BloomForCausalLM")
    lfm2 = AutoConfig.for_model("lfm2", **COMMON, layer_types=["conv", "full_attention"])
    lfm2.update({"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256})
    assert "a layer of the kind ShortConv" in build(lfm2, "Lfm2ForCausalLM")


def test_an_architecture_that_was_not_compared_gets_one_line(build):
    assert build(tiny_config("qwen3"), "Qwen3ForCausalLM") == []
    (line,) = build(tiny_config("llama"), "LLaMAForCausalLM")
    assert line == caution_for("LLaMAForCausalLM")
    assert line.startswith("LLaMAForCausalLM has not been compared with transformers")
