from unittest import mock

import torch
from safetensors.torch import save_file

from ascend_overlay.weights import tensor_files


def test_a_file_is_reopened_by_the_bytes_read_and_not_for_each_tensor(tmp_path, monkeypatch):
    """An export of experts has a hundred thousand tensors, and headers to match."""
    save_file({str(n): torch.full((25,), float(n)) for n in range(100)}, tmp_path / "weights")
    files = tensor_files.TensorFiles([tmp_path / "weights"])
    monkeypatch.setattr(tensor_files, "_BYTES_AN_OPENING", 1999)
    with mock.patch.object(tensor_files, "safe_open", wraps=tensor_files.safe_open) as opening:
        taken = [files.take(str(n)) for n in range(100)]
    assert [tensor[0] for tensor in taken] == list(range(100))
    assert opening.call_count == 5
