"""Makes a later checkpoint of a model, and gives it to an engine as a trainer would."""

import shutil
from functools import partial
from pathlib import Path
from unittest.mock import DEFAULT, patch

import torch
from safetensors.torch import load_file, save_file

from tests.support import offline


def save_changed(source, folder, change):
    """Copy a checkpoint, and let `change` work on the dict of its tensors."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_trained(source, folder, seed=1, only=""):
    """Move each float tensor whose name holds `only` by half its spread."""
    generator = torch.Generator().manual_seed(seed)

    def train(tensors):
        for name, x in tensors.items():
            if only in name and x.is_floating_point() and x.numel() > 1 and "scale" not in name:
                noise = torch.randn(x.shape, generator=generator)
                tensors[name] = (x + 0.5 * x.float().std() * noise).to(x.dtype)

    return save_changed(source, folder, train)


# In the driver.


def llm(method, *args, **kwargs):
    return getattr(offline.newest(), method)(*args, **kwargs)


def reload(**kwargs):
    llm("collective_rpc", "reload_weights", kwargs=kwargs)


def send(folder, only="", but=None, breaks_on_rank=None):
    """Reload from within another call, as the worker extension of a trainer does."""
    llm("collective_rpc", partial(receive, str(folder), only, but, breaks_on_rank))


def receive(folder, only, but, breaks_on_rank, worker):
    tensors = load_file(Path(folder, "model.safetensors"))
    names = [name for name in tensors if only in name and not (but and but in name)]

    def pairs():
        for number, name in enumerate(names):
            if worker.rank == breaks_on_rank and number == len(names) // 2:
                raise ConnectionError("the trainer has gone")
            yield name, tensors[name]

    worker.reload_weights(weights_iterator=pairs())


def reload_without_room(folder, failures, worker):
    """Reload, while the first few models that are built run out of memory."""
    effects = [torch.OutOfMemoryError("no room")] * failures + [DEFAULT]
    worker = worker.worker  # vLLM passes its wrapper
    with patch.object(worker, "_bind_again", wraps=worker._bind_again, side_effect=effects):
        worker.reload_weights(weights_path=str(folder))


def held(worker):
    """The bytes that the worker holds on its device."""
    return worker.model_runner.compute_device.memory().held
