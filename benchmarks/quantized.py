"""SmolLM2 beside its W8A8 export by the real msmodelslim: perplexity, and memory while loading."""

import math
import os
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from benchmarks.engines import device_parser
from tests.support import offline
from tests.support.models import SMOLLM2
from tests.support.modelslim import command_line, linear_step, run_tool
from tests.support.processes import LOOPBACK_ONLY, child, overlay_on

PASSAGES, TOKENS = 16, 256
QUESTIONS = "What is the capital of France?", "Name three primary colours."
# The inputs of down_proj have outliers that no fixed range holds.
RECIPE = [linear_step("W8A8", exclude=["*.down_proj"]), linear_step("W8A8_DYNAMIC", "*.down_proj")]
VARIABLES = {
    "OMP_WAIT_POLICY": "PASSIVE",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for `in_worker`
}
OPTIONS = {
    "max_model_len": 2 * TOKENS,
    "kv_cache_memory_bytes": 2**28,
    "worker_cls": "benchmarks.measuring_worker.MeasuringWorker",
}


def passages(tokenizer: PreTrainedTokenizerBase) -> list[list[int]]:
    """The openings of Python's own help topics."""
    texts = sorted({" ".join(text.split()[:TOKENS]) for text in topics.values()})
    encoded = tokenizer(texts).input_ids
    return [tokens[:TOKENS] for tokens in encoded if len(tokens) >= TOKENS]


def as_chat(tokenizer: PreTrainedTokenizerBase, text: str) -> str:
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def export(tokenizer: PreTrainedTokenizerBase, texts: list[str], folder: Path) -> Path:
    floats = folder / "floats"
    floats.mkdir()
    patterns = ["*.json", "*.txt", "model.safetensors"]
    snapshot = Path(snapshot_download(SMOLLM2, allow_patterns=patterns, local_files_only=True))
    for file in filter(Path.is_file, snapshot.iterdir()):  # the tool follows no links
        (floats / file.name).write_bytes(file.read_bytes())
    chats = [as_chat(tokenizer, text) for text in texts]
    run_tool(command_line(floats, folder / "w8a8", "default", RECIPE, chats))
    return folder / "w8a8"


def loading_memory(worker: Any) -> tuple[float, float]:
    return worker.held_mib, worker.peak_mib


def measure(
    call: Callable[..., Any], tokenizer: PreTrainedTokenizerBase, scored: list[list[int]]
) -> str:
    held, peak = call(offline.in_worker, loading_memory)
    answers = call(offline.generate, scored, 1, prompt_logprobs=0)
    perplexity = math.exp(-mean(value for answer in answers for value in answer.prompt_logprobs))
    questions = [tokenizer(as_chat(tokenizer, text)).input_ids for text in QUESTIONS]
    replies = [tokenizer.decode(reply.tokens) for reply in call(offline.generate, questions, 12)]
    return f"perplexity {perplexity:.1f}; keeps {held:.0f} MiB, peaks at {peak:.0f}; {replies}"


def main() -> None:
    parser = device_parser(__doc__)
    parser.set_defaults(device="cpu")
    device = parser.parse_args().device
    os.environ.update(LOOPBACK_ONLY)
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2, local_files_only=True)
    found = passages(tokenizer)
    scored, calibrating = found[0::2][:PASSAGES], found[1::2][:8]
    print(f"{SMOLLM2}, vllm {metadata.version('vllm')}, {len(scored)} passages of {TOKENS} tokens")
    with tempfile.TemporaryDirectory() as folder:
        texts = [tokenizer.decode(tokens[: TOKENS // 4]) for tokens in calibrating]
        quantized = export(tokenizer, texts, Path(folder))
        with child(overlay_on(device, **VARIABLES)) as call:
            for name, model in ("float", SMOLLM2), ("W8A8", quantized):
                with offline.engine(call, model, **OPTIONS):
                    print(f"{device}, {name}: {measure(call, tokenizer, scored)}")


if __name__ == "__main__":
    main()
