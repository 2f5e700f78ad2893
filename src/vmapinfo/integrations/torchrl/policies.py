"""What an export must know about TorchRL's policies."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vmapinfo.compat.tensordicts import is_instance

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


def make_traceable(module: nn.Module) -> None:
    """Replaces, in a copy, what an exporter cannot follow."""
    state = vars(module)
    kind = state.get("distribution_class")
    if getattr(kind, "__name__", "") == "TanhDelta" and kind.__module__.startswith("torchrl."):
        state["distribution_class"] = _CheckedOnce(kind, state.get("distribution_kwargs") or {})
    is_rnn = any(is_instance(module, "torchrl.modules", f"{n}Module") for n in ("GRU", "LSTM"))
    if is_rnn and not module.recurrent_mode:
        state["forward"] = _AlwaysResetting().around(module.forward)
    if type(module).__name__ == "ObservationNorm" and type(module).__module__.startswith(
        "torchrl."
    ):
        state["_apply_transform"] = partial(_normalize, module, bool(module.standard_normal))


def _normalize(norm: Any, is_standard: bool, value: Tensor) -> Any:
    """ObservationNorm's arithmetic. Older ones branch on a flag that they keep in a tensor."""
    return (value - norm.loc) / norm.scale if is_standard else value * norm.scale + norm.loc


class _AlwaysResetting(TorchFunctionMode):
    """Older RNN modules mask their state only ``if is_init.any()``. Masking always is the same."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.any and len(args) == 1 and not kwargs:
            return True
        return func(*args, **(kwargs or {}))

    def around(self, forward: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return forward(*args, **kwargs)

        return run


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
