"""Checks --speculative-config: each key is honoured, ignored with a warning, or refused by name."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ascend_overlay.blockers import Blocker, Blockers, blockers_of
from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.spec_decode.drafter import drafter_class, served_methods
from ascend_overlay.runner.spec_decode.lookup import LookupDrafter

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_FLAG = "--speculative-config"
_WITHOUT_DRAFTS = dict.fromkeys([_FLAG, "--spec-method", "--spec-model", "--spec-tokens"])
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
    found = Blockers(() if method is None else _method_blockers(method))
    found += _conflicts(arguments, arguments, arguments, arguments.runner == "pooling")
    for key, value in keys.items():
        if key not in _HONOURED | _IGNORED.keys() and value not in (None, False, _NEUTRAL.get(key)):
            why = f"{_FLAG}: {key}={value!r} is not supported yet."
            found.append(Blocker(_FLAG, why, "Leave it out.", {f"{_FLAG}.{key}": None}))
    found.refuse_if_any()
    if keys:
        arguments.speculative_config = {key: x for key, x in keys.items() if key in _HONOURED}
    is_lookup = method is not None and issubclass(drafter_class(method), LookupDrafter)
    if is_lookup and arguments.async_scheduling is None:
        # The card has nothing to do meanwhile, and every decode would be padded with drafts.
        arguments.async_scheduling = False
    for key in sorted(keys.keys() & _IGNORED.keys()):
        yield f"{_FLAG}: {key} is ignored, as {_IGNORED[key]}."


def check_speculation(config: "VllmConfig", device: Device, found: Blockers) -> None:
    """Add every reason why a resolved config cannot be served with drafts."""
    method, model = config.speculative_config.method, config.model_config
    # A speculators checkpoint brings its own settings, which `check_arguments` has not seen.
    found += _conflicts(config, config.parallel_config, model, model.runner_type != "generate")
    cache = config.cache_config
    has_checkpoints = model.is_hybrid and cache.enable_prefix_caching
    if has_checkpoints and config.num_speculative_tokens >= cache.block_size:
        why = (
            f"{_FLAG}: with recurrent layers and prefix caching, num_speculative_tokens must be "
            f"below --block-size, which is {cache.block_size}."
        )
        found.append(Blocker(_FLAG, why, "Lower it, or raise the block size."))
    if unserved := list(_method_blockers(method)):
        found += unserved
        return
    for reason in drafter_class(method).refusals(config, device):
        found += blockers_of(OverlayError(reason), _FLAG, _WITHOUT_DRAFTS)


def _conflicts(
    engine: "VllmConfig | EngineArgs",
    parallel: "ParallelConfig | EngineArgs",
    model: "ModelConfig | EngineArgs",
    is_pooling: bool,
) -> Iterator[Blocker]:
    conflicts = {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "a pooling model": is_pooling,
        "--watermark-config": engine.watermark_config,
        "--enable-trace-replay": model.enable_trace_replay,
        "--return-sampling-mask": model.return_sampling_mask,
    }
    for name in (name for name, is_used in conflicts.items() if is_used):
        why = f"{_FLAG} is not supported yet with {name}."
        yield Blocker(_FLAG, why, "Start without one of them.", _WITHOUT_DRAFTS)


def _resolved(method: str | None, model: str | None) -> str | None:
    """Return the name that vLLM will give a method, or None if a checkpoint is to tell."""
    if (method or model) in ("ngram", "[ngram]"):
        return "ngram"
    return "mtp" if method and method.endswith("_mtp") else method


def _method_blockers(method: str) -> Iterator[Blocker]:
    if method not in (served := served_methods()):
        why = f"{_FLAG}: method {method} is not supported yet."
        yield Blocker(_FLAG, why, f"Use one of {', '.join(served)}.", _WITHOUT_DRAFTS)
