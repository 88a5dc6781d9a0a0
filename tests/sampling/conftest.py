from types import SimpleNamespace

import pytest
import torch


@pytest.fixture(autouse=True)
def _vllms_sampler_without_an_engine(monkeypatch):
    """Do for vLLM's sampler what a worker and its patches do."""
    from vllm import _cpu_ops

    from ascend_overlay.runner import host_ops
    from ascend_overlay.runner.distributed import consensus

    for name in host_ops.__all__:
        monkeypatch.setattr(_cpu_ops, name, getattr(host_ops, name))
    monkeypatch.setattr(consensus, "workers_in_step", lambda: SimpleNamespace(world_size=1))
    with torch.compiler.set_stance("force_eager"), torch.inference_mode():
        yield


@pytest.fixture(params=["npu", "a2"])
def card(request):
    return request.getfixturevalue(request.param)
