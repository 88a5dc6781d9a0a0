"""vLLM's Triton-free runner, with its bookkeeping on the host and the model on the device."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.weight_layout import lay_out_weights

_POOLING_HEADS = ("pooler", "classifier", "score")  # vLLM's names for them


class ModelOnDevice(nn.Module):
    """Takes host inputs and gives host logits. Hidden states stay on the device, unless pooled."""

    def __init__(self, model: nn.Module, device: torch.device, pools: bool) -> None:
        super().__init__()
        self.inner = model
        self._device, self._pools = device, pools
        self.last_logits_finite = torch.ones(0, dtype=torch.bool)  # one entry a row

    def forward(self, **inputs: Any) -> Tensor:
        on_device = {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in inputs.items()
        }
        hidden_states = self.inner(**on_device)
        return (
            hidden_states.cpu()
            if self._pools and isinstance(hidden_states, Tensor)
            else hidden_states
        )

    def embed_multimodal(self, **inputs: Any) -> Any:
        for name, value in inputs.items():  # the grids stay, as the host reads them
            if name.startswith("pixel_values") or name.endswith("_embeds"):
                inputs[name] = tree_map_only(Tensor, lambda x: x.to(self._device), value)
        return self.inner.embed_multimodal(**inputs)  # type: ignore[operator]

    def embed_input_ids(self, input_ids: Tensor, **others: Any) -> Tensor:
        return self.inner.embed_input_ids(input_ids.to(self._device), **others)  # type: ignore[operator]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits = self.inner.compute_logits(hidden_states).cpu().float()  # type: ignore[operator]
        self.last_logits_finite = logits.sum(-1).isfinite()
        return logits


class OverlayModelRunner(StandaloneCPUModelRunner):
    model: Any

    def __init__(self, vllm_config: VllmConfig, device: Device) -> None:
        # The base class reads its buffers through numpy, so they must be the host's.
        super().__init__(vllm_config, torch.device("cpu"))
        self._compute_device = device
        self._non_finite: set[str] = set()
        if self.pp_handler is not None:  # it passes sampled tokens on, which are the host's
            self.pp_handler.broadcast_group = get_pp_group().cpu_group
            # vLLM holds them back a step for each stage, which only its asynchronous scheduler
            # waits for. They have arrived by the next step.
            self.pp_handler.queue = deque([None])

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        device = self._compute_device.torch_device
        if not self.is_first_pp_rank:
            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                batch_size=self.max_num_tokens, dtype=self.dtype, device=device
            )
        # Poolers compute in float32, on lengths that are the host's.
        for name, part in self.model.named_modules():
            if self.is_pooling_model and name.rpartition(".")[2] in _POOLING_HEADS:
                part.to("cpu")
        self.model = ModelOnDevice(self.model, device, self.is_pooling_model)
        if encoder := getattr(self.model_state, "encoder_runner", None):
            encoder.model, encoder.inputs_embeds = self.model, encoder.inputs_embeds.to(device)

    def lay_out_weights(self) -> None:
        # A head in another dtype is cast at each call, which needs the plain layout.
        with_head = self.model_config.head_dtype == self.dtype
        lay_out_weights(self.get_model(), self._compute_device, self.dtype, with_head)

    def get_model(self) -> nn.Module:
        return self.model.inner

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:  # the base class would ask our wrapper
            return tuple(PoolingRunner.get_supported_tasks(self.get_model()))
        return super().get_supported_tasks()

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        # The base class keeps only the host's caches, and would copy no block on a card.
        layers = self.compilation_config.static_forward_context
        groups = self.kv_cache_config.kv_cache_groups
        self.kv_caches = [layers[name].kv_cache for group in groups for name in group.layer_names]
        self._init_kv_zero_meta()  # in any model, for the blocks of a request that overflowed

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        sampled = super().sample(hidden_states, input_batch, grammar_output)
        rows = (~self.model.last_logits_finite).nonzero().flatten().tolist()
        self._non_finite = {input_batch.req_ids[row] for row in rows}
        return sampled

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Marks the requests whose logits were not finite, for the scheduler to fail."""
        output = super().sample_tokens(grammar_output)
        if output is not None and (failed := self._non_finite | _non_finite_prompts(output)):
            output.num_nans_in_logits = (output.num_nans_in_logits or {}) | dict.fromkeys(failed, 1)
        return output

    def pool(self) -> Any:
        output = super().pool()
        if output is not None and output.pooler_output:
            results = zip(output.req_ids, output.pooler_output, strict=True)
            failed = (name for name, x in results if x is not None and not x.isfinite().all())
            output.num_nans_in_logits = dict.fromkeys(failed, 1)
        return output


def _non_finite_prompts(output: Any) -> set[str]:
    scores = {request: found.logprobs for request, found in output.prompt_logprobs_dict.items()}
    failed = {request for request, values in scores.items() if not values.isfinite().all()}
    # These are padded with -inf.
    chosen = output.prompt_token_id_logprobs_dict.items()
    return failed | {request for request, values in chosen if not (values < torch.inf).all()}
