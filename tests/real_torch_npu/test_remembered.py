"""When the workaround's trial is run again, and when its answer stands."""

from unittest import mock

import pytest

from ascend_overlay.errors import OverlayError
from ascend_overlay.torch_npu_loading import remembered, workaround
from ascend_overlay.torch_npu_loading.trial import Outcome, TrialStatus


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in ("torch/lib/libc10.so", "torch_npu/lib/libtorch_npu.so"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    return tmp_path / "torch", tmp_path / "torch_npu"


@pytest.fixture
def steps(monkeypatch):
    steps = mock.Mock()
    steps.trial.return_value = Outcome(TrialStatus.WORKS)
    monkeypatch.setattr(workaround, "try_workaround", steps.trial)
    monkeypatch.setattr(workaround, "retire_shared_keys", steps.write)
    return steps


def taken(steps):
    return [name for name, _, _ in steps.mock_calls]


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\xfe\0", b"[]", b"null", b"{}", b'{"verdict": "maybe", "detail": ""}'],
)
def test_a_damaged_file_costs_one_trial(builds, steps, damage):
    file = remembered.file_for(*builds)
    file.parent.mkdir(parents=True)
    file.write_bytes(damage)
    workaround.apply_workaround(*builds)
    workaround.apply_workaround(*builds)
    assert taken(steps) == ["trial", "write", "write"]


@pytest.mark.parametrize("in_the_way", ["a file for the folder", "a folder for the file"])
def test_where_nothing_can_be_written_every_process_tries(builds, steps, tmp_path, in_the_way):
    if in_the_way == "a file for the folder":
        (tmp_path / "cache").touch()
    else:
        remembered.file_for(*builds).mkdir(parents=True)
    workaround.apply_workaround(*builds)
    workaround.apply_workaround(*builds)
    assert taken(steps) == ["trial", "write"] * 2
    assert not [path for path in tmp_path.glob("cache/**/*") if path.is_file()]


@pytest.mark.parametrize("library", ["torch/lib/libc10.so", "torch_npu/lib/libtorch_npu.so"])
def test_another_build_is_tried_afresh(builds, steps, tmp_path, library):
    workaround.apply_workaround(*builds)
    (tmp_path / library).write_text("rebuilt")
    workaround.apply_workaround(*builds)
    assert taken(steps) == ["trial", "write"] * 2


def test_a_missing_cann_is_not_remembered(builds, steps):
    steps.trial.return_value = Outcome(TrialStatus.NO_LIBRARY, "libhccl.so")
    workaround.apply_workaround(*builds)
    workaround.apply_workaround(*builds)
    assert taken(steps) == ["trial", "write"] * 2


@pytest.mark.parametrize(
    ("status", "trials"), [(TrialStatus.FAILS, 1), (TrialStatus.INTERRUPTED, 2)]
)
def test_without_a_sound_trial_memory_is_not_touched(builds, steps, status, trials):
    steps.trial.return_value = Outcome(status, "the cause")
    for _ in range(2):
        with pytest.raises(OverlayError, match="the cause"):
            workaround.apply_workaround(*builds)
    assert taken(steps) == ["trial"] * trials
