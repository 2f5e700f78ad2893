"""The measure of activations: sums for each unit of each member."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from vmapinfo._health.running import is_surely_finite
from vmapinfo._resolve.tree import Node

_DORMANT = 0.025  # a dormant unit's mean magnitude, as a share of its layer's
_NEAR_BOUND, _MOST_INPUTS = 0.99, 0.9  # a saturated unit is this near a bound, this often
# The middle of each bounded activation's range, and half its width.
_BOUNDED = {
    **dict.fromkeys(["tanh", "softsign"], (0.0, 1.0)),
    **dict.fromkeys(["sigmoid", "hardsigmoid"], (0.5, 0.5)),
}
ACTIVATIONS = frozenset(
    {*_BOUNDED, *"relu relu6 leaky_relu prelu elu selu celu gelu silu mish softplus".split()}
    | {"hardswish", "hardtanh"}
)


class Units:
    """Sums over the inputs, each as [members, units]."""

    def __init__(self, members: int, width: int) -> None:
        self._sums = torch.zeros(3, members, width, device="cpu")
        self._is_bounded = False

    def add(self, values: Tensor, function: str = "", member: int | None = None) -> None:
        """``values`` is [members, ..., units], or has only this ``member``."""
        rows = slice(None) if member is None else slice(member, member + 1)
        magnitude, near_bound, inputs = self._sums[:, rows]
        dims = list(range(1, values.dim() - 1))
        sums = values.abs().sum(dims, dtype=torch.float32)
        if is_surely_finite(sums):
            inputs += values[0, ..., 0].numel()
        else:
            sums = values.abs().nansum(dims, dtype=torch.float32)
            inputs += (~values.isnan()).sum(dims).cpu()
        magnitude += sums.cpu()
        if function in _BOUNDED:
            self._is_bounded, (middle, half) = True, _BOUNDED[function]
            near_bound += ((values - middle).abs_() >= _NEAR_BOUND * half).sum(dims).cpu()

    def marks(self) -> dict[str, Tensor]:
        """1 for each dormant or saturated unit, and NaN for one that has seen nothing."""
        magnitude, near_bound, inputs = self._sums
        unseen = torch.where(inputs > 0, 0.0, torch.nan)
        marks = {"dormant": (magnitude <= _DORMANT * magnitude.mean(1, keepdim=True)) + unseen}
        if self._is_bounded:
            marks["saturated"] = (near_bound >= _MOST_INPUTS * inputs) + unseen
        return marks


def unit_dim_of(layer: nn.Module | None) -> int:
    """A convolution's units are its channels."""
    window = getattr(layer, "__dict__", {}).get("kernel_size")
    return -1 - len(window) if isinstance(window, tuple) else -1


def agent_axis(stack: Node) -> tuple[int, int] | None:
    """Of a multi-agent net's stack: where the agents lie in the net's input, and their number."""
    if not (stack.stack and stack.stack.noun == "agents" and stack.parent):
        return None
    dim = getattr(stack.parent.module, "__dict__", {}).get("agent_dim", -2)
    return (dim, stack.stack.shared_by or stack.stack.size) if isinstance(dim, int) else None
