"""What the front end checks and records of a host's engines, on vLLM's own ParallelConfig."""

import os
from types import SimpleNamespace

import pytest
from vllm.config import ParallelConfig
from vllm.ray.ray_env import get_env_vars_to_copy

from ascend_overlay.environment import PLUGIN_NAME
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed.placement import count_workers_on_host, prepare_placement

CARDS = "ASCEND_RT_VISIBLE_DEVICES"


def _prepare(**sizes):
    parallel = ParallelConfig(**{"distributed_executor_backend": "mp"} | sizes)
    config = SimpleNamespace(parallel_config=parallel, additional_config={PLUGIN_NAME: {}})
    prepare_placement(config, SimpleNamespace(visibility_variable=CARDS))
    return config


def test_only_this_hosts_engines_need_its_cards(monkeypatch):
    monkeypatch.setenv(CARDS, "1,2,3,4,5")
    sizes = {"data_parallel_size": 6, "tensor_parallel_size": 2}
    _prepare(**sizes, data_parallel_size_local=2)
    with pytest.raises(OverlayError, match=f"3 data-parallel engines need 6 cards, and {CARDS}"):
        _prepare(**sizes, data_parallel_size_local=3)


def test_a_dense_models_engine_still_knows_how_many_share_its_host():
    config = _prepare(data_parallel_size=6, data_parallel_size_local=3, tensor_parallel_size=2)
    config.parallel_config.reconfigure_for_independent_dp_rank()
    prepare_placement(config, SimpleNamespace())  # as the engine's process does
    assert count_workers_on_host(config) == 6


def test_rays_engines_get_the_overlays_and_the_pools_variables(monkeypatch):
    given = {"ASCEND_OVERLAY_DEVICE": "cpu", "MOONCAKE_MASTER": "127.0.0.1:1", CARDS: "0"}
    monkeypatch.setattr(os, "environ", os.environ | given)
    _prepare(data_parallel_size=2, data_parallel_size_local=2, data_parallel_backend="ray")
    assert given.keys() - get_env_vars_to_copy() == {CARDS}
