"""The real torch_npu's profiler: our use of it, and the simulator's copy of its interface."""

import inspect
import json

import torch

from ascend_overlay.devices.interface import ProfileSettings


def _interface():
    from torch_npu import profiler

    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    methods = [getattr(profiler.profile, name) for name in ("start", "step", "stop")]
    functions = profiler.profile, profiler.schedule, profiler.tensorboard_trace_handler, *methods
    schedule = profiler.schedule(wait=1, warmup=2, active=3, repeat=2, skip_first=2)
    return {
        "parameters": list(map(parameters, functions)),
        "activities": sorted(profiler.ProfilerActivity.__members__),
        "actions": [schedule(step).name for step in range(16)],
    }


def test_the_simulator_has_the_real_signatures_and_schedule(with_card, torch_npu):
    assert _interface() == with_card("310p").on_card(_interface)


def _profile(folder):
    from ascend_overlay.devices.selection import current_device

    settings = ProfileSettings(folder, "rank0", True, True, (0, 1, 2), {"record_shapes": True})
    profile = current_device().profile(settings)
    profile.start()
    for _ in range(2):
        profile.step()
        with torch.profiler.record_function("step"):
            torch.ones(4, device="npu").neg()
    profile.stop()


def test_the_real_profiler_takes_our_settings_and_writes_where_we_say(with_card, tmp_path):
    host = with_card("310p")
    host.take_log()
    (link := tmp_path / "link").symlink_to(tmp_path, target_is_directory=True)
    host.on_card(_profile, str(link))
    assert "failed. Exception" not in host.take_log()  # it prints its errors, and raises none
    (info,) = tmp_path.glob("rank0_*_ascend_pt/profiler_info.json")
    used = json.loads(info.read_text())["config"]["common_config"]
    assert (used["record_shapes"], used["schedule"]["active"]) == (True, 2)
