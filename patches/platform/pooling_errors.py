from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _return_errors(original: Callable[..., Any]) -> Callable[..., Any]:
    def process_outputs(self: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any) -> Any:
        errors = {}
        for output in engine_core_outputs:
            state = output.error and self.request_states.get(output.request_id)
            if state:
                errors[state.external_req_id] = output.error
            if state and state.detokenizer is None:
                import torch

                output.pooling_output = torch.empty(0)  # vLLM knows a pooling request by it
        processed = original(self, engine_core_outputs, *args, **kwargs)
        for result in processed.request_outputs if errors else ():
            if result.request_id in errors:
                result.error = errors[result.request_id]
        return processed

    return process_outputs


def _probe() -> Evidence:
    import inspect

    from vllm import PoolingParams
    from vllm.outputs import RequestError
    from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
    from vllm.v1.engine.output_processor import OutputProcessor

    unused = ("mm_features", "sampling_params", "lora_request", "cache_salt", "data_parallel_rank")
    request = EngineCoreRequest(
        request_id="probe",
        external_req_id="probe",
        prompt_token_ids=[1],
        pooling_params=PoolingParams(task="embed"),
        arrival_time=0.0,
        **dict.fromkeys(unused),
    )
    takes = inspect.signature(OutputProcessor).parameters
    stats = "log_stats" if "log_stats" in takes else "collect_stats"  # renamed in 0.35.0
    processor = OutputProcessor(None, **{stats: False})
    processor.add_request(request, None)
    error = RequestError("probe", "it failed")
    failed = EngineCoreOutput("probe", [], finish_reason=FinishReason.ERROR, error=error)
    try:
        (result,) = processor.process_outputs([failed]).request_outputs
    except AssertionError:
        return Evidence(True, "a failed pooling request trips an assertion in the front end")
    return Evidence(result.error is None, f"the output's error is {result.error}")


PATCH = Patch(
    id="pooling-errors",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.v1.engine.output_processor:OutputProcessor.process_outputs": _return_errors},
    versions=">=0.34.0",
    reason=(
        "With the LLM class, a pooling request that fails in the engine raises an AssertionError, "
        "and the outputs of the other requests in its step are lost. A failed generation request "
        "gives no reason. The patch puts that in the output's `error`."
    ),
    remove_when="vLLM returns a failed request's error in its output.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 passes it on only in the server."),
    probe=_probe,
)
