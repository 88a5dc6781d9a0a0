"""Adds sleep, waking up and new weights to vLLM's worker.

vLLM keeps every tensor's address, which takes an allocator in C++. Here the runner is dropped with
all that it holds, and a new one goes through start-up's steps. Confirmed kernels stay confirmed.
"""

import gc
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from copy import deepcopy
from fnmatch import fnmatch
from typing import Any, TypeVar

import torch
from torch import nn
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.distributed import get_dp_group, get_world_group
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.verification.confirm import summary
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger
from ascend_overlay.runner.layers.plain_weights import PlainWeights
from ascend_overlay.runner.memory import gib
from ascend_overlay.runner.model_runner import OverlayModelRunner
from ascend_overlay.runner.sample.request_failures import Failure
from ascend_overlay.runner.sleep import host_weights, identity
from ascend_overlay.runner.sleep.checkpoint import Checkpoint
from ascend_overlay.runner.sleep.host_weights import HostLoader, HostWeights, Pairs

T = TypeVar("T")
WEIGHTS, KV_CACHE = "weights", "kv_cache"  # vLLM's tags
_Kept = HostWeights | Checkpoint | None


class SleepingWorker(Worker):
    """Is serving once it has the weights and the cache, and the scheduler knows that it is new."""

    model_runner: OverlayModelRunner
    has_new_cache = False  # the scheduler may still count on blocks of the one before
    _weights: PlainWeights | None = None  # None while no model is on the device
    _has_cache = True
    _asleep: Set[str] = frozenset()
    _kept: _Kept = None  # from which the next model is built
    _identities: identity.Identities | None = None
    _refused: ModelRunnerOutput | None = None  # of the step under way

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self._hf_configs = deepcopy((self.model_config.hf_config, self.model_config.hf_text_config))
        self._first_cache_config = dict(vars(self.cache_config))
        self._first_files = self._files = Checkpoint.of(self.vllm_config)
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._bind_kernels()

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        self._kv_cache_plan = deepcopy(kv_cache_config)
        super().initialize_from_config(kv_cache_config)

    def get_model(self) -> nn.Module:
        if not hasattr(self.model_runner, "model"):
            raise OverlayError("The worker has no model. Call wake_up, or reload_weights.")
        return self.model_runner.get_model()

    # vLLM's interface.

    def sleep(self, level: int = 1) -> None:
        """Free the device. Level 1 keeps the weights on the host, and level 2 only the buffers."""
        before = current_device().memory().held
        self._as_one_reply(lambda: self._fall_asleep(level, {WEIGHTS, KV_CACHE}))
        held = current_device().memory().held
        logger.info("Sleep has freed %s, and %s is still held.", gib(before - held), gib(held))

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Bring back the weights, and the cache with the graphs once both tags have woken."""
        self._as_one_reply(lambda: self._wake(self._asleep - set(tags or self._asleep)))

    def discard(self, tags: tuple[str, ...]) -> None:
        """Free the KV cache, which is the one tag that vLLM discards."""
        self._asleep |= set(tags)  # as vLLM counts it even after a failure

        def rebuild() -> None:
            self._fall_asleep(1, self._asleep)
            self._build(self._asleep)

        self._as_one_reply(rebuild)

    def reload_weights(
        self,
        weights_iterator: Pairs | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Take new weights on every worker, or on none. With no source, read the last files."""
        if self._has_peers and not self._asleep:
            raise OverlayError(
                "With a KV connector, or a mixture of experts under --data-parallel-size, other "
                "engines may be using this one. Call sleep before reload_weights."
            )
        if weights_iterator is not None and (weights_path is not None or self._reads_only_files):
            raise OverlayError(
                "weights_iterator cannot go with weights_path, nor serve a quantized or a pooling "
                "model. Give weights_path alone."
            )
        failed = "The weights are as they were, as the new ones did not load"
        old = _together(lambda: self._to_keep(level=1), failed)
        if weights_iterator is None:
            files, new = _together(lambda: self._read_files(weights_path), failed)
        else:
            given = weights_iterator, is_checkpoint_format, old
            files, new = None, _together(lambda: self._read_tensors(*given), failed)
        digest = self._identify(files, new)
        self._replace_weights(new, old)
        self._files = files or self._files
        if digest:
            identity.publish(digest)

    def confirm_empty_cache(self) -> None:
        """Serve again, now that the scheduler has forgotten all blocks."""
        self.has_new_cache = False

    def has_incomplete_weight_update(self) -> bool:
        return not self._is_serving

    # Steps. Without a model their requests fail, where vLLM would compute on leftover memory.

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        if self._is_serving:
            return super().execute_model(scheduler_output)
        if not (req_ids := list(scheduler_output.num_scheduled_tokens)):
            return EMPTY_MODEL_RUNNER_OUTPUT
        output = ModelRunnerOutput(req_ids=req_ids, sampled_token_ids=[[] for _ in req_ids])
        output.num_nans_in_logits = dict.fromkeys(req_ids, Failure.NO_WEIGHTS.value)
        if self.model_runner.is_pooling_model:
            output.pooler_output = [None] * len(req_ids)
            return output
        self._refused = output
        return None

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        refused, self._refused = self._refused, None
        return refused or super().sample_tokens(grammar_output)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        return super().take_draft_token_ids() if self._is_serving else None

    def execute_dummy_batch(self) -> Any:
        return super().execute_dummy_batch() if self._is_serving else None

    @property
    def _is_serving(self) -> bool:
        return self._has_cache and not self.has_new_cache

    @property
    def _has_peers(self) -> bool:
        return has_kv_transfer_group() or get_dp_group().world_size > 1

    @property
    def _reads_only_files(self) -> bool:
        """Whether loading does more than fill the `state_dict`, so that no copy can stand in."""
        return bool(self.model_config.quantization or self.model_runner.is_pooling_model)

    # New weights.

    def _read_files(self, path: str | None) -> tuple[Checkpoint, HostWeights | Checkpoint]:
        files = self._files.at(path)
        files.require_same_model(self._first_files)
        if self._reads_only_files:
            return files, files
        with self._as_at_start_up(files.config.model_config):
            return files, host_weights.read_files(files.config, self._ties)

    def _read_tensors(self, pairs: Pairs, is_checkpoint_format: bool, old: _Kept) -> HostWeights:
        config = self._files.at(None).config
        assert isinstance(old, HostWeights)
        with self._as_at_start_up(config.model_config):
            return host_weights.read_tensors(config, pairs, is_checkpoint_format, old, self._ties)

    def _identify(self, files: Checkpoint | None, new: HostWeights | Checkpoint) -> str | None:
        """Return the connectors' digest of the new weights, on the worker that reports it."""
        if not has_kv_transfer_group():
            return None
        known = self._identities = self._identities or identity.Identities(self._first_files)
        if files:
            failed = "The weights are as they were, as the new ones have no digest"
            return _together(lambda: None if self.rank else known.of_files(files), failed)
        assert isinstance(new, HostWeights)
        return known.of_tensors(_of_each_worker("" if new.missing else new.digest()))

    def _replace_weights(self, new: HostWeights | Checkpoint, old: _Kept) -> None:
        """Build on `new`. If that fails, as on a full card, `old` stays the worker's weights."""
        self._release()
        self._kept = new
        try:
            self._build(self._asleep)
        except OverlayError as error:
            self._kept = old
            try:
                self._build(self._asleep)
            except OverlayError as second:
                cure = "wake_up" if self._asleep else "sleep and wake_up"
                raise OverlayError(
                    f"{error} Nor are the old weights back. {second} Call reload_weights again, "
                    f"or {cure} for the old ones."
                ) from None
            raise OverlayError(f"{error} The weights are as they were.") from None
        if isinstance(new, HostWeights) and new.missing:
            logger.info("Requests fail until reload_weights brings %s.", new.describe_missing())

    # Dropping the runner.

    def _fall_asleep(self, level: int, tags: Set[str]) -> None:
        kept = _together(lambda: self._to_keep(level), "The weights cannot be kept")
        self._release()
        self._kept, self._asleep = kept, tags

    def _to_keep(self, level: int) -> _Kept:
        if self._reads_only_files:
            return None if level == 2 else self._files if self._weights else self._kept
        patterns = self.model_config.sleep_preserve_parameter_names
        dropped = [
            name
            for name in (self._parameter_names if level == 2 else ())
            if not any(fnmatch(self._ties[name], pattern) for pattern in patterns)
        ]
        if isinstance(self._kept, HostWeights):
            tensors = {name: x for name, x in self._kept.tensors.items() if name not in dropped}
            return HostWeights(tensors, list(dict.fromkeys(self._kept.missing + dropped)))
        assert self._weights is not None
        return HostWeights(self._weights.state_dict(leave_out=set(dropped)), dropped)

    def _release(self) -> None:
        """Put a runner that has no model in the place of the present one."""
        while self._pp_send_work:
            self._pp_send_work.pop().wait()
        old, compilation = self.model_runner, self.compilation_config
        old.finish_steps()
        if has_kv_transfer_group():
            get_kv_transfer_group().unregister_kv_caches()
        layers = old.get_model().modules() if hasattr(old, "model") else ()
        for layer in [*layers, *compilation.static_forward_context.values()]:
            _drop_tensors(layer)
        compilation.static_forward_context.clear()
        compilation.static_all_moe_layers.clear()
        _ROPE_DICT.clear()
        with set_current_vllm_config(self.vllm_config):
            self.model_runner = old.successor()
        self._weights, self._has_cache = None, False
        old.__dict__.clear()
        current_device().forget_constants()
        # vLLM has frozen what start-up made, and the collector would leave its cycles.
        was_frozen = gc.get_freeze_count()
        gc.unfreeze()
        gc.collect()
        if was_frozen:
            gc.freeze()
        current_device().release_memory()

    # Building it again.

    def _wake(self, asleep: Set[str]) -> None:
        if self._has_peers and not asleep and not self._has_weights():
            raise OverlayError(
                "Sleep at level 2 has dropped the weights, and other engines would wait for this "
                "one. Call reload_weights before the last tag wakes."
            )
        self._build(asleep)
        self._asleep = asleep

    def _has_weights(self) -> bool:
        """Return whether every worker has all of its weights, on the device or off it."""
        kept = self._kept
        is_whole = not kept.missing if isinstance(kept, HostWeights) else kept is not None
        return all(_of_each_worker(is_whole or self._weights is not None))

    def _build(self, asleep: Set[str]) -> None:
        """Put on the device what is not asleep. After a failure nothing is, and nothing is lost."""
        if WEIGHTS in asleep or not self._has_weights():
            return
        steps = [] if self._weights else [self._load, self._bind_again]
        if not asleep:
            steps += [self.model_runner.move_sampling_to_card, self._allocate_cache]
            steps += [self.model_runner.capture_decode_steps]
        try:
            with set_current_vllm_config(self.vllm_config):
                for step in steps:
                    _together(step, f"The model cannot be put on the {current_device().name}")
        except OverlayError:
            self._release()
            raise
        if not asleep:
            self._kept, self._has_cache, self.has_new_cache = None, True, True

    def _load(self) -> None:
        kept, config = self._kept, self.vllm_config
        model_config = self.model_config
        if isinstance(kept, Checkpoint):
            if kept.has_changed():
                raise OverlayError(
                    f"its weights are read again from {kept.name}, whose files have changed. Call "
                    "reload_weights to take them as they are"
                )
            loader = get_model_loader(kept.config.load_config)
            model_config = kept.config.model_config
        else:
            assert kept is not None
            loader = HostLoader(config, kept)
        with self._as_at_start_up(self.model_config, model_config):
            self.model_runner.load_model(model=loader.load_model(config, model_config))

    def _bind_again(self) -> None:
        with self._as_at_start_up():
            self._bind_kernels()

    def _bind_kernels(self) -> None:
        self._weights = PlainWeights(self.get_model())
        self._ties, self._parameter_names = self._weights.ties, self._weights.parameter_names
        self.model_runner.bind_kernels()

    def _allocate_cache(self) -> None:
        self.model_runner.initialize_kv_cache(self._kv_cache_plan)

    @contextmanager
    def _as_at_start_up(self, *models: ModelConfig) -> Iterator[None]:
        """Show layers the configs that the first ones saw.

        Building a model may change its `hf_config`, and vLLM's engine changes the block size.
        """
        hf_configs = deepcopy(self._hf_configs)
        for model in models:
            model.hf_config, model.hf_text_config = hf_configs
        present = dict(vars(self.cache_config))
        self.cache_config.__dict__.update(self._first_cache_config)
        try:
            yield
        finally:
            self.cache_config.__dict__.update(present)

    def _as_one_reply(self, action: Callable[[], None]) -> None:
        """Let only the last worker raise, as vLLM reads no reply after the first failure."""
        try:
            action()
        except OverlayError:
            if self.rank == self.parallel_config.world_size - 1:
                raise


def _drop_tensors(layer: nn.Module) -> None:
    """Empty a layer, as the Transformers backend keeps those of its first model in a cache."""
    for name in "_parameters", "_buffers":
        getattr(layer, name, {}).clear()
    for name in "kv_cache", "quant_method":
        layer.__dict__.pop(name, None)


def _of_each_worker(value: T) -> list[T]:
    group = get_world_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def _together(attempt: Callable[[], T], failure: str) -> T:
    """Run `attempt`, and raise OverlayError on every worker if it raised on any."""
    fault = ""
    try:
        result = attempt()
    except OverlayError as error:
        fault = str(error)
    except Exception as error:  # a trainer's iterator may raise anything
        logger.exception("%s.", failure)
        fault = summary(error)
    if fault := next(filter(None, _of_each_worker(fault)), ""):
        raise OverlayError(f"{failure}: {fault.rstrip('.')}.")
    return result
