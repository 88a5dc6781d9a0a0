"""Each chip's decode kernels, captured at one length and replayed at others."""

import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.ops.attention import compare_paged
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.verification.confirm import largest_error
from ascend_overlay.runner.attention.base import Columns
from ascend_overlay.runner.attention.decode_rows import DecodeRows
from ascend_overlay.simulator import counters
from ascend_overlay.simulator.chips import GRAPH_UPDATES
from tests.devices.shapes import candidates, shape_for

BLOCK = 128
LAYERS = 3


class Replaying:
    """Stands for a kernel: it captures on padding, and replays with the batch that it is given."""

    def __init__(self, device, kernel, max_model_len=1024):
        self.device, self.kernel, self.max_model_len = device, kernel, max_model_len

    def __call__(self, batch):
        rows, size = DecodeRows(BLOCK, [batch.window]), len(batch)
        host = np.zeros((rows.max_rows(self.max_model_len), size), np.int32)
        columns = Columns(host, self.device.upload(host, torch.int32))

        def set_columns(batch):
            matrix = rows.pack(replace(batch, window=None), np.zeros(len(batch)), size)
            host[: len(matrix)] = matrix
            self.device.upload_into(columns.device[: len(matrix)], matrix)

        def attend(inputs):
            def layers():
                attend = self.kernel(*rows.unpack(columns)[1])
                for _ in range(LAYERS):
                    attend(inputs)
                return inputs.out

            one = np.ones(1, np.int32)
            set_columns(Batch(one, one, np.zeros((1, 1), np.int32), BLOCK))
            layers()
            self.inputs = columns, inputs  # which the graph does not keep alive
            self.graph = self.device.graph_capturer()(layers)
            set_columns(batch)
            counters.reset()
            self.graph.replay()
            self.counts = counters.snapshot()

        return attend


def _replay(device, role, contexts, window=None, head_size=128, choice=0, **options):
    """Return the error, as a share of the tolerance, and the kernel."""
    shape = shape_for(device, head_size=head_size, block_size=BLOCK, window=window)
    kernel = Replaying(device, candidates(device, role, shape)[choice].kernel, **options)
    samples, queries = Samples(device, shape.dtype), [1] * len(contexts)
    int8 = role == "int8_decode"
    outcome = compare_paged(samples, shape, kernel, queries, contexts, window=window, int8=int8)
    return largest_error(outcome) / TOLERANCE[shape.dtype], kernel


CASES = [
    ("npu", "decode", {}),
    ("npu", "windowed_decode", {"window": 3}),
    ("npu", "windowed_decode", {"window": 256}),
    ("a2", "decode", {"head_size": 256}),
    ("a2", "decode", {"choice": 1}),
    ("a2", "windowed_decode", {"window": 3, "head_size": 256}),
    ("a2", "windowed_decode", {"window": 130, "head_size": 64}),
    ("a2", "int8_decode", {}),
    ("a2", "int8_decode", {"window": 5}),
]


@pytest.mark.parametrize(("chip", "role", "options"), CASES)
def test_a_replay_attends_at_its_own_lengths(request, chip, role, options):
    device = request.getfixturevalue(chip)
    drawn = np.random.default_rng(0).integers(1, 1024, 12).tolist()
    error, kernel = _replay(device, role, [1, 128, 129, 130, 385, 1024, *drawn], **options)
    assert error <= 1
    assert kernel.counts["graph_updates"] == LAYERS * (chip == "a2")
    assert kernel.counts["format_conversions"] == 0


@pytest.mark.parametrize(("chip", "role", "options"), CASES)
def test_a_short_context_reads_no_more_under_a_long_limit(request, chip, role, options):
    device, limit, moved = request.getfixturevalue(chip), 2**17, []
    for max_model_len in 1024, limit:
        _, kernel = _replay(device, role, [5, 200], max_model_len=max_model_len, **options)
        moved.append(sum(kernel.counts["bytes_read"].values()))
    block_table = 2 * limit // BLOCK * 4
    assert 0 <= moved[1] - moved[0] <= (1 + LAYERS) * block_table


@pytest.mark.parametrize("role", ["decode", "int8_decode"])
def test_a_skipped_update_gives_wrong_numbers(a2, change_settings, role):
    change_settings(wrong_ops={GRAPH_UPDATES})
    assert _replay(a2, role, [5, 200])[0] > 10


@pytest.mark.parametrize("failing", ["graph_task_update_begin", "graph_task_update_end"])
def test_a_failed_update_raises_and_leaves_the_card_running(a2, torch_npu, failing):
    _, kernel = _replay(a2, "decode", [5, 200])
    stream, sound, calls = torch.npu.current_stream(), getattr(torch_npu.npu, failing), []

    def fail_in_second_layer(*args):
        calls.append(args)
        if len(calls) != 2 or failing.endswith("end"):
            sound(*args)
        if len(calls) == 2:
            raise RuntimeError("no update")

    with (
        mock.patch.object(torch_npu.npu, failing, fail_in_second_layer),
        pytest.raises(RuntimeError, match="no update"),
    ):
        kernel.graph.replay()
    assert torch.npu.current_stream() == stream
    torch.npu.synchronize()  # which raises if the replay still waits for an event
    kernel.graph.replay()


def test_graphs_keep_only_the_latest_replays_workspace(a2, torch_npu):
    sound, workspaces = torch_npu._npu_paged_attention_get_workspace, []

    def allocate(**arguments):
        workspaces.append(weakref.ref(workspace := sound(**arguments)))
        return workspace

    with (
        mock.patch.object(torch_npu, "_npu_paged_attention_get_workspace", allocate),
        mock.patch.object(a2, "graph_capturer", return_value=a2.graph_capturer()),
    ):
        errors, kernels = zip(*(_replay(a2, "decode", [5, n]) for n in (200, 900)), strict=True)
        for kernel in kernels * 2:
            kernel.graph.replay()
    assert max(errors) <= 1
    assert [each() is not None for each in workspaces] == [False] * (len(workspaces) - 1) + [True]


def test_windows_of_one_group_share_an_upload_that_follows_the_contexts():
    rows, table = DecodeRows(4, [None, 3]), np.array([[7, 8, 9], [5, 0, 0]])
    batch = Batch(np.ones(2, int), np.array([10, 2]), table, 4)
    matrix = rows.pack(batch, np.array([37, 21]), 3)
    assert len(matrix) == 1 + 2 * (1 + 3) < rows.max_rows(100)
    slots, (full, windowed) = rows.unpack(Columns(matrix, torch.from_numpy(matrix)))
    assert slots.tolist() == [37, 21, 0]
    assert full.device_context_lens.tolist() == [10, 2, 1]
    assert full.device_block_table.tolist() == [[7, 8, 9], [5, 0, 0], [0, 0, 0]]
    assert windowed.device_context_lens.tolist() == [6, 2, 1]
    assert windowed.device_block_table.tolist() == [[8, 9], [5, 5], [0, 0]]
