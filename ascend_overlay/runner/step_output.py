"""Completes a step's output, once the card's results have reached the host."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.runner.sample.report import SamplingResult
from ascend_overlay.runner.sample.request_failures import (
    Failure,
    report_failures,
    report_non_finite,
)


@dataclass
class StepResults:
    """Gathers what a step adds to vLLM's output."""

    batch: InputBatch  # whose tensors are vLLM's buffers, which the next step overwrites
    block_tables: list[tuple[Tensor, int]] = field(default_factory=list)  # with their block sizes
    from_card: Callable[[], SamplingResult] | None = None  # waits, on any thread
    non_finite: set[str] = field(default_factory=set)  # request ids
    failures: dict[str, Failure] = field(default_factory=dict)  # by request id


class StepOutput(AsyncModelRunnerOutput):
    """Holds vLLM's output, which has placeholders for the tokens that the card samples.

    vLLM calls `get_output` after it has launched the next step, and perhaps on another thread.
    """

    def __init__(self, output: ModelRunnerOutput, results: StepResults) -> None:
        self._output = output
        self._results = results

    def get_output(self) -> ModelRunnerOutput:
        """Wait for this step alone. Flag the requests that the scheduler must fail."""
        output, results = self._output, self._results
        non_finite, failures = results.non_finite, results.failures
        if results.from_card:
            sampled = results.from_card()
            rows = zip(sampled.tokens.tolist(), output.sampled_token_ids, strict=True)
            output.sampled_token_ids = [tokens if held else [] for tokens, held in rows]
            if sampled.logprobs is not None:
                output.logprobs = sampled.logprobs.tolists()
            non_finite, failures = non_finite | sampled.non_finite, failures | sampled.failures
        if non_finite:
            report_non_finite(output, non_finite, results.batch, results.block_tables)
        report_failures(output, failures)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.kv_connector_output
