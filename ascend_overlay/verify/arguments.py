"""Turns a `vllm serve` line into the arguments of the card's engine and of the host's."""

import dataclasses
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import NamedTuple

from vllm.config import ModelConfig
from vllm.engine.arg_utils import AsyncEngineArgs

from ascend_overlay.blockers import Refusal
from ascend_overlay.errors import OverlayError
from ascend_overlay.plan.parsing import serve_parser

_WORKER = "ascend_overlay.verify.worker.VerifyingWorker"
# What the report says was left out, and the beginnings of the names of its arguments.
_LEFT_OUT = {
    "Speculative decoding: only the target model ran.": ("speculative_config", "spec_"),
    "The KV connector: nothing was transferred.": ("kv_transfer_config",),
    "LoRA: only the base model ran.": ("enable_lora", "default_mm_loras"),
    "Data parallelism: one engine ran, and exchanged no tokens with others.": ("data_parallel_",),
    "The executor: the workers were local processes.": ("distributed_executor_backend",),
    "Your own worker, scheduler or logits processors.": (
        *("worker_cls", "worker_extension_cls", "scheduler_cls", "logits_processors"),
    ),
}
# These would connect to other hosts, or divide the requests differently on the two sides.
_UNUSED = (
    *("kv_events_config", "otlp_traces_endpoint", "collect_detailed_traces", "reasoning_"),
    *("structured_outputs_config", "prefix_match_unit", "mamba_cache_mode", "mamba_block_size"),
    *("long_prefill_token_threshold", "max_num_scheduled_tokens"),
)
_OF_THE_CARD = (
    *("block_size", "gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"),
    *("device_ids", "profiler_config", "numa_bind"),
)
_OF_THE_CHECKPOINT = ("revision", "load_format", "quantization", "hf_config_path", "tokenizer")
_MAX_REQUESTS = 4


class HostSettings(NamedTuple):
    """Holds what the host must know of the card's engine."""

    dtype: str
    max_model_len: int
    step_tokens: int
    use_mla: bool


def read_arguments(words: Sequence[str]) -> tuple[AsyncEngineArgs, list[str]]:
    """Return what both engines have in common, and a sentence for each thing that is left out."""
    parsed, rejected = serve_parser().parse(words)
    if rejected:
        raise Refusal.of(*rejected)
    args = AsyncEngineArgs.from_cli_args(parsed)
    if args.load_format == "dummy":
        raise OverlayError("--load-format dummy gives each side other weights. Leave it out.")
    left_out = [what for what, names in _LEFT_OUT.items() if _reset(args, names)]
    if args.nnodes > 1:
        raise OverlayError(
            "verify runs on one host. Leave --nnodes out, and give parallel sizes that fit this "
            "host's cards."
        )
    _reset(args, _UNUSED)
    args.worker_cls = _WORKER
    args.enable_prefix_caching = args.async_scheduling = False
    args.enable_chunked_prefill = args.language_model_only = True
    args.max_num_seqs = min(args.max_num_seqs or _MAX_REQUESTS, _MAX_REQUESTS)
    return args, left_out


def with_reference(args: AsyncEngineArgs, reference: str | None) -> AsyncEngineArgs:
    """Return a copy of the arguments, which loads the reference if there is one."""
    args = deepcopy(args)
    if reference:
        _reset(args, _OF_THE_CHECKPOINT)
        args.model = reference
    return args


def fit_to_host(args: AsyncEngineArgs, settings: HostSettings) -> None:
    _reset(args, _OF_THE_CARD)
    args.dtype, args.max_model_len = settings.dtype, settings.max_model_len
    args.max_num_batched_tokens = settings.step_tokens
    args.enforce_eager = args.skip_tokenizer_init = True


def host_model_len(model: ModelConfig, context: int) -> int:
    """Return the least length that gives the card's answers, so that the host's cache is small."""
    text = model.hf_text_config
    rope = getattr(text, "rope_parameters", None) or {}
    # LongRoPE takes other factors for every position once the length is above the original one.
    original = rope.get("original_max_position_embeddings", 0)
    wanted = max(context, original if rope.get("rope_type") == "longrope" else 0) + 1
    return int(min(model.max_model_len, wanted))


def _reset(args: AsyncEngineArgs, beginnings: Iterable[str]) -> bool:
    """Give some arguments their defaults, and return whether any had another value."""
    was_set = False
    for field in dataclasses.fields(args):
        if field.name.startswith(tuple(beginnings)):
            make = field.default_factory
            default = field.default if make is dataclasses.MISSING else make()
            was_set |= getattr(args, field.name) not in (default, None)
            setattr(args, field.name, default)
    return was_set
