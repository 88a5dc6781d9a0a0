from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _add_filters(init_logger: object) -> None:
    from ascend_overlay.log_filter import install

    install()


def _probe() -> Evidence:
    import logging
    from unittest import mock

    from vllm.config import CompilationConfig, CompilationMode, DeviceConfig, VllmConfig, vllm

    logger = logging.getLogger(vllm.__name__)
    with (
        mock.patch.object(logger, "warning_once", lambda text, *_, **__: logger.warning(text)),
        mock.patch.object(logger, "isEnabledFor", lambda level: level >= logging.WARNING),
        mock.patch.object(logger, "callHandlers") as emit,
    ):
        uncompiled = CompilationConfig(mode=CompilationMode.NONE)
        VllmConfig(device_config=DeviceConfig("cpu"), compilation_config=uncompiled)
    blames = [call for call in emit.call_args_list if "user settings" in call.args[0].msg]
    return Evidence(bool(blames), f"warnings that blame the user for no compilation: {len(blames)}")


PATCH = Patch(
    id="log-corrections",
    family=Family.PLATFORM,
    kind=Kind.REGISTER,
    targets={"vllm.logger:init_logger[log-corrections]": _add_filters},
    versions=">=0.34.0",
    reason=(
        "The start-up log would blame the user's settings for a model that is not compiled, warn "
        "of a missing CUDA runtime, and name a cache layout and a NUMA binding that are not in "
        "use. The patch adds a filter to the four loggers that write those lines."
    ),
    remove_when="vLLM does not warn of a compilation mode that the platform has set.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "On a GPU, only the user turns compilation off."),
    probe=_probe,
    # It holds the text of the warning.
    relies_on=("vllm.config.vllm:VllmConfig.__post_init__",),
    indispensable=False,
)
