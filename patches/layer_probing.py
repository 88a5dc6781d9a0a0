"""Builds and runs vLLM's layers for probes, as they would be on our platform with no patch."""

import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

from ascend_overlay.patches.cache_probing import recurrent_group
from ascend_overlay.patches.probing import replaced, tiny_config
from ascend_overlay.patching.record import Evidence
from ascend_overlay.version_gates.adapter import specs_of

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
TOKENS = 4
TRITON_SCANS = ("model_executor/layers/mamba/ops/", "third_party/flash_linear_attention/")


class _KernelReached(Exception):
    """Ends a layer's call at the first kernel of the device that it uses."""


class _StoppingKernel:
    """Stands in for one of the device's kernels, which only a worker confirms."""

    def __init__(self, role: str) -> None:
        self._role = role

    def __getattr__(self, name: str) -> "_StoppingKernel":
        return self

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise _KernelReached(f"the device's {self._role} kernel")

    def prepack(self, weight: object) -> object:
        return weight


def bind_kernels(model: Any) -> None:
    """Give stand-in kernels to those of a model's layers that a patch has made ours."""
    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.layers.binding import bind_layers

    resolver = SimpleNamespace(
        device=current_device(), resolve=lambda op, shape: _StoppingKernel(op.role)
    )
    bind_layers(model, resolver)


@contextmanager
def on_our_platform(hf_config: Any = None, **model_options: Any) -> Iterator[Any]:
    """Yield the current VllmConfig, with the overlay's platform in force and one rank.

    Stock vLLM has no platform here. The platform registers no layer, so vLLM builds its own.
    """
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform

    from ascend_overlay.devices.selection import current_device
    from ascend_overlay.runner.config.defaults import run_eagerly
    from ascend_overlay.runner.layers.model_kernels import forward_pass
    from ascend_overlay.runner.platform import OverlayPlatform

    if hf_config is not None:
        is_generic = model_options.get("model_impl") == "transformers"
        _load_model_class("TransformersForCausalLM" if is_generic else hf_config.architectures[0])
    config = tiny_config(hf_config, **model_options)
    run_eagerly(config)
    config.compilation_config.custom_ops = ["all"]
    config.cache_config.mamba_block_size = config.model_config.max_model_len
    current_device().open(0)
    with (
        forward_pass(lambda key: _StoppingKernel(key[0].role)),
        # vLLM's modules hold the platform by value, so the object itself must change.
        replaced(current_platform, "__class__", OverlayPlatform),
        _without_pinned_memory(),
        set_current_vllm_config(config),
        _one_rank(),
        torch.inference_mode(),
        torch.compiler.set_stance("force_eager"),
    ):
        yield config


def qwen3() -> Any:
    """Return the Hugging Face configuration of a tiny dense model."""
    from transformers import Qwen3Config

    return Qwen3Config(architectures=["Qwen3ForCausalLM"], **SIZES)


def loaded_runner(config: Any, **attributes: object) -> Any:
    """Return vLLM's model runner, which was given these attributes and loaded dummy weights."""
    import torch
    from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

    runner = StandaloneCPUModelRunner(config, torch.device("cpu"))
    vars(runner).update(attributes)
    runner.load_model(load_dummy_weights=True)
    return runner


@contextmanager
def sparse_mla_layer() -> Iterator[tuple[Any, Any]]:
    """Yield the current VllmConfig and one decoder layer of DeepSeek-V3.2."""
    import torch
    from transformers import DeepseekV32Config
    from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer

    sizes = {"q_lora_rank": 128, "index_topk": 8, "index_n_heads": 2, "first_k_dense_replace": 1}
    deepseek = DeepseekV32Config(architectures=["DeepseekV32ForCausalLM"], **sizes, **SIZES)
    with on_our_platform(deepseek) as config:
        top_k = torch.zeros(TOKENS, deepseek.index_topk, dtype=torch.int32)
        yield config, DeepseekV2DecoderLayer(config, "model.layers.0", topk_indices_buffer=top_k)


def _load_model_class(architecture: str) -> None:
    """Import a model's class here, or vLLM would take seconds to inspect it in a new process."""
    from vllm.model_executor.models.registry import ModelRegistry

    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


@contextmanager
def _without_pinned_memory() -> Iterator[None]:
    """Give vLLM's modules our platform's answer, in place of the one that they took on import."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
                stack.enter_context(replaced(module, "PIN_MEMORY", False))
        yield


@contextmanager
def _one_rank() -> Iterator[None]:
    from vllm.distributed import parallel_state

    with tempfile.TemporaryDirectory() as folder:
        parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        try:
            parallel_state.initialize_model_parallel()
            yield
        finally:
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()


def load_dummy_weights(config: Any, layer: Any) -> None:
    """Fill a layer's weights, and process them as vLLM's loader would."""
    import torch
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    for parameter in layer.parameters():
        parameter.fill_(0.01)
    process_weights_after_loading(layer, config.model_config, torch.device("cpu"))
    bind_kernels(layer)


def forward_context(config: Any, attn_metadata: dict[str, Any] | None = None) -> Any:
    """Return vLLM's context for one forward pass. Without metadata, attention is skipped."""
    from vllm.forward_context import set_forward_context

    return set_forward_context(attn_metadata, config)


def prefill(config: Any, layer: Any, *inputs: Any) -> None:
    """Run a recurrent layer on one new prompt, with the metadata that its own backend builds."""
    import torch
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = torch.tensor([0, TOKENS], dtype=torch.int32)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=starts[1:],
        seq_lens_cpu_upper_bound=starts[1:],
        num_reqs=1,
        num_actual_tokens=TOKENS,
        max_query_len=TOKENS,
        max_seq_len=TOKENS,
        block_table_tensor=torch.ones(1, 1, dtype=torch.int32),
        slot_mapping=torch.arange(TOKENS),
        is_prefilling=torch.tensor([True]),
    )
    bind_kernels(layer)
    states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    layer.kv_cache = tuple(torch.zeros(2, *shape, dtype=dtype) for shape, dtype in states)
    spec = specs_of(recurrent_group(layer.prefix))[layer.prefix]
    builder = layer.get_attn_backend().get_builder_cls()(
        spec, [layer.prefix], config, torch.device("cpu")
    )
    with forward_context(config, {layer.prefix: builder.build(0, common)}):
        layer(*inputs)


def fails_in(subject: str, call: Callable[[], object], *places: str) -> Evidence:
    """Report whether `call` raises in one of these files or folders of vLLM.

    An error from anywhere else is the probe's own, and is raised.
    """
    try:
        call()
    except _KernelReached as kernel:
        return Evidence(False, f"{subject} calls {kernel}")
    except Exception as error:
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if any(f"/vllm/{place}" in frame.filename for place in places):
                found = f"{type(error).__name__}: {str(error)[:100]}"
                return Evidence(True, f"{subject} fails in {frame.name} with {found}")
        raise
    return Evidence(False, f"{subject} runs without Triton or CUDA")


def launches(call: Callable[[], object]) -> list[str]:
    """Return the torch operators that `call` launches, or the device's kernel if it uses one."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if not func.is_view:
                names.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    try:
        with Recorder():
            call()
    except _KernelReached as kernel:
        return [str(kernel)]
    return names


def takes_several_launches(subject: str, found: list[str]) -> Evidence:
    """Report whether an operation that torch_npu does in one launch takes more."""
    return Evidence(len(found) > 1, f"{subject} launches {', '.join(found)}")


def fewest_launches(operator: Any, *args: Any) -> list[str]:
    """Return the launches of the best implementation of a vLLM IR operator that can run here."""
    usable = (impl for impl in operator.impls.values() if impl.supported)
    calls = (partial(impl.impl_fn, *args) for impl in usable if impl.supports_args(*args))
    return min(map(launches, calls), key=len)
