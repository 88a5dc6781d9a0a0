"""Our worker with what these tests add to it, for vLLM's `worker_cls`."""

from unittest import mock

from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.runner.graphs import capture
from ascend_overlay.runner.sample import start_up
from ascend_overlay.runner.worker import OverlayWorker
from tests.real_torch_npu import calls
from tests.real_torch_npu.cann import switch_on, take_notes
from tests.real_torch_npu.exercise import exercise, exercise_dispatch

ATTENTION = ("prefill", "chunked_prefill", "decode")


class Recording(OverlayWorker):
    """For the simulator."""

    def init_device(self):
        self.calls = calls.record()
        super().init_device()
        exercise(current_device())
        exercise_dispatch(current_device())

    def recorded_calls(self):
        return self.calls


class _ByNumber(KernelResolver):
    """Gives each operator its candidate number `choice`, or its last, with no trial."""

    def __init__(self, device, choice):
        super().__init__(device)
        self._choice = choice
        self.chosen, self.offered, self.steps = set(), set(), []

    def _choose(self, op, shape):
        row = op.candidates(self, shape)
        candidate = row[min(self._choice, len(row) - 1)]
        self.offered |= {(op.role, each.name) for each in row}
        self.chosen.add((op.role, candidate.name))
        if op.role in ATTENTION:
            return candidate._replace(kernel=self._noting(op.role, candidate.kernel))
        return candidate

    def _noting(self, role, kernel):
        def prepare(batch):
            self.steps.append(role)
            return kernel(batch)

        return prepare


class Unconfirmed(OverlayWorker):
    """For kernels that do nothing. Each role takes its candidate number `choice`, or its last."""

    def _make_resolver(self):
        return _ByNumber(current_device(), self.vllm_config.additional_config["choice"])

    def load_model(self, **options):
        switch_on("downloads_zeros")  # torch_npu checks some indices on the host
        super().load_model(**options)
        # Every result reads as zeros, so no comparison with the host could pass.
        start_up._require_close = lambda *args: None
        capture.require_agreement = lambda *args: None

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self.model_runner.resolver.steps.clear()
        take_notes()
        self._sampler_replays = []
        if self.model_runner.sampler and not self.model_config.enforce_eager:
            graphs = self.model_runner.sampler.card.graphs
            assert graphs, "a stage of the sampler could not be captured"
            for key, graph in graphs.items():
                self._sampler_replays.append(mock.Mock(wraps=graph.replay))
                graphs[key] = graph._replace(replay=self._sampler_replays[-1])
        return times

    def report(self):
        noted = vars(self.model_runner.resolver)
        replays = take_notes().count(("replay", 0))
        replays -= sum(each.call_count for each in self._sampler_replays)  # to leave the model's
        return {name: noted[name] for name in ("chosen", "offered", "steps")} | {"replays": replays}
