"""Decode speed through `vllm serve` on the host, beside transformers' `generate`.

Both sides are timed from the moment that every request has its first token, so prefill is left
out. They take turns, so that a change in the machine's load meets both.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from tests.support.models import SMOLLM2, random_prompts
from tests.support.processes import LOOPBACK_ONLY, overlay_on
from tests.support.server import Server, serve

PROMPT_TOKENS = 128
NEW_TOKENS = 32


def overlay_speed(server: Server, prompts: list[list[int]]) -> float:
    options = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True}
    response = server.post("completions", prompt=prompts, stream=True, **options)
    response.raise_for_status()
    waiting, tokens, start = set(range(len(prompts))), 0, 0.0
    for line in response.iter_lines(chunk_size=None):
        if line.startswith(b"data: {"):
            (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
            if waiting:
                waiting.discard(choice["index"])
                start = time.perf_counter()
            else:
                tokens += len(choice["token_ids"])
    return tokens / (time.perf_counter() - start)


def transformers_speed(model: PreTrainedModel, prompts: list[list[int]]) -> float:
    times = []

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    inputs = torch.tensor(prompts)
    model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        logits_processor=[note_time],
    )
    return len(prompts) * (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    os.environ.update(LOOPBACK_ONLY)
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.float32, local_files_only=True
    )
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("vllm", "transformers"))
    print(f"{SMOLLM2}, float32, {torch.get_num_threads()} threads, {versions}")
    print(f"{PROMPT_TOKENS} tokens in, {NEW_TOKENS} out; tokens a second, median of the rounds")
    print("batch  overlay  transformers  ratio (lowest to highest)")
    flags = "--dtype=float32", "--max-model-len=512", "--no-enable-prefix-caching"
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(SMOLLM2, *flags, env=overlay_on("cpu"), folder=Path(folder)) as server,
    ):
        for batch in arguments.batches:
            prompts = random_prompts([PROMPT_TOKENS] * batch, seed=batch)
            _warm_up, *rounds = [
                (overlay_speed(server, prompts), transformers_speed(model, prompts))
                for _ in range(arguments.rounds + 1)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            ratios = [first / second for first, second in rounds]
            print(
                f"{batch:5}  {ours:7.1f}  {theirs:12.1f}  "
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
