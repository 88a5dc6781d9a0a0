"""One end of a transfer, in three ways: Mooncake alone, our connector, and vLLM's own."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from tests.support.deployment import PULL

LAYERS, HEADS, HEAD_SIZE = 28, 8, 128  # as Qwen3-0.6B has them
NAMES = [f"model.layers.{number}.attn" for number in range(LAYERS)]
_DESCRIPTOR_BYTES = 2**20


def _wait(is_done: Callable[[], object]) -> None:
    while not is_done():
        time.sleep(0.001)


def _cache(role: str, *shape: int) -> torch.Tensor:
    return torch.full(shape, float(role == "producer"), dtype=torch.float16)


class Bare:
    """The same number of bytes, in one piece."""

    def __init__(self, role: str, blocks: int, block_size: int) -> None:
        from ascend_overlay.connectors.transport import mooncake

        self._engine = mooncake.load("engine").TransferEngine()
        self._engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self._data = _cache(role, blocks, LAYERS * 2 * block_size * HEADS * HEAD_SIZE)
        self._engine.register_memory(self._data.data_ptr(), self._data.nbytes)

    def offer(self, number: int, ids: list[int]) -> Any:
        return f"127.0.0.1:{self._engine.get_rpc_port()}", self._data.data_ptr()

    def fetch(self, number: int, ids: list[int], offer: Any) -> None:
        starts = range(0, self._data[: len(ids)].nbytes, _DESCRIPTOR_BYTES)
        ours, theirs = ([base + at for at in starts] for base in (self._data.data_ptr(), offer[1]))
        lengths = [_DESCRIPTOR_BYTES] * len(starts)
        assert self._engine.batch_transfer_sync_read(offer[0], ours, theirs, lengths) == 0

    def fetched(self, ids: list[int]) -> list[torch.Tensor]:
        return [self._data[: len(ids)]]


class Ours:
    def __init__(self, role: str, blocks: int, block_size: int) -> None:
        from ascend_overlay.devices.cpu.device import Cpu
        from ascend_overlay.kv_cache.allocation import LayerCache
        from ascend_overlay.kv_cache.copier import BlockCopier
        from tests.support.tagged_caches import Whole
        from tests.support.worker_pair import lone_worker

        shape, device = (blocks, block_size, HEADS * HEAD_SIZE), Cpu()
        self._caches = {
            name: LayerCache(_cache(role, *shape), _cache(role, *shape)) for name in NAMES
        }
        runs = [(HEADS, 2 * HEAD_SIZE)]
        self._shard = [
            Whole(n, part, block_size, runs).share(0, 1) for n in NAMES for part in (0, 1)
        ]
        self._worker = lone_worker(
            PULL, role, device, BlockCopier(device, self._caches), self._shard
        )

    def offer(self, number: int, ids: list[int]) -> Any:
        from ascend_overlay.connectors.disagg.worker import ServeBlocks
        from tests.support.worker_pair import routes_to

        self._worker.handle_commands([ServeBlocks(self._spec(number, ids), str(number))])
        return routes_to(self._worker.endpoint, self._shard, pushes=False)

    def fetch(self, number: int, ids: list[int], offer: Any) -> None:
        from ascend_overlay.connectors.disagg.worker import TransferBlocks

        self._worker.handle_commands([TransferBlocks(self._spec(number, ids), str(number), offer)])
        _wait(self._worker.collect_finished)

    def fetched(self, ids: list[int]) -> list[torch.Tensor]:
        return [tensor[ids] for cache in self._caches.values() for tensor in cache]

    def _spec(self, number: int, ids: list[int]) -> Any:
        from ascend_overlay.connectors.jobs import TransferSpec

        return TransferSpec(number, (dict(enumerate(ids)),), None)


class Vllms:
    """With the layout that it needs, K beside V, which doubles the size of its pieces."""

    def __init__(self, role: str, blocks: int, block_size: int) -> None:
        from vllm import envs
        from vllm.config import KVTransferConfig, set_current_vllm_config
        from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector
        from vllm.v1 import kv_cache_interface as interface

        from ascend_overlay.patches.cache_probing import attention_group

        self._module, config = mooncake_connector, _config_on_the_host()
        config.cache_config.block_size = block_size
        extra = {"mooncake_protocol": "tcp"}
        config.kv_transfer_config = KVTransferConfig(
            "MooncakeConnector", role, kv_role=f"kv_{role}", kv_connector_extra_config=extra
        )
        sizes = {"block_size": block_size, "num_kv_heads": HEADS, "dtype": torch.float16}
        group = attention_group(NAMES[0], sizes=sizes)
        group.kv_cache_specs = dict.fromkeys(NAMES, group.kv_cache_specs[NAMES[0]])
        self._caches = {n: _cache(role, blocks, HEADS, block_size, 2 * HEAD_SIZE) for n in NAMES}
        self._bootstrap = f"http://127.0.0.1:{envs.VLLM_MOONCAKE_BOOTSTRAP_PORT}"
        with set_current_vllm_config(config):
            plan = interface.KVCacheConfig(blocks, [], [group])
            self._worker = mooncake_connector.MooncakeConnectorWorker(config, role, plan)
            self._worker.register_kv_caches(self._caches)

    def offer(self, number: int, ids: list[int]) -> Any:
        params = {
            "transfer_id": str(number),
            "remote_engine_id": "producer",
            "remote_bootstrap_addr": self._bootstrap,
        }
        for blocks in [], [ids]:  # as its scheduler announces a request, and then finishes it
            self._order(number, blocks, params, load_remote_cache=False)
        return params

    def fetch(self, number: int, ids: list[int], offer: Any) -> None:
        self._order(number, [ids], offer, load_remote_cache=True)
        _wait(lambda: self._worker.get_transfer_results().finished_recving)

    def fetched(self, ids: list[int]) -> list[torch.Tensor]:
        return [cache[ids] for cache in self._caches.values()]

    def _order(self, number: int, blocks: list[list[int]], params: Any, **kind: bool) -> None:
        orders = self._module.MooncakeConnectorMetadata()
        orders.add_new_req(str(number), blocks, params, **kind)
        self._worker.start_load_kv(orders)


_configs: list[Any] = []


def _config_on_the_host() -> Any:
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.platforms import current_platform

    from tests.support.models import tiny_config

    if not _configs:
        # It asks for a card's index, and the host has none.
        torch.accelerator.current_device_index = lambda: 0
        type(current_platform).set_device = staticmethod(lambda index: None)
        with tempfile.TemporaryDirectory() as folder:
            heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
            tiny_config("qwen3", architectures=["Qwen3ForCausalLM"], **heads).save_pretrained(
                folder
            )
            _configs.append(EngineArgs(folder, skip_tokenizer_init=True).create_engine_config())
            _configs[0].cache_config.kv_cache_layout = "LBHNC"
            with set_current_vllm_config(_configs[0]):
                init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
                initialize_model_parallel()
    return _configs[0]


WAYS = {"Mooncake alone": Bare, "ascend-overlay": Ours, "vLLM's MooncakeConnector": Vllms}
_ends: dict[str, Any] = {}


def set_up(role: str, blocks: int, block_size: int) -> None:
    _ends.update({name: kind(role, blocks, block_size) for name, kind in WAYS.items()})


def offer(way: str, number: int, ids: list[int]) -> Any:
    return _ends[way].offer(number, ids)


def timed_fetch(way: str, number: int, ids: list[int], offered: Any) -> float:
    began = time.perf_counter()
    _ends[way].fetch(number, ids, offered)
    seconds = time.perf_counter() - began
    assert number or all(tensor.min() == 1 for tensor in _ends[way].fetched(ids))
    return seconds
