"""Runs `doctor`'s checks in order, and decides which of them count on this host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ascend_overlay.checks import ascend, overlay, versions
from ascend_overlay.checks.host import Host
from ascend_overlay.checks.mooncake import check_mooncake
from ascend_overlay.checks.result import Check, Status, passed, skipped
from ascend_overlay.environment import uses_modelscope
from ascend_overlay.installation import has_torch_npu
from ascend_overlay.settings import DEVICE
from ascend_overlay.version_gates.records import Record


def examine(host: Host, timeout: float) -> Iterator[Check]:
    """Yields each check as it ends. `timeout` is for each child process."""
    valid, settings = overlay.check_settings()
    vllm, record = versions.check_vllm(settings.assume_vllm)
    record = versions.for_this_build(record)
    sign = host.sign_of_ascend()
    device, why = _device(settings.device, sign)
    on_npu = device == "npu"
    done: list[Check] = []

    def keep(*checks: Check) -> Sequence[Check]:
        done.extend(checks)
        return checks

    yield from keep(valid, passed("device", f"{device} would serve: {why}."), vllm)
    yield from keep(overlay.check_hook(timeout), overlay.check_plugins())
    if uses_modelscope():
        yield from keep(overlay.check_hub())
    yield from keep(torch := versions.check_torch(record, timeout))
    stack = _stack(host, record)
    if on_npu:
        yield from keep(*_with_cards(stack, torch, timeout))
    else:
        yield from (_unneeded(check, device, sign) for check in stack)
        yield skipped("cards", f"Not needed on {device}.")
    if has_torch_npu():
        yield _after([torch], "autoload", lambda: versions.check_autoload(timeout))
    yield _after(done, "startup", lambda: overlay.check_startup(timeout))
    yield check_mooncake(on_npu, timeout)


def _device(choice: str, sign: str | None) -> tuple[str, str]:
    if choice != "auto":
        return choice, f"{DEVICE} says so"
    if sign is None:
        return "cpu", "there is no sign of an Ascend device"
    return "npu", f"{sign}. To do without a card, set {DEVICE} to cpu or a simulator"


def _stack(host: Host, record: Record) -> list[Check]:
    """Check what an NPU needs, as far as files and variables tell."""
    return [
        ascend.check_driver(host),
        ascend.check_cann(host),
        ascend.check_nnal(host),
        versions.check_torch_npu(record),
        ascend.check_visibility(host),
    ]


def _with_cards(stack: Sequence[Check], torch: Check, timeout: float) -> list[Check]:
    driver, *others = stack
    needs = [torch, *(check for check in others if check.name != "nnal")]
    cards = _after(needs, "cards", lambda: ascend.check_cards(timeout))
    if cards.status is Status.OK and not driver.ok:
        # A card that answers outweighs the files, which a container may lay out in its own way.
        detail = f"A card answers, though the driver's files say otherwise. {driver.detail}"
        driver = replace(driver, status=Status.NOTE, detail=detail)
    return [driver, *others, cards]


def _unneeded(check: Check, device: str, sign: str | None) -> Check:
    if check.status is Status.OK:
        return check
    if sign is None or check.ok:
        return skipped(check.name, f"Not needed on {device}.")
    return replace(check, status=Status.NOTE, detail=f"Not needed on {device}. {check.detail}")


def _after(needs: Sequence[Check], name: str, check: Callable[[], Check]) -> Check:
    """Run a check, or skip it if one that it needs failed, so that one cause shows once."""
    if failures := [need.name for need in needs if not need.ok]:
        return skipped(name, f"Not tried, because of: {', '.join(failures)}.")
    return check()
