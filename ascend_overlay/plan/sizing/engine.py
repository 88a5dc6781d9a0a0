"""Starts vLLM's engine for one command line, with one simulated worker for each pipeline stage."""

import gc
import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from ascend_overlay.activation import active_overlay
from ascend_overlay.blockers import Refusal
from ascend_overlay.errors import OverlayError
from ascend_overlay.plan import process
from ascend_overlay.plan.devices import Heads
from ascend_overlay.plan.parsing import serve_parser
from ascend_overlay.plan.sizing import weights
from ascend_overlay.plan.sizing.forks import Fault, Fork, ForkFailed, answers
from ascend_overlay.plan.sizing.result import DECODE_CONTEXT, Sizes, gib
from ascend_overlay.plan.sizing.worker import PlannedWorker, Stage, StageSizes
from ascend_overlay.simulator.settings import VISIBLE_CARDS

# These say where processes run and what they connect to, and change no size.
_PLACEMENT = (
    *("nnodes", "node_rank", "data_parallel_rank", "data_parallel_start_rank"),
    *("data_parallel_size_local", "data_parallel_address", "data_parallel_backend"),
    *("data_parallel_hybrid_lb", "data_parallel_external_lb", "distributed_executor_backend"),
    *("kv_transfer_config", "kv_events_config", "otlp_traces_endpoint", "collect_detailed_traces"),
)
_STEPS = 2  # the first admits the request


class Layout(NamedTuple):
    tensor: int = 1
    stages: int = 1
    heads: Heads = Heads()


@dataclass
class Attempt:
    """Holds how far start-up has come."""

    sizes: Sizes
    layout: Layout = Layout()  # noqa: RUF009
    fault: Fault | None = None
    is_about_size: bool = False  # a fault from here on is one that other parallel sizes may mend


def attempt(serve_args: Sequence[str], memory_bytes: int) -> Attempt:
    """Start an engine in a fork, and return what it found."""
    active_overlay().patcher.apply_all()
    gc.freeze()  # or each fork's collections would copy the pages of all that was imported
    with closing(Fork(partial(_attempt, serve_args, memory_bytes))) as fork:
        fork.send()
        try:
            found: Attempt = answers([fork])[0]
        except ForkFailed as error:
            return Attempt(Sizes(memory_bytes), fault=error.fault)
    return found


def _attempt(serve_args: Sequence[str], memory_bytes: int) -> Attempt:
    os.environ.pop(VISIBLE_CARDS, None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    torch.set_num_threads(1)
    process.is_planning = True
    weights.do_without_files()
    found = Attempt(Sizes(memory_bytes))
    with ExitStack() as stack:
        try:
            config = _configure(serve_args, found)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            stages = [
                stack.enter_context(closing(Fork(Stage(config, n, memory_bytes, folder).call)))
                for n in range(found.layout.stages)
            ]
            _start(config, _Stages(config, stages, found), found)
        except Exception as error:
            found.fault = Fault.of(error)
    return found


def _configure(serve_args: Sequence[str], found: Attempt) -> VllmConfig:
    """Return the config that the first engine of the server would get."""
    parsed, rejected = serve_parser().parse(serve_args)
    if rejected:
        raise Refusal.of(*rejected)
    args = AsyncEngineArgs.from_cli_args(parsed)
    for name in _PLACEMENT:
        setattr(args, name, getattr(AsyncEngineArgs, name))
    args.worker_cls = f"{PlannedWorker.__module__}.{PlannedWorker.__name__}"
    model = args.create_model_config()
    if not model.is_multimodal_model:  # whose largest input only its processor can make
        args.skip_tokenizer_init, args.reasoning_parser, args.reasoning_config = True, "", None
    found.layout = Layout(args.tensor_parallel_size, args.pipeline_parallel_size, Heads.of(model))
    config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if not config.model_config.quantization:
        config.load_config.load_format = "dummy"
    config.load_config.model_loader_extra_config = {}
    if config.parallel_config.data_parallel_size > 1:
        config.parallel_config.data_parallel_rank_local = 0
        if not config.model_config.is_moe:
            config.parallel_config.reconfigure_for_independent_dp_rank()
    return config


def _start(config: VllmConfig, executor: "_Stages", found: Attempt) -> None:
    peak = max(each.loading_bytes for each in executor.note_sizes())
    if peak > (memory := found.sizes.memory_bytes):
        found.is_about_size = True
        raise OverlayError(
            f"The model's weights take {gib(max(found.sizes.weight_bytes))} on a device, and "
            f"{gib(peak)} while they load. It has {gib(memory)}."
        )
    engine = EngineCore(config, lambda _: executor, False)
    tokens = config.cache_config.kv_cache_size_tokens
    found.sizes = replace(found.sizes, cache_tokens=tokens)
    context = min(DECODE_CONTEXT, config.model_config.max_model_len // 2)
    if config.model_config.runner_type == "generate" and context >= _STEPS:
        _decode(engine, context)
    executor.note_sizes()


def _decode(engine: EngineCore, context: int) -> None:
    """Run decode steps of a request that skips its prefill, as if a connector had loaded it."""
    engine.collective_rpc("count_step", args=(_STEPS,))
    options = SamplingParams(temperature=0, max_tokens=context, ignore_eos=True)
    prompt = [1] * (context - _STEPS + 1)
    request = Request("plan", prompt, options, None, block_hasher=engine.request_block_hasher)
    request.num_computed_tokens = len(prompt) - 1
    engine.scheduler.add_request(request)
    # A pipeline's request takes its next step only once the last has left every stage.
    for _ in range(_STEPS * (engine.batch_queue_size + 1)):
        if not engine.collective_rpc("has_counted")[-1]:
            engine.step_fn()


class _Stages(Executor):
    """Calls the first worker of each stage, and gives its answer for all the stage's workers."""

    def __init__(self, config: VllmConfig, stages: list[Fork], found: Attempt) -> None:
        self._stages, self._found = stages, found
        super().__init__(config)

    def _init_executor(self) -> None:
        from vllm.platforms import current_platform

        self.collective_rpc("start")
        current_platform.update_block_size_for_backend(self.vllm_config)

    def collective_rpc(
        self,
        method: str | Callable[..., object],
        timeout: float | None = None,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
        non_block: bool = False,
    ) -> Any:
        for stage in self._stages:
            stage.send(method, args, kwargs or {})
        return [each for each in answers(self._stages) for _ in range(self._found.layout.tensor)]

    def determine_available_memory(self) -> list[int]:
        self._found.is_about_size = True
        try:
            return super().determine_available_memory()
        except ForkFailed as error:
            self._found.is_about_size = "GiB" in error.fault.message
            raise

    def initialize_from_config(self, kv_cache_configs: Any) -> None:
        self._found.is_about_size = False
        super().initialize_from_config(kv_cache_configs)

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        return self._of_last_stage("execute_model", scheduler_output, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return self._of_last_stage("sample_tokens", grammar_output, non_block)

    def check_health(self) -> None:
        """Do nothing, as each call reports a worker that has died."""

    def shutdown(self) -> None:
        """Do nothing, as the forks end with the attempt."""

    def note_sizes(self) -> list[StageSizes]:
        """Add the workers' figures to the attempt, and return them."""
        devices: list[StageSizes] = self.collective_rpc("sizes")
        stages = devices[:: self._found.layout.tensor]
        kernels: dict[str, list[str]] = {}
        for role, names in (pair for stage in stages for pair in stage.kernels.items()):
            kernels[role] = list(dict.fromkeys(kernels.get(role, []) + names.split("|")))
        self._found.sizes = replace(
            self._found.sizes,
            weight_bytes=[each.weight_bytes for each in devices],
            kernels=kernels,
            graphs=min((stage.graphs for stage in stages), key=len),
            decode_step_bytes=sum(stage.step_bytes for stage in stages) or None,
            warnings=list(dict.fromkeys(x for stage in stages for x in stage.warnings)),
        )
        return stages

    def _of_last_stage(self, method: str, argument: object, non_block: bool) -> Any:
        done: Future[object] = Future()
        done.set_result(self.collective_rpc(method, args=(argument,))[-1])
        return done if non_block else done.result()
