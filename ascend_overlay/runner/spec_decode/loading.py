"""Loads a draft model through vLLM's speculator, and binds the device's kernels to it."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch

from ascend_overlay.devices.op import Resolver
from ascend_overlay.runner.layers.binding import bind_layers
from ascend_overlay.runner.layers.linear import use_device_linear_methods
from ascend_overlay.runner.layers.model_kernels import ModelKernels

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner


class LoadedDraft:
    """Holds a draft model, which may share its embedding and its head with the target.

    It must be made before the target's kernels are bound, as vLLM compares their plain weights.
    """

    model: Any  # one of vLLM's models, which have no common class

    def __init__(self, runner: "OverlayModelRunner") -> None:
        from vllm.v1.worker.gpu.spec_decode import init_speculator
        from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import (
            set_eagle3_aux_hidden_state_layers,
        )

        config, target = runner.vllm_config, runner.get_model()
        self._dtype = runner.dtype
        if config.speculative_config.uses_aux_hidden_states:
            set_eagle3_aux_hidden_state_layers(target, config.speculative_config)
        # Only its loading is used, as its steps take Triton. Its buffers go when it does.
        speculator = init_speculator(config, torch.device("cpu"), None)
        speculator.load_model(target)
        self.model = speculator.model
        self.take_from(speculator)
        self.layer_names = frozenset(speculator.draft_attn_layer_names)  # those with a cache
        draft_config = config.speculative_config.draft_model_config
        self.vocab_size: int = min(runner.vocab_size, draft_config.get_vocab_size())  # of both
        use_device_linear_methods(
            self.model, config.model_config, runner.compute_device.torch_device
        )

    def take_from(self, speculator: Any) -> None:
        """Keep what else a method needs of vLLM's speculator."""

    def bind_kernels(self, resolver: Resolver) -> None:
        """Confirm and bind the kernels of its layers."""
        bind_layers(self.model, resolver)
        self._kernels = ModelKernels(self.model, self._dtype, resolver)

    def in_use(self) -> AbstractContextManager[None]:
        """Let the model's norms and rotary embeddings find their kernels, for one forward pass."""
        return self._kernels.in_use()
