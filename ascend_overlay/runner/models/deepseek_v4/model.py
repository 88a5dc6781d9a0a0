"""Assembles DeepSeek-V4, loads its weights, and divides its caches into groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix
from vllm.sequence import IntermediateTensors
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups

from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.models.deepseek_v4.attention import Attention
from ascend_overlay.runner.models.deepseek_v4.config import compress_ratios
from ascend_overlay.runner.models.deepseek_v4.hyper_connections import HyperConnection, HyperHead
from ascend_overlay.runner.models.deepseek_v4.moe import MoE
from ascend_overlay.runner.models.deepseek_v4.rotary import Rotary
from ascend_overlay.version_gates.adapter import spec_of
from ascend_overlay.weights.deepseek_v4_names import module_name

T = TypeVar("T")

STACKED = WeightsMapper(
    orig_to_new_stacked={
        ".shared_experts.gate_proj": (".shared_experts.gate_up_proj", 0),
        ".shared_experts.up_proj": (".shared_experts.gate_up_proj", 1),
    }
)


class DecoderLayer(nn.Module):
    def __init__(
        self, config: VllmConfig, prefix: str, ratio: int, is_hashed: bool, rotary: Rotary
    ) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        self.hc_attn, self.hc_ffn = HyperConnection(text), HyperConnection(text)
        self.input_layernorm = RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.self_attn = Attention(config, f"{prefix}.self_attn", ratio, rotary)
        self.post_attention_layernorm = RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.mlp = MoE(config, f"{prefix}.mlp", is_hashed)

    def forward(self, input_ids: Tensor, positions: Tensor, streams: Tensor) -> Tensor:
        streams = self.hc_attn(
            streams, lambda x: self.self_attn(positions, self.input_layernorm(x))
        )
        return self.hc_ffn(streams, lambda x: self.mlp(input_ids, self.post_attention_layernorm(x)))


class DeepseekV4Model(nn.Module):
    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        text = config.model_config.hf_text_config
        self._num_streams = text.hc_mult
        self.embed_tokens = VocabParallelEmbedding(
            text.vocab_size, text.hidden_size, prefix=f"{prefix}.embed_tokens"
        )
        main, compress = Rotary(config, "main"), Rotary(config, "compress")
        kinds = zip(compress_ratios(text), text.mlp_layer_types, strict=True)
        self.layers = nn.ModuleList(
            DecoderLayer(
                config,
                f"{prefix}.layers.{n}",
                ratio,
                mlp == "hash_moe",
                compress if ratio else main,
            )
            for n, (ratio, mlp) in enumerate(kinds)
        )
        self.hc_head = HyperHead(text)
        self.norm = RMSNorm(text.hidden_size, text.rms_norm_eps)

    def forward(self, input_ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the final hidden states, and the last layer's streams."""
        streams = self.embed_tokens(input_ids)[:, None].expand(-1, self._num_streams, -1)
        for layer in self.layers:
            streams = layer(input_ids, positions, streams)
        return self.norm(self.hc_head(streams)), streams


class DeepseekV4ForCausalLM(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = text = vllm_config.model_config.hf_text_config
        self.model = DeepseekV4Model(vllm_config, maybe_prefix(prefix, "model"))
        self.lm_head = ParallelLMHead(
            text.vocab_size, text.hidden_size, prefix=maybe_prefix(prefix, "lm_head")
        )
        self.logits_processor = LogitsProcessor(text.vocab_size)
        speculation = vllm_config.speculative_config
        self.gives_streams = speculation is not None and speculation.method == "mtp"

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, list[Tensor]]:
        """Run on the ids, which hashed layers need. The flags for other inputs are refused.

        The MTP layer gets the streams as another drafter would get auxiliary hidden states.
        """
        hidden, streams = self.model(input_ids, positions)
        return (hidden, [streams.flatten(1)]) if self.gives_streams else hidden

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        renamed = ((module_name(name), tensor) for name, tensor in weights)
        ours = (each for each in renamed if not each[0].startswith("mtp."))
        return AutoWeightsLoader(self).load_weights(ours, mapper=STACKED)

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layers: dict[str, T]) -> list[Any]:
        """Return a group for each kind of cache, and several for the windows.

        A block id has room in as many tensors as the largest group needs. The windows are divided
        so that this is a group of compressed rows, which a long context fills.
        """
        kinds: dict[tuple[str, int], list[str]] = defaultdict(list)
        for name, layer in layers.items():
            kinds[name.rpartition(".")[2], spec_of(layer).block_size].append(name)
        windows = [x for kind in list(kinds) if kind[0] == "window" for x in kinds.pop(kind)]
        ratios = compress_ratios(vllm_config.model_config.hf_text_config)
        most = max((ratios.count(ratio) for ratio in ratios if ratio), default=len(windows))
        count = cdiv(len(windows), most)
        groups = [*kinds.values(), *(windows[first::count] for first in range(count))]
        return [
            group
            for names in groups
            for group in get_kv_cache_groups(vllm_config, {name: layers[name] for name in names})
        ]
