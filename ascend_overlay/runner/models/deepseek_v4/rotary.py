"""Rotates the last channels of DeepSeek-V4's heads, pair by pair."""

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm.config import VllmConfig

from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.deepseek_v4 import ROTATE_PAIRS, Angles
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.runner.layers.model_kernels import once_per_forward_pass


class Rotary(nn.Module, KernelUser):
    """Holds one table of angles. `kind` is "compress" for layers with a compressor, else "main"."""

    def __init__(self, config: VllmConfig, kind: str) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        self._shape = RowShape(config.model_config.dtype, text.qk_rope_head_dim)
        # A drafter may pass the longest context.
        self._length = config.model_config.max_model_len + config.num_speculative_tokens + 1
        rope, size = text.rope_parameters[kind], self._shape.width
        with torch.device("cpu"):
            if rope["rope_type"] == "yarn":
                self._frequencies, self._scale = ROPE_INIT_FUNCTIONS["yarn"](text, layer_type=kind)
            else:
                exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
                self._frequencies, self._scale = 1 / rope["rope_theta"] ** exponents, 1.0

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        """Also fill the table, on the host: a card's cosine is not documented for large angles."""
        self._rotate = resolver.resolve(ROTATE_PAIRS, self._shape)
        positions = torch.arange(self._length, dtype=torch.float32, device="cpu")
        angles = positions[:, None] * self._frequencies
        table = torch.stack((angles.cos(), angles.sin()), 1).mul_(self._scale)
        self._table = table.to(self._shape.dtype).to(resolver.device.torch_device)

    def angles(self, positions: Tensor) -> Angles:
        found = self._table.index_select(0, positions).transpose(0, 1)[:, :, None]
        return Angles(*torch.stack((found, found), -1).flatten(-2))

    def there_and_back(self, positions: Tensor) -> tuple[Angles, Angles]:
        """Return the angles of a step's tokens and their opposites, which all layers share."""

        def build() -> tuple[Angles, Angles]:
            angles = self.angles(positions)
            return angles, angles._replace(sin=-angles.sin)

        return once_per_forward_pass(self, build)

    def forward(self, heads: Tensor, angles: Angles) -> Tensor:
        """Rotate [T, heads, size] in place."""
        ends = heads[..., -self._shape.width :]
        ends.copy_(self._rotate(ends, angles))
        return heads
