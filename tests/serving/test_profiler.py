"""`--profiler-config` on an NPU, without an engine. test_server.py calls the routes."""

import json

import pytest
import torch
from vllm.config import ProfilerConfig

from ascend_overlay.devices.cpu.device import Cpu
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.profiler import DeviceProfiler, check_profiler_config


@pytest.fixture
def card(torch_npu):
    from ascend_overlay.devices.npu.ascend_310p.device import Ascend310P

    return Ascend310P()


@pytest.mark.parametrize(
    ("settings", "recorded"),
    [
        ({}, range(1, 9)),
        ({"delay_iterations": 3, "max_iterations": 2}, [3, 4]),
        ({"wait_iterations": 1, "warmup_iterations": 2, "active_iterations": 3}, [3, 4, 5]),
        ({"warmup_iterations": 3, "max_iterations": 2}, [3, 4]),
        ({"torch_profiler_activities": ["PrivateUse1"]}, range(1, 9)),
        ({"torch_profiler_activities": ["CPU"]}, []),
    ],
)
def test_which_steps_are_recorded(card, tmp_path, settings, recorded):
    config = ProfilerConfig(profiler="torch", torch_profiler_dir=str(tmp_path), **settings)
    profiler, x = DeviceProfiler(config, card), torch.ones(2, device="npu")
    for name in "first", "second":
        profiler.set_output_name(name)
        profiler.start()
        for step in range(1, 9):
            profiler.step()
            with profiler.annotate_context_manager("step"):
                for _ in range(2**step):  # so that the total tells the steps
                    x.neg()
        profiler.stop()
        (trace,) = tmp_path.glob(f"{name}_*_ascend_pt/simulated_launches.json")
        assert json.loads(trace.read_text()).get("aten::neg", 0) == sum(2**n for n in recorded)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"profiler": "cuda", "torch_profiler_dir": ""}, "profiler 'cuda'.*Use 'torch'"),
        ({"torch_profiler_activities": ["CPU", "CUDA"]}, "cannot record CUDA.*CPU and PrivateUse1"),
        ({"torch_profiler_dir": "s3://bucket/traces"}, "s3://bucket/traces.*local folder"),
    ],
)
def test_what_cannot_be_recorded_is_refused(card, tmp_path, settings, expected):
    config = ProfilerConfig(**{"profiler": "torch", "torch_profiler_dir": str(tmp_path)} | settings)
    with pytest.raises(OverlayError, match=expected):
        check_profiler_config(config, card)


def test_the_host_has_no_card_to_record(tmp_path):
    settings = {"torch_profiler_dir": str(tmp_path), "torch_profiler_activities": ["PrivateUse1"]}
    with pytest.raises(OverlayError, match="cannot record PrivateUse1"):
        check_profiler_config(ProfilerConfig(profiler="torch", **settings), Cpu())
