"""Counts a steady decode step of a model in `real_widths`, and scales its bytes to its real depth.

The engine is real, and has its default settings but for the sizes of its graphs. Its requests skip
their prefill, as if a connector had loaded their blocks.
"""

import tempfile
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from ascend_overlay.simulator import counters, settings
from tests.support import harness, offline, real_widths

BATCHES = 1, 32
MOST_BYTES = 1.2  # that a step moves, to those that it needs
CARD = {settings.MEMORY_GIB: "4096"}  # none of it is used: see `no_arithmetic`
_DRAWN = {"temperature": 0.7}
_FILTERED = _DRAWN | {"top_k": 20, "top_p": 0.8}
REQUESTS = {
    "greedy": {},
    "top-k and top-p": _FILTERED,
    "top-p": _DRAWN | {"top_p": 0.9},
    "penalties": _FILTERED | {"repetition_penalty": 1.05, "presence_penalty": 0.5},
    "logit_bias": {"logit_bias": {7: 2.0}},
    "allowed tokens": {"allowed_token_ids": list(range(64))},
    "min_tokens": {"min_tokens": 8},
    "bad words": {"bad_words": ["ab", "c"]},
    "thinking budget": {"thinking_token_budget": 4},
    "grammar": {"structured_outputs": {"regex": "[a-z]*"}},
    "logprobs": {"logprobs": 5},
}
_STEPS = 2  # the first admits the requests
_CHOSEN = {}  # in the process that measures: the kernel's name, by operator and shape
_COMPARISONS = {"allclose": torch.allclose, "equal": torch.equal}


class Cost(NamedTuple):
    counts: dict  # the simulator's, at the depth that ran
    recurrent_launches: int | None  # in one such layer, with its projections but not its MLP
    moved: Counter  # bytes by kernel, at the real depth
    needed: float

    @property
    def ratio(self):
        return self.moved.total() / self.needed


def measure(driver, chip, model, requests=REQUESTS, batches=BATCHES, computes=False):
    """The Cost of each kind of request and batch size. `driver` is that of `drivers`."""
    with tempfile.TemporaryDirectory() as folder, driver(f"sim-{chip}", **CARD).borrow() as call:
        return call(_measure, chip, model, Path(folder), list(requests), batches, computes)


def _measure(chip, model, folder, requests, batches, computes):
    from ascend_overlay.simulator.no_arithmetic import NoArithmetic

    real_widths.save(model, folder)
    needs, watch = real_widths.Needs(model, chip), _Watch()
    # vLLM compiles parts of its sampler on the host, which start-up runs.
    with (
        torch.compiler.set_stance("force_eager"),
        watch.patches(),
        nullcontext() if computes else NoArithmetic(),
    ):
        _load(model, folder, batches)
        costs = {}
        for request in requests:
            for batch in batches:
                counts = _steady_step(model, REQUESTS[request], batch, watch)
                costs[request, batch] = _scale(model, needs, batch, counts, watch.layers)
        harness._unload()
    return costs


def _load(model, folder, batches):
    from ascend_overlay.devices.verification.confirm import KernelResolver

    blocks = max(batches) * (model.context // 64 + 4) * len(model.layers) + 256
    # A graph's results are made up, so cannot be compared. Kernels have their real trials.
    with (
        mock.patch.object(KernelResolver, "_choose", _remembering(KernelResolver._choose)),
        mock.patch("torch.allclose", _agree),
        mock.patch("torch.equal", _agree),
    ):
        harness._load(
            str(folder),
            {
                "load_format": "auto" if model.mlp_label else "dummy",
                "skip_tokenizer_init": False,
                "max_model_len": 8192,
                "max_num_seqs": max(batches),
                "max_num_batched_tokens": 128,
                "num_gpu_blocks_override": blocks,
                "cudagraph_capture_sizes": list(batches),
                "reasoning_config": {"reasoning_start_str": "<", "reasoning_end_str": ">"},
            },
        )


def _agree(*args, **options):
    return True


def _remembering(choose):
    """Run a trial with real arithmetic, and only for the first model that has its shape."""

    def choose_once(resolver, op, shape):
        if name := _CHOSEN.get((op, shape)):
            return next(each for each in op.candidates(resolver, shape) if each.name == name)
        with _disable_current_modes(), mock.patch.multiple(torch, **_COMPARISONS):
            chosen = choose(resolver, op, shape)
        _CHOSEN[op, shape] = chosen.name
        return chosen

    return choose_once


def _steady_step(model, options, batch, watch):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    engine = offline.newest().llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    options = {"temperature": 0, "max_tokens": 16, "ignore_eos": True} | options
    if grammar := options.get("structured_outputs"):
        options["structured_outputs"] = StructuredOutputsParams(**grammar)
    add = scheduler.add_request

    def add_as_prefilled(request):
        request.num_computed_tokens = request.num_prompt_tokens - 1
        if structured := request.structured_output_request:
            while not structured.is_grammar_ready:
                pass
            structured.grammar.accept_tokens = lambda *_: True  # the tokens are made up
        add(request)

    names = [str(number) for number in range(batch)]
    with mock.patch.object(scheduler, "add_request", add_as_prefilled):
        for number, name in enumerate(names):
            prompt = [16 + (number + n) % 400 for n in range(model.context - _STEPS + 1)]
            engine.add_request(name, {"prompt_token_ids": prompt}, SamplingParams(**options))
    for _ in range(_STEPS):
        counters.reset()
        watch.layers.clear()
        engine.step()
    counts = counters.snapshot()
    running = [request.num_computed_tokens for request in scheduler.running]
    assert running == [model.context] * batch, f"the step was not the intended one: {running}"
    layers = watch.layers[:]
    engine.abort_request(names)
    while scheduler.has_requests() or engine.engine_core.engine_core.batch_queue:
        engine.engine_core.get_output()
    watch.layers[:] = layers
    return counts


def _scale(model, needs, batch, counts, layers):
    assert len(layers) == len(model.layers), f"{len(layers)} layers ran"
    moved, needed = Counter(counts["bytes_read"]) + Counter(counts["bytes_written"]), needs.head()
    for number, (layer, depth) in enumerate(zip(layers, model.layers.values(), strict=True)):
        moved.update({name: (depth - 1) * size for name, size in layer["bytes"].items()})
        needed += depth * needs.layer(number, batch, model.context, layer["experts"])
    launches = max((layer["recurrent"] for layer in layers if "recurrent" in layer), default=None)
    return Cost(counts, launches, moved, needed)


class _Watch:
    """Notes each layer's bytes, active experts and recurrent launches, within a replay too."""

    def __init__(self):
        self.layers = []

    def patches(self):
        from ascend_overlay.runner.worker import OverlayWorker
        from ascend_overlay.simulator import memory, traffic
        from ascend_overlay.simulator.aten import matmul

        load, end_kernel = OverlayWorker.load_model, traffic.end_kernel

        def load_model(worker, **options):
            load(worker, **options)
            self._hook(worker.get_model())

        def note_routing(name, arguments, result):
            given = dict(arguments)
            if "group_list" in given and self.layers:
                sizes = memory.host_alias(given["group_list"])
                if not given.get("group_list_type"):  # cumulative
                    sizes = sizes.diff(prepend=sizes.new_zeros(1))
                self.layers[-1]["experts"] = int(sizes.count_nonzero())
            end_kernel(name, arguments, result)

        stack = ExitStack()
        stack.enter_context(mock.patch.object(OverlayWorker, "load_model", load_model))
        stack.enter_context(mock.patch.object(traffic, "end_kernel", note_routing))
        # The host multiplies by a large weight piece by piece, and each would be made up apart.
        stack.enter_context(mock.patch.object(matmul, "_PIECE_ELEMENTS", 2**40))
        return stack

    def _hook(self, model):
        from ascend_overlay.simulator.recording import recorded

        for layer in model.modules():
            if type(layer).__name__.endswith(("DecoderLayer", "AttentionLayer")):
                layer.register_forward_pre_hook(lambda *_: recorded(self._begin)())
                layer.register_forward_hook(lambda *_: recorded(self._end)())
                if mixer := getattr(layer, "linear_attn", None) or getattr(layer, "mamba", None):
                    mixer.register_forward_pre_hook(lambda *_: recorded(self._count_mixer)())
                    mixer.register_forward_hook(lambda *_: recorded(self._count_mixer)())

    def _begin(self):
        self.layers.append({"bytes": _bytes_so_far(), "experts": None})

    def _end(self):
        self.layers[-1]["bytes"] = _bytes_so_far() - self.layers[-1]["bytes"]

    def _count_mixer(self):
        launches = counters.TALLY.launches.total() + counters.TALLY.replayed.total()
        self.layers[-1]["recurrent"] = launches - self.layers[-1].get("recurrent", 0)


def _bytes_so_far():
    return counters.TALLY.bytes_read + counters.TALLY.bytes_written
