"""Shows the tensors that enter and leave each of a model's modules to a function."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

from ascend_overlay.runner.layers.fused_moe import DeviceExperts
from ascend_overlay.verify.layers import Site

_MAX_ROW = 2**20  # numbers for one token. Anything larger is a cache or a weight.


# Gets a site, its tensor, and whether that belongs to a choice such as a router's top k.
Visitor = Callable[[Site, Tensor, bool], None]


class ModuleHooks:
    """Hooks every module and router of a model, for good."""

    def __init__(self, model: nn.Module) -> None:
        self.visit: Visitor | None = None
        self.num_tokens = 0  # of the tensors that are worth showing
        self._calls: Counter[tuple[str, str]] = Counter()
        self._running = [""]
        names: dict[nn.Module, list[str]] = defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            names[module].append(name or type(model).__name__)
        for module, own in names.items():
            parameters = list(inspect.signature(type(module).forward).parameters)[1:]
            module.register_forward_pre_hook(
                partial(self._enter, own, parameters), with_kwargs=True
            )
            module.register_forward_hook(self._leave)
            method = getattr(module, "quant_method", None)
            if isinstance(method, DeviceExperts) and hasattr(method, "route"):
                method.route = partial(self._route, method.route)

    def begin_step(self, visit: Visitor, num_tokens: int) -> None:
        self.visit, self.num_tokens = visit, num_tokens
        self._calls.clear()

    def _enter(
        self,
        names: list[str],
        parameters: list[str],
        module: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> None:
        caller = self._running[-1]
        # Layers share some modules, such as the rotary embedding.
        name = next((each for each in names if _numbers(each) == _numbers(caller)), names[0])
        self._running.append(name)
        given = dict(zip(parameters, args, strict=False)) | kwargs
        # A buffer for the result holds nothing yet.
        inputs = [(key, x) for key, x in given.items() if not {"out", "output"} & {*key.split("_")}]
        self._show(caller or name, name, inputs)

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        self._show_results(self._running.pop(), output)

    def _route(
        self, route: Callable[..., tuple[Tensor, Tensor]], *args: object
    ) -> tuple[Tensor, Tensor]:
        chosen = route(*args)
        self._show_results(f"{self._running[-1]}.router", chosen)
        return chosen

    def _show_results(self, layer: str, output: object) -> None:
        results = output if isinstance(output, tuple | list) else [output]
        self._show(layer, "", ((str(number), x) for number, x in enumerate(results)))

    def _show(self, layer: str, before: str, values: Iterable[tuple[str, object]]) -> None:
        if self.visit is None:
            return
        call = self._calls[layer, before]
        self._calls[layer, before] += 1
        tensors = {key: x for key, x in values if isinstance(x, Tensor) and self._is_by_token(x)}
        choices = {x.shape for x in tensors.values() if not x.is_floating_point()}
        for place, tensor in tensors.items():
            self.visit(Site(layer, before, call, place), tensor, tensor.shape in choices)

    def _is_by_token(self, x: Tensor) -> bool:
        if x.ndim < 2 or not 0 < x.numel() <= self.num_tokens * _MAX_ROW:
            return False
        is_ids = x.dtype in (torch.int32, torch.int64) and x.shape[:-1] == (self.num_tokens,)
        return is_ids or x.is_floating_point()


def _numbers(name: str) -> list[str]:
    """Return the layer's number, and any other index in a module's name."""
    return re.findall(r"\.(\d+)", name)
