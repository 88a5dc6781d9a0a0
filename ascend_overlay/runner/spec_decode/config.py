"""Checks --speculative-config: each key is honoured, ignored with a warning, or refused by name."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.spec_decode.drafter import drafter_class, served_methods
from ascend_overlay.runner.spec_decode.lookup import LookupDrafter

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_FLAG = "--speculative-config"
_HONOURED = {
    "code_revision",
    "draft_load_config",
    "dspark_draft_topk",
    "enforce_eager",
    "max_model_len",
    "method",
    "model",
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",  # vLLM refuses it for a method that drafts one token at a time
    "prompt_lookup_max",
    "prompt_lookup_min",
    "quantization",
    "revision",
    "subfolder",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_max_tree_depth",
    "tensor_parallel_size",  # vLLM refuses it, and names the right key
}
# None of these changes the text. Each has the reason why it does nothing here.
_IGNORED = {
    "attention_backend": "the device's own kernels attend",
    "disable_padded_drafter_batch": "the drafter always knows the true lengths",
    "draft_enable_eplb": "experts are not rebalanced",
    "draft_sample_method": "drafts are always greedy, which leaves the distribution as it is",
    "draft_tensor_parallel_size": "the draft is always divided as the target is",
    "index_share_for_mtp_iteration": "each pass selects its own tokens",
    "moe_backend": "the device's own kernels run the experts",
    "suffix_decoding_max_spec_factor": "vLLM has deprecated it",
    "suffix_decoding_min_token_prob": "vLLM has deprecated it",
    "use_local_argmax_reduction": "the draft's logits are always gathered",
}
# Any other key is refused, unless it is unset or has this value.
_NEUTRAL = {"rejection_sample_method": "standard", "kv_cache_dtype": "auto"}


def check_arguments(arguments: "EngineArgs") -> Iterator[str]:
    """Refuse keys before vLLM resolves them. Remove those that are ignored, and yield warnings."""
    given = (arguments.speculative_config or {}).items()
    keys = {key.replace("-", "_"): value for key, value in given}
    method = _resolved(
        keys.get("method") or arguments.spec_method, keys.get("model") or arguments.spec_model
    )
    refused = [] if method is None else list(_method_refusals(method))
    refused += [
        f"{_FLAG}: {key}={value!r} is not supported yet. Leave it out."
        for key, value in keys.items()
        if key not in _HONOURED | _IGNORED.keys() and value not in (None, False, _NEUTRAL.get(key))
    ]
    if refused:
        raise OverlayError(" ".join(refused))
    if keys:
        arguments.speculative_config = {key: x for key, x in keys.items() if key in _HONOURED}
    is_lookup = method is not None and issubclass(drafter_class(method), LookupDrafter)
    if is_lookup and arguments.async_scheduling is None:
        # The card has nothing to do meanwhile, and every decode would be padded with drafts.
        arguments.async_scheduling = False
    for key in sorted(keys.keys() & _IGNORED.keys()):
        yield f"{_FLAG}: {key} is ignored, as {_IGNORED[key]}."


def check_speculation(config: "VllmConfig", device: Device) -> None:
    """Refuse, with every reason, a resolved config that cannot be served with drafts."""
    method, model = config.speculative_config.method, config.model_config
    conflicts = {
        "--pipeline-parallel-size": config.parallel_config.pipeline_parallel_size > 1,
        "a pooling model": model.runner_type != "generate",
        "--watermark-config": config.watermark_config,
        "--enable-trace-replay": model.enable_trace_replay,
        "--return-sampling-mask": model.return_sampling_mask,
    }
    refused = [
        f"{_FLAG} is not supported yet with {name}. Start without one of them."
        for name, is_used in conflicts.items()
        if is_used
    ]
    cache = config.cache_config
    has_checkpoints = model.is_hybrid and cache.enable_prefix_caching
    if has_checkpoints and config.num_speculative_tokens >= cache.block_size:
        refused.append(
            f"{_FLAG}: with recurrent layers and prefix caching, num_speculative_tokens must be "
            f"below --block-size, which is {cache.block_size}."
        )
    refused += list(_method_refusals(method)) or drafter_class(method).refusals(config, device)
    if refused:
        raise OverlayError(" ".join(refused))


def _resolved(method: str | None, model: str | None) -> str | None:
    """Return the name that vLLM will give a method, or None if a checkpoint is to tell."""
    if (method or model) in ("ngram", "[ngram]"):
        return "ngram"
    return "mtp" if method and method.endswith("_mtp") else method


def _method_refusals(method: str) -> Iterator[str]:
    if method not in (served := served_methods()):
        yield f"{_FLAG}: method {method} is not supported yet. Use one of {', '.join(served)}."
