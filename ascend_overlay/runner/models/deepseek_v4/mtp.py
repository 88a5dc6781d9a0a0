"""Implements DeepSeek-V4's MTP layer, which drafts from the target's streams and the next token."""

from collections.abc import Iterable

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import AutoWeightsLoader

from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.models.deepseek_v4.compressor import replicated
from ascend_overlay.runner.models.deepseek_v4.hyper_connections import HyperHead
from ascend_overlay.runner.models.deepseek_v4.model import STACKED, DecoderLayer
from ascend_overlay.runner.models.deepseek_v4.rotary import Rotary
from ascend_overlay.weights.deepseek_v4_names import MTP_LAYER, module_name

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class MtpLayer(DecoderLayer):
    """Is a decoder layer that attends to its window alone, with its own way in and out."""

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config, MTP_LAYER, ratio=0, is_hashed=False, rotary=Rotary(config, "main"))
        text = config.model_config.hf_text_config
        size, eps = text.hidden_size, text.rms_norm_eps
        self.embed_tokens = VocabParallelEmbedding(text.vocab_size, size)
        self.enorm, self.hnorm, self.norm = (RMSNorm(size, eps) for _ in range(3))
        self.e_proj = replicated(size, size, config.quant_config, f"{MTP_LAYER}.e_proj")
        self.h_proj = replicated(size, size, config.quant_config, f"{MTP_LAYER}.h_proj")
        self.hc_head = HyperHead(text)

    def forward(self, input_ids: Tensor, positions: Tensor, streams: Tensor) -> Tensor:
        # vLLM and vllm-ascend both hide the token at position 0.
        embedded = self.embed_tokens(input_ids).masked_fill(positions[:, None] == 0, 0)
        streams = self.h_proj(self.hnorm(streams.flatten(0, 1))).view_as(streams)
        streams += self.e_proj(self.enorm(embedded))[:, None]
        return super().forward(input_ids, positions, streams)


class DeepseekV4MTP(nn.Module):
    # vLLM gives it the target's, unless the checkpoint has others.
    has_own_embed_tokens = has_own_lm_head = False

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = text = vllm_config.model_config.hf_text_config
        self.model = MtpLayer(vllm_config)
        self.lm_head = ParallelLMHead(text.vocab_size, text.hidden_size)
        self.logits_processor = LogitsProcessor(text.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self, input_ids: Tensor, positions: Tensor, hidden_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the states for the logits, and the streams for the next pass, side by side."""
        streams = hidden_states.unflatten(1, (self.config.hc_mult, -1))
        streams = self.model(input_ids, positions, streams)
        return self.model.norm(self.model.hc_head(streams)), streams.flatten(1)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        renamed = ((_own_name(name), tensor) for name, tensor in weights)
        ours = ((name, tensor) for name, tensor in renamed if name)
        loaded = AutoWeightsLoader(self).load_weights(ours, mapper=STACKED)
        if not loaded:
            raise OverlayError(
                f"The checkpoint has no MTP layer, whose tensors begin with {MTP_LAYER}. Use "
                "another method of --speculative-config."
            )
        self.has_own_embed_tokens, self.has_own_lm_head = _EMBEDDING in loaded, _HEAD in loaded
        return loaded | {_EMBEDDING, _HEAD}


def _own_name(stored: str) -> str:
    """Return the draft's name for a checkpoint's tensor, or "" if that is not the draft's."""
    before, _, name = module_name(stored).partition(f"{MTP_LAYER}.")
    if before:
        return ""
    return name if name == _HEAD else f"model.{name}"
