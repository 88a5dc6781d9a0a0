"""Lists the architectures that the overlay serves. docs/models.md has the same table, by device."""

from enum import StrEnum


class Family(StrEnum):
    """Groups architectures by the kinds of layer that they need."""

    DENSE = "Dense"
    WINDOWED = "Sliding window"
    EXPERTS = "Mixture of experts"
    DELTA = "Linear-attention hybrid"
    MAMBA = "Mamba hybrid"
    LATENT = "MLA"
    SPARSE = "Sparse MLA"
    VISION = "Vision-language"
    EMBEDDING = "Embedding"
    RERANKING = "Reranking"


ARCHITECTURES = {
    Family.DENSE: ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"),
    Family.WINDOWED: ("Gemma3ForCausalLM", "MinistralForCausalLM", "MistralForCausalLM"),
    Family.EXPERTS: ("Qwen2MoeForCausalLM", "Qwen3MoeForCausalLM"),
    Family.DELTA: (
        "Qwen3NextForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForConditionalGeneration",
    ),
    Family.MAMBA: ("GraniteMoeHybridForCausalLM",),
    Family.LATENT: ("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM"),
    Family.SPARSE: ("DeepseekV32ForCausalLM",),
    Family.VISION: ("Qwen2_5_VLForConditionalGeneration", "Qwen3VLForConditionalGeneration"),
    Family.EMBEDDING: ("BertModel", "XLMRobertaModel", "Qwen3Model"),
    Family.RERANKING: (
        "BertForSequenceClassification",
        "XLMRobertaForSequenceClassification",
        "Qwen3ForSequenceClassification",
    ),
}
SUPPORTED = [name for names in ARCHITECTURES.values() for name in names]
