"""Opens the device, loads the model, confirms its kernels, and sizes the cache."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn

import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import ShardedStateLoader
from vllm.model_executor.model_loader.weight_checksum import compute_tensor_digests
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.cpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from ascend_overlay import __version__
from ascend_overlay.activation import active_overlay
from ascend_overlay.devices.interface import Memory
from ascend_overlay.devices.selection import current_device, current_selection
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.errors import OverlayError
from ascend_overlay.live_metrics import WorkerReport
from ascend_overlay.logger import logger
from ascend_overlay.refusal_relay import sending
from ascend_overlay.runner import out_of_memory
from ascend_overlay.runner.config.defaults import check_same_as_driver
from ascend_overlay.runner.distributed.consensus import ending_start_up_on_fault
from ascend_overlay.runner.distributed.data_parallel import check_same_as_peers, least_of_engines
from ascend_overlay.runner.distributed.placement import claim_card, count_workers_on_host
from ascend_overlay.runner.kv_cache_config import share_for_alias
from ascend_overlay.runner.layers.plain_weights import PlainWeights
from ascend_overlay.runner.lora.catalog import Reading
from ascend_overlay.runner.memory import CacheRoom, MemoryFlags, cache_budget, describe_others, gib
from ascend_overlay.runner.metrics import worker_report
from ascend_overlay.runner.model_runner import OverlayModelRunner
from ascend_overlay.runner.out_of_memory import StepSize
from ascend_overlay.runner.profile_run import profile_memory
from ascend_overlay.runner.scheduler.non_finite import describe_non_finite
from ascend_overlay.runner.sleep.worker import SleepingWorker
from ascend_overlay.runner.spec_decode.runner import SpeculativeRunner
from ascend_overlay.runner.step_output import StepOutput


class OverlayWorker(SleepingWorker):
    """Replaces the parts of vLLM's GPU worker that assume CUDA."""

    model_runner: OverlayModelRunner
    _room: CacheRoom | None = None  # vLLM does not profile an encoder, which has no KV cache

    @sending()
    def init_device(self) -> None:
        device = current_device()
        check_same_as_driver(self.vllm_config, device)
        active_overlay().patcher.apply_all()
        if self.rank == 0:
            _log_start_up()
        device.open(claim_card(self.parallel_config, self.local_rank, device))
        self.device = device.torch_device
        logger.info("Worker %d runs on %s.", self.rank, self.device)
        # vLLM's communicator calls two collectives by their older names, in every step.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            # A lone worker has no collectives, so need not depend on the card's library for them.
            device.collective_backend if self.parallel_config.world_size_across_dp > 1 else "gloo",
        )
        check_same_as_peers(self.vllm_config)
        set_random_seed(self.model_config.seed)
        self._init_workspace_and_model_runner()

    def _make_model_runner(self) -> OverlayModelRunner:
        kind = SpeculativeRunner if self.vllm_config.speculative_config else OverlayModelRunner
        return kind(self.vllm_config, self._make_resolver())

    def _make_resolver(self) -> KernelResolver:
        return KernelResolver(current_device())

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()  # sleep drops the runner, and needs no pools

    @sending()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        threads = torch.get_num_threads()
        try:
            super().load_model(load_dummy_weights=load_dummy_weights)
        except torch.OutOfMemoryError as error:
            device, size = current_device(), out_of_memory.checkpoint_bytes(self.model_config)
            memory = device.memory()
            raise out_of_memory.weights_error(self.vllm_config, device, memory, size) from error
        # vLLM leaves one thread, as the host only feeds a GPU, and has logged that.
        if self.device.type == "cpu" and torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
            logger.info("Torch has its %d threads back, as the model runs on the host.", threads)

    @sending()
    @ending_start_up_on_fault()
    def determine_available_memory(self) -> int:
        device, cache = current_device(), self.cache_config
        memory = self._profile()
        self.model_runner.largest_step_bytes = memory.transient
        if device.memory_is_shared:
            workers = count_workers_on_host(self.vllm_config)
            memory = memory._replace(total=memory.total // workers, free=memory.free // workers)
        flags = MemoryFlags(
            cache.kv_cache_memory_bytes,
            cache.resolved_gpu_memory_utilization,
            utilization_given=cache.gpu_memory_utilization is not None,
        )
        # Engines that step together get caches of one size, which decides what trials they run.
        extra_share = share_for_alias(self.vllm_config)
        budget = least_of_engines(cache_budget(device, memory, flags, extra_share))
        sizes = budget, memory.total, memory.held, memory.transient
        logger.info("KV cache: %s of %s; the model holds %s and a step needs %s.", *map(gib, sizes))
        if not device.is_host and (others := describe_others(device, memory)):
            logger.warning("%s", others)
        self._room = CacheRoom(memory, extra_share, budget)
        return budget

    def _profile(self) -> Memory:
        """Measure the largest step. If it does not fit, look for one that does, and raise."""
        runner, device = self.model_runner, current_device()
        before, step = device.memory(), StepSize(runner.max_num_tokens, runner.max_num_reqs)
        can_search = False
        with suppress(torch.OutOfMemoryError):
            runner.move_sampling_to_card()
            _log_kernels(runner.resolver)
            # Other workers would not join the collectives of a further try.
            can_search = self.parallel_config.world_size_across_dp == 1
            return profile_memory(runner)

        def fits(smaller: StepSize) -> bool:
            runner.max_num_tokens, runner.max_num_reqs = smaller
            device.release_memory()
            room = CacheRoom(profile_memory(runner), share_for_alias(self.vllm_config))
            return room.at(device, self.cache_config.resolved_gpu_memory_utilization) > 0

        fitting = out_of_memory.largest_that_fits(step, fits) if can_search else None
        raise out_of_memory.step_error(self.vllm_config, device, before, step, fitting)

    def cache_room(self) -> CacheRoom:
        """Return what profiling has measured, for the engine's advice on too small a cache."""
        assert self._room is not None
        return self._room

    @contextmanager
    def _explaining_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            runner, device = self.model_runner, current_device()
            if self._room is not None:
                raise out_of_memory.late_error(device, self._room) from error
            step = StepSize(runner.max_num_tokens, runner.max_num_reqs)
            config, memory = self.vllm_config, device.memory()
            raise out_of_memory.step_error(config, device, memory, step, None) from error

    @sending()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        if self._room is None:  # else profiling has logged them
            _log_kernels(self.model_runner.resolver)
        warnings = self.model_runner.resolver.warnings
        logged = len(warnings)
        with self._explaining_out_of_memory():
            super().initialize_from_config(kv_cache_config)
        for warning in warnings[logged:]:  # of layers whose blocks vLLM has made longer
            logger.warning(warning)

    @sending()
    @ending_start_up_on_fault()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        """Run real prefill and decode steps, so that a fault shows now and not in a request."""
        current_device().begin_serving()
        self.model_runner.capture_decode_steps()
        outputs = []

        def sample_tokens(grammar_output: GrammarOutput | None) -> None:
            output = self.sample_tokens(grammar_output)
            outputs.append(output.get_output() if isinstance(output, StepOutput) else output)

        with self._explaining_out_of_memory():
            warmup_kernels(self.model_runner, self.execute_model, sample_tokens)
        if any(n > 0 for output in outputs for n in (output.num_nans_in_logits or {}).values()):
            logger.warning("In the warm-up: %s", describe_non_finite(self.model_config.dtype))
        set_random_seed(self.model_config.seed)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def ascend_overlay_report(self) -> WorkerReport:
        """Return what start-up has chosen, for /metrics. No subclass would have this name."""
        return worker_report(self.model_runner)

    def execute_dummy_batch(self) -> Any:
        # The next pipeline stage may still be reading a graph's result, which a replay overwrites.
        while self._pp_send_work:
            self._pp_send_work.pop().wait()
        return super().execute_dummy_batch()

    def read_adapter(self, request: LoRARequest) -> Reading:
        assert self.model_runner.adapters is not None
        return self.model_runner.adapters.read(request)

    def keep_adapters(self, numbers: dict[str, int]) -> None:
        assert self.model_runner.adapters is not None
        self.model_runner.adapters.keep(numbers)

    def synchronize_device(self) -> None:
        current_device().synchronize()

    def reset_weights(self) -> NoReturn:
        raise OverlayError(
            "Resetting weights is not supported, as zeros would be served. Sleep at level 2 drops "
            "them, and reload_weights must then bring every one."
        )

    def save_sharded_state(
        self, path: str, pattern: str | None = None, max_size: int | None = None
    ) -> None:
        weights = self._plain_weights("save_sharded_state")
        ShardedStateLoader.save_model(weights, path, pattern=pattern, max_size=max_size)

    def save_tensorized_model(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise OverlayError(
            "Tensorizer would save the weights in the device's own layout, which no loader reads. "
            "Use save_sharded_state."
        )

    def compute_weight_checksums(self) -> dict[str, str]:
        digests = compute_tensor_digests(self._plain_weights("compute_weight_checksums"))
        prefix = self._weight_checksum_prefix()
        return {prefix + name: digest for name, digest in digests.items()}

    def _plain_weights(self, method: str) -> PlainWeights:
        if self.model_config.quantization:
            raise OverlayError(
                f"{self.model_config.model} is a quantized checkpoint, whose scales or weights "
                f"{method} would leave out. Use its own files."
            )
        if self._weights is None:
            raise OverlayError(f"{method} needs the weights. Call wake_up, or reload_weights.")
        return self._weights


def _log_start_up() -> None:
    overlay = active_overlay()
    applied = [patch.id for patch in overlay.patcher.applied()]
    logger.info(
        "ascend-overlay %s: vLLM %s, device %s, %d patches applied: %s",
        __version__,
        overlay.admission.version,
        current_selection().label,
        len(applied),
        ", ".join(applied),
    )


def _log_kernels(resolver: KernelResolver) -> None:
    for warning in resolver.warnings:
        logger.warning(warning)
    chosen = ", ".join(f"{role}={name}" for role, name in resolver.names().items())
    logger.info("Kernels confirmed: %s", chosen)
