"""Our worker with what these tests add to it, for vLLM's `worker_cls`."""

from ascend_overlay.devices import sampling
from ascend_overlay.devices.kernels import Kernels
from ascend_overlay.devices.selection import current_device
from ascend_overlay.runner.graphs import capture as replay
from ascend_overlay.runner.worker import OverlayWorker
from tests.real_torch_npu import calls
from tests.real_torch_npu.cann import take_notes
from tests.real_torch_npu.exercise import exercise

ATTENTION = ("prefill", "chunked_prefill", "decode")


class Recording(OverlayWorker):
    """For the simulator."""

    def init_device(self):
        self.calls = calls.record()
        super().init_device()
        exercise(current_device())

    def recorded_calls(self):
        return self.calls


class Unconfirmed(OverlayWorker):
    """For kernels that do nothing. Each role takes its candidate number `choice`, or its last."""

    def _confirm_kernels(self):
        device, choice = current_device(), self.vllm_config.additional_config["choice"]
        offered = device.candidates(self._shape)
        chosen = {role: row[min(choice, len(row) - 1)] for role, row in offered.items()}
        kernels = {role: candidate.kernel for role, candidate in chosen.items()}
        self.steps = []
        kernels |= {
            role: self._noting(role, kernels[role]) for role in ATTENTION if role in kernels
        }
        device.blocks = kernels["blocks"]
        device.kernels = Kernels(**kernels)
        self.chosen = {role: candidate.name for role, candidate in chosen.items()}
        self._kernel_names = self.chosen
        self.offered = {(role, c.name) for role, row in offered.items() for c in row}

    def _noting(self, role, kernel):
        def prepare(batch):
            self.steps.append(role)
            return kernel(batch)

        return prepare

    def load_model(self, **options):
        super().load_model(**options)
        # Results are whatever memory held. No comparison could pass, and a NaN would end a request.
        report = sampling.report
        sampling.report = lambda *args, **kwargs: report(*args, **kwargs).cpu().zero_()
        replay.require_agreement = lambda *args: None

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        self.steps.clear()
        take_notes()
        return times

    def report(self):
        self.replays = take_notes().count(("replay", 0))
        return {name: getattr(self, name) for name in ("chosen", "offered", "steps", "replays")}
