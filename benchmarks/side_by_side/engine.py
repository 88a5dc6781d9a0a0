"""Steps one engine and times it. This runs in each side's own process, the same for both."""

import cProfile
import io
import json
import pstats
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tests.real_torch_npu.cann import Counts, switch_on, take_counts, take_notes

# Qwen3-0.6B's depth and vocabulary. Widths cost the host nothing.
MODEL = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "vocab_size": 151936,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
}
DTYPES = {"310p": "float16", "a2": "bfloat16"}
MAX_MODEL_LEN = 4096
BATCHES = (1, 32, 128)
PROMPT_TOKENS = 128
PREFILL_TOKENS = 2048
_FILTERS = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
SAMPLING = {
    "greedy": {"temperature": 0},
    "filtered": _FILTERS,
    "penalised": _FILTERS | {"repetition_penalty": 1.05},
}
_BLOCK_SIZE = 128  # and the most new tokens, so that a request holds two blocks
_FILLING_STEPS = 16  # enough for the prompts of the largest batch


class Step(NamedTuple):
    """Holds the CPU time of the scheduler and the worker, and what they gave the card."""

    seconds: float
    counts: Counts


class Engine:
    """Holds vLLM's engine, with its core and its worker in this process."""

    def __init__(self, shims: ModuleType, chip: str, mode: str, max_model_len: int) -> None:
        from vllm import LLM

        switch_on("skips_card_copies")
        self.warnings: list[str] = []
        with tempfile.TemporaryDirectory() as folder, shims.starting(self.warnings):
            Path(folder, "config.json").write_text(json.dumps(MODEL | {"dtype": DTYPES[chip]}))
            self._engine = LLM(
                folder,
                load_format="dummy",
                skip_tokenizer_init=True,
                dtype=DTYPES[chip],
                enforce_eager=mode == "eager",
                max_model_len=max_model_len,
                max_num_seqs=max(BATCHES),
                max_num_batched_tokens=PREFILL_TOKENS,
                block_size=_BLOCK_SIZE,
                num_gpu_blocks_override=max(2 * max(BATCHES), max_model_len // _BLOCK_SIZE) + 64,
                **shims.OPTIONS,
            ).llm_engine
        self._random = random.Random(0)
        self._requests: list[str] = []
        self._core_seconds = 0.0
        self._profile: cProfile.Profile | None = None
        self._step_core = self._engine.engine_core.get_output
        self._engine.engine_core.get_output = self._time_core

    def describe(self) -> str:
        """Return the settings that the side chose for itself."""
        asynchronous = self._engine.vllm_config.scheduler_config.async_scheduling
        return "; ".join(["asynchronous" if asynchronous else "synchronous", *self.warnings])

    def begin_decoding(self, sampling: str, batch: int) -> None:
        """Replace the requests, and step until each has had a token."""
        self._replace_requests(batch, PROMPT_TOKENS, _BLOCK_SIZE, SAMPLING[sampling])
        decoding: set[str] = set()
        for _ in range(_FILLING_STEPS):
            decoding.update(output.request_id for output in self._step())
        if len(decoding) < batch:
            raise RuntimeError(f"Only {len(decoding)} of {batch} requests have begun to decode.")

    def decode(self, count: int) -> list[Step]:
        """Time so many steps, after one that warms the processor's caches."""
        return [self._measure(steps=1) for _ in range(count + 1)][1:]

    def prefill(self, count: int) -> list[Step]:
        """Time so many long prompts, each to its one token, after one more."""
        measured = []
        for _ in range(count + 1):
            self._replace_requests(1, PREFILL_TOKENS, 1, SAMPLING["greedy"])
            measured.append(self._measure(steps=None))
        return measured[1:]

    def profile(self, method: str, count: int) -> str:
        """Return where `decode` or `prefill` spends its time, and its last calls of CANN."""
        self._profile = cProfile.Profile()
        getattr(self, method)(count - 1)
        calls = Counter(name for name, _ in take_notes())
        statistics = pstats.Stats(self._profile, stream=(text := io.StringIO()))
        self._profile = None
        for order in "cumulative", "tottime":
            statistics.sort_stats(order).print_stats(45)
        return f"{text.getvalue()}That was {count} steps. The last one's calls: {dict(calls)}"

    def _replace_requests(
        self, count: int, length: int, new_tokens: int, sampling: dict[str, Any]
    ) -> None:
        from vllm import SamplingParams

        self._engine.abort_request(self._requests)
        for _ in range(3):  # an asynchronous engine has steps under way
            self._engine.step()
        self._requests = [str(self._random.random()) for _ in range(count)]
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)
        for name in self._requests:
            prompt = self._random.choices(range(MODEL["vocab_size"]), k=length)
            self._engine.add_request(name, {"prompt_token_ids": prompt}, params)

    def _measure(self, steps: int | None) -> Step:
        """Time one step, or with None all that remain.

        Every thread counts. The front end does not, as a server has it in another process.
        """
        take_counts(), take_notes()
        self._core_seconds = 0.0
        process, thread = time.process_time(), time.thread_time()
        if steps and len(outputs := self._step()) != len(self._requests):
            raise RuntimeError(f"{len(outputs)} of {len(self._requests)} requests got a token.")
        while not steps and self._engine.has_unfinished_requests():
            self._step()
        front_end = time.thread_time() - thread - self._core_seconds
        return Step(time.process_time() - process - front_end, take_counts())

    def _step(self) -> list[Any]:
        outputs = self._engine.step()
        for output in outputs:
            if (reason := output.outputs[0].finish_reason) not in (None, "length"):
                raise RuntimeError(f"A request ended with {reason}.")
        return outputs

    def _time_core(self) -> Any:
        began = time.thread_time()
        output = self._profile.runcall(self._step_core) if self._profile else self._step_core()
        self._core_seconds += time.thread_time() - began
        return output
