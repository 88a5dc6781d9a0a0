"""Holds the two tasks of `verify`, each of which runs an engine in a process of its own.

The engine is stepped by hand, so the same requests make the same batches on both sides. A task
yields sentences of progress, and dicts of results.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.executor import Executor

from ascend_overlay.checks.child import describe
from ascend_overlay.devices.cpu.memory import host_memory
from ascend_overlay.devices.selection import current_selection
from ascend_overlay.errors import OverlayError
from ascend_overlay.refusal_relay import receiving
from ascend_overlay.runner.memory import gib
from ascend_overlay.verify import arguments
from ascend_overlay.verify.arguments import HostSettings
from ascend_overlay.verify.requests import (
    MIN_CONTEXT,
    TEXT,
    FixedRequest,
    fixed_requests,
    random_text,
)
from ascend_overlay.verify.worker import Pass, WorkerFacts

Message = str | dict[str, object]

_PROCESS_BYTES = 2**30  # that a worker on the host needs beside its weights


def on_card(
    words: list[str], reference: str | None, context: int, folder: str
) -> Iterator[Message]:
    """Run the requests as a server would, and again eagerly while recording every layer."""
    selection = current_selection()
    yield {"device": selection.choice, "description": selection.label}
    args, left_out = arguments.read_arguments(words)
    model = arguments.with_reference(args, None).create_model_config()
    _check_model(model, args, reference)
    context = min(context, model.max_model_len - 1)
    # Less than the longest prompt, which is then prefilled in chunks.
    args.max_num_batched_tokens = min(args.max_num_batched_tokens or context, context * 3 // 4)
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if getattr(config.quant_config, "is_compressed", False) and not reference:
        raise OverlayError(
            f"{model.model} is W8A8SC, which the host cannot decode. Name the W8A8S export that "
            "it was compressed from: ascend-overlay verify --reference FOLDER -- vllm serve ..."
        )
    if model.is_multimodal_model:
        left_out.append("Images, video and audio: only the language model ran, on text.")
    text = _tokenized(model)
    requests = fixed_requests(text or random_text(model.get_vocab_size(), context), context)
    dtype = str(model.dtype).removeprefix("torch.")
    yield {
        "architecture": model.architectures[0],
        "dtype": dtype,
        "quantized": bool(model.quantization),
        "context": context,
        "input": "text" if text else "random tokens",
        "left_out": left_out,
    }
    yield f"Starting the model on {selection.label}"
    with _started(config) as engine:
        facts: list[WorkerFacts] = engine.collective_rpc("facts")
        yield {
            "kernels": _kernels(facts),
            "warnings": sorted({x for f in facts for x in f.warnings}),
        }
        settings = HostSettings(
            dtype=host_dtype(facts, dtype, host_memory().free),
            max_model_len=arguments.host_model_len(config.model_config, context),
            step_tokens=args.max_num_batched_tokens,
            use_mla=model.use_mla,
        )
        yield from _run(engine, Pass.SERVED, requests, folder, "Running it as a server would")
        yield from _run(engine, Pass.RECORDED, requests, folder, "Recording each layer")
    yield {"host_dtype": settings.dtype, "for_host": [settings, requests]}


def on_host(
    words: list[str],
    reference: str | None,
    for_host: tuple[tuple[str, int, int, bool], list[tuple[list[int], int]]],
    folder: str,
) -> Iterator[Message]:
    """Run the requests alone, and again from the card's tensors."""
    settings, requests = HostSettings(*for_host[0]), [FixedRequest(*x) for x in for_host[1]]
    if not settings.use_mla:  # so that both sides have the same modules
        os.environ["VLLM_MLA_DISABLE"] = "1"
    args = arguments.with_reference(arguments.read_arguments(words)[0], reference)
    arguments.fit_to_host(args, settings)
    yield f"Starting the model on the host, in {settings.dtype}"
    with _started(args.create_engine_config(UsageContext.OPENAI_API_SERVER)) as engine:
        yield from _run(engine, Pass.REFERENCE, requests, folder, "Comparing logprobs")
        yield from _run(engine, Pass.COMPARED, requests, folder, "Comparing each layer")
        by_worker = engine.collective_rpc("errors")
    yield {"errors": [[x for each in kind for x in each] for kind in zip(*by_worker, strict=True)]}


def host_dtype(facts: Sequence[WorkerFacts], card_dtype: str, free_bytes: int) -> str:
    """Return float32 if the host has room for it, and else the card's dtype. Or refuse."""
    needed = sum(each.weight_bytes + _PROCESS_BYTES for each in facts)
    if needed > free_bytes:
        raise OverlayError(
            f"The host needs about {gib(needed)} to run this model, and has {gib(free_bytes)} "
            "free. Free some, raise the container's limit, or verify a smaller model of the family."
        )
    if card_dtype == "float16" and any(each.rescales_in_float16 for each in facts):
        return card_dtype  # in float32 the layers' results would have another scale
    widened = needed + sum(each.narrow_bytes for each in facts)
    return "float32" if widened <= free_bytes else card_dtype


def _check_model(model: ModelConfig, args: AsyncEngineArgs, reference: str | None) -> None:
    if model.runner_type != "generate":
        raise OverlayError(
            f"{model.model} is served as a pooling model, which has no logprobs to compare. "
            "`ascend-overlay selftest` checks its kernels."
        )
    if model.max_model_len <= MIN_CONTEXT:
        raise OverlayError(f"verify needs a --max-model-len above {MIN_CONTEXT}. Raise it.")
    if not reference:
        return
    try:
        other = arguments.with_reference(args, reference).create_model_config()
    except Exception as error:  # of the hub, of JSON, or of vLLM's checks
        raise OverlayError(f"--reference {reference} cannot be read: {describe(error)}") from None
    if _outline(other) != _outline(model):
        raise OverlayError(
            f"--reference is {_outline(other)}, and the model is {_outline(model)}. Name another "
            "checkpoint of the same model."
        )


def _outline(model: ModelConfig) -> str:
    return (
        f"a {model.architectures[0]} with {model.get_total_num_hidden_layers()} layers of width "
        f"{model.get_hidden_size()} and {model.get_vocab_size()} tokens"
    )


def _tokenized(model: ModelConfig) -> list[int]:
    """Return the text's tokens, or none if the model is served without a tokenizer."""
    tokenizer = cached_tokenizer_from_config(model)
    return list(tokenizer.encode(TEXT)) if tokenizer else []


def _kernels(facts: Sequence[WorkerFacts]) -> dict[str, list[str]]:
    kernels: dict[str, set[str]] = {}
    for role, names in (pair for each in facts for pair in each.kernels.items()):
        kernels.setdefault(role, set()).update(names.split("|"))
    return {role: sorted(names) for role, names in kernels.items()}


@contextmanager
def _started(config: VllmConfig) -> Iterator[LLMEngine]:
    with receiving():
        try:
            engine = LLMEngine(config, Executor.get_class(config), log_stats=False)
        except OverlayError:
            raise
        except (Exception, SystemExit) as error:  # as which a worker's refusal arrives
            raise RuntimeError(f"vLLM did not start ({describe(error)})") from None
    try:
        yield engine
    finally:
        engine.engine_core.shutdown()


def _run(
    engine: LLMEngine, kind: Pass, requests: list[FixedRequest], folder: str, title: str
) -> Iterator[str]:
    yield title
    engine.collective_rpc("begin_pass", args=(kind, requests, Path(folder)))
    for number, (tokens, prompt_len) in enumerate(requests):
        options = SamplingParams(
            temperature=0, max_tokens=len(tokens) - prompt_len, ignore_eos=True, detokenize=False
        )
        engine.add_request(str(number), {"prompt_token_ids": tokens[:prompt_len]}, options)
    step = 0
    while engine.has_unfinished_requests():
        engine.step()
        yield f"{title}: step {(step := step + 1)}"
