"""What an export must know about TorchRL's policies."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

NEXT = "next."  # how the name of whatever a policy writes for its next step begins


def actions_among(outputs: Collection[str], declared: Collection[str]) -> dict[str, str]:
    """The outputs that are actions, each with its group. ``declared`` is an environment's word."""
    steps = {name: name.split(".") for name in outputs if not name.startswith(NEXT)}
    names = (
        [name for name in steps if name in declared]
        or [name for name in steps if steps[name][-1] == "action"]
        or [name for name in steps if "action" in steps[name][:2] and "params" not in steps[name]]
    )
    return {name: ".".join(takewhile("action".__ne__, steps[name][:-1])) for name in names}


def is_reset_flag(name: str) -> bool:
    return name.rpartition(".")[2] == "is_init"


@contextmanager
def deterministic() -> Iterator[None]:
    from tensordict.nn import InteractionType, set_interaction_type

    with set_interaction_type(InteractionType.DETERMINISTIC):
        yield


def make_traceable(module: Any) -> None:
    """Replaces, in a copy, the branches on tensors' values that an exporter cannot follow."""
    state = vars(module)
    kind, options = state.get("distribution_class"), state.get("distribution_kwargs") or {}
    if _is_named(kind, "TanhDelta"):
        state["distribution_class"] = _CheckedOnce(kind, options)
    elif _is_named(kind, "TanhNormal") and any(map(torch.is_tensor, options.values())):
        state["distribution_class"] = partial(_without_shortcuts, kind)
    elif _is_named(type(module), "GRUModule", "LSTMModule") and not module.recurrent_mode:
        state["forward"] = partial(_without_shortcuts, module.forward)
    elif _is_named(type(module), "ObservationNorm"):
        state["_apply_transform"] = partial(_normalize, module, bool(module.standard_normal))


def _is_named(kind: Any, *names: str) -> bool:
    """Whether this is one of these classes of TorchRL, and no subclass."""
    return getattr(kind, "__name__", "") in names and kind.__module__.startswith("torchrl.")


def _normalize(norm: Any, is_standard: bool, value: Tensor) -> Any:
    """ObservationNorm's arithmetic. Older ones branch on a flag that they keep in a tensor."""
    return (value - norm.loc) / norm.scale if is_standard else value * norm.scale + norm.loc


def _without_shortcuts(function: Any, *args: Any, **kwargs: Any) -> Any:
    with _NoShortcuts():
        return function(*args, **kwargs)


class _NoShortcuts(TorchFunctionMode):
    """Answers yes where older TorchRL asks ``is_init.any()`` or ``(high > low).all()``.

    These only skip work that would change nothing, or check what the original's run has passed.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.any, Tensor.all) and len(args) == 1 and not kwargs:
            return True
        return func(*args, **(kwargs or {}))


class _CheckedOnce:
    """Makes TanhDeltas from one built beforehand, since its constructor branches on the bounds."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        bounds = [value for value in options.values() if isinstance(value, Tensor)]
        param = torch.atleast_1d(sum(map(torch.zeros_like, bounds), torch.zeros(())))
        self.built, self.options = kind(param, **options), set(options)

    def __call__(self, param: Tensor, **options: Any) -> Any:
        if options.keys() != self.options:  # the bounds are inputs
            return type(self.built)(param, **options)
        made = copy.copy(self.built)
        made.base_dist = copy.copy(made.base_dist)
        made.update(param)
        return made
