from ascend_overlay.api import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _announce(original):
    def load_model(self, *args, **kwargs):
        print("loading")
        original(self, *args, **kwargs)

    return load_model


PATCH = Patch(
    id="around-loading",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner.load_model": _announce
    },
    versions=">=0.34.0",
    reason="Loading is not announced.",
    remove_when="vLLM announces it.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "It is the site's own wish."),
    probe=lambda: Evidence(True, "nothing is announced"),
    indispensable=False,
)
