"""Compares a tiny model of each architecture with transformers, and rewrites docs/models.md.

vLLM is imported once, and each model gets a fork. Results are saved as they come. The exit status
is 1 if a model differs for no known reason or crashes in the overlay, or if some are still to do.
"""

import argparse
import gc
import importlib
import multiprocessing
import os
import resource
import shutil
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.sweep import results as stored
from tests.sweep.catalog import UNREGISTERED, VARIANTS
from tests.sweep.results import FAULTS, Result, Verdict

_SCRATCH = Path(".venvs/sweep")  # keeps each fixture's config and log
_MAX_SECONDS, _MAX_BYTES = 60, 6 * 2**30  # for one model
# Classes that transformers and vLLM both have, and that compute different things on purpose.
_OTHER_TASKS = ("ForMaskedLM", "ForRetrieval", "ForImageClassification", "CLIPModel", "SiglipModel")


def main():
    parser = argparse.ArgumentParser(prog="make sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="the architectures to run; by default, all")
    parser.add_argument("--resume", action="store_true", help="run those that have no result yet")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    _import_once()
    known = _architectures()
    if unknown := sorted(set(arguments.names) - set(known)):
        parser.error(f"there is no fixture for {', '.join(unknown)}")
    results = stored.load() if arguments.names or arguments.resume else {}
    results = {name: results[name] for name in known if name in results}
    missing = [name for name in known if name not in results]
    imports = Counter()
    for name in arguments.names + missing * (arguments.resume or not arguments.names):
        if (began := time.monotonic()) > deadline:
            break
        results[name] = result = _in_fork(name, imports)
        stored.save(results)
        seconds = time.monotonic() - began
        print(f"{name} ({seconds:.1f} s): {result.verdict.name} {result.detail}", flush=True)
    for file, text in stored.generated_files(results).items():
        file.write_text(text)
    counts = Counter(result.verdict.name for result in results.values())
    print(*(f"{count} {name}" for name, count in counts.most_common()), sep=", ")
    if left := len(known) - len(results):
        print(f"{left} are still to do: run again with --resume.")
    return bool(left) or any(result.verdict in FAULTS for result in results.values())


def _import_once():
    os.environ.update(
        ASCEND_OVERLAY="1",
        ASCEND_OVERLAY_DEVICE="cpu",
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
    )
    from ascend_overlay import hook

    hook.install()
    import torch
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from vllm import LLM  # noqa: F401

    from tests.support import offline
    from tests.sweep import judge  # noqa: F401

    get_checkpoint_conversion_mapping("")  # built at its first use
    torch.compiler.set_stance("force_eager")  # else each fork would trace vLLM's sampler
    offline.import_what_workers_need()


def _architectures():
    """Return the names in vLLM's registry that transformers has a model for, and the variants."""
    import transformers
    from vllm.model_executor.models import registry

    names = set(registry._VLLM_MODELS) - set(registry._SPECULATIVE_DECODING_MODELS)
    names = {x for x in names & set(dir(transformers)) if not x.endswith(_OTHER_TASKS)}
    # Text models first, as a sweep that is cut short should have those.
    return sorted(names | {*UNREGISTERED, *VARIANTS}, key=lambda x: ("CausalLM" not in x, x))


def _in_fork(name, imports):
    folder = (_SCRATCH / name).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    receiver, sender = multiprocessing.Pipe(duplex=False)
    fork = multiprocessing.get_context("fork").Process(target=_judge, args=(name, folder, sender))
    fork.start()
    sender.close()
    result, imported = Result(Verdict.CRASHES, f"No result within {_MAX_SECONDS} s."), []
    with suppress(EOFError):
        if receiver.poll(_MAX_SECONDS):
            result, imported = receiver.recv()
    fork.kill()
    fork.join()
    for weights in folder.glob("*.safetensors"):
        weights.unlink()
    _import_what_recurs(imported, imports)
    return result


def _judge(name, folder, sender):
    from tests.sweep.judge import judge

    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
    for stream in sys.stdout, sys.stderr:
        os.dup2(log, stream.fileno())
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    gc.disable()  # the fork is short-lived, and collecting would copy its parent's pages
    gc.collect = lambda *generation: 0
    before = set(sys.modules)
    result = judge(name, folder)
    sys.stdout.flush()
    sender.send((result, [module for module in sys.modules if module not in before]))


def _import_what_recurs(imported, counts):
    """Import here what two forks have had to import, which is most of a small model's time."""
    counts.update(imported)
    for module in imported:
        if counts[module] == 2:
            with suppress(Exception):  # some modules exist only as another's side effect
                importlib.import_module(module)


if __name__ == "__main__":
    sys.exit(main())
