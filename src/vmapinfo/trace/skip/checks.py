"""What a skippable operator demands of its arguments' values. Skipping it must not hide that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo.compat.operators import Operator
from vmapinfo.trace.skip.skippable import LOOKUPS, base_name

INDEX_DTYPES = (torch.int64, torch.int32)
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
CHECKING = LOOKUPS | _DIVISIONS | {"multinomial", "normal", "bernoulli", "binary_cross_entropy"}


class Demand(NamedTuple):
    """All values of ``tensor`` lie from ``low`` to ``high``, or equal ``exempt``."""

    tensor: Tensor
    low: float
    high: float
    exempt: int | None = None


def demands(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Demand]:
    name = base_name(operator)
    if name == "embedding":
        yield Demand(args[1], 0, len(args[0]) - 1)
    elif name.startswith("nll_loss") and name.endswith("forward"):
        yield Demand(args[1], 0, args[0].shape[min(1, args[0].dim() - 1)] - 1, args[4])
    elif name in ("index", "index_put", "_index_put_impl"):
        pairs = zip(args[1], args[0].shape, strict=False)
        yield from (Demand(index, -n, n - 1) for index, n in pairs if index is not None)
    elif name in LOOKUPS and "backward" not in name:
        yield Demand(args[2], 0, (args[0].shape[args[1]] if args[0].dim() else 1) - 1)
    elif name == "multinomial":
        yield Demand(args[0], 0, math.inf)
    elif name == "normal" and len(args) > 1 and isinstance(args[1], Tensor):
        yield Demand(args[1], 0, math.inf)
    elif name == "binary_cross_entropy":
        yield from (Demand(tensor, 0, 1) for tensor in args[:2])
    elif name == "bernoulli" and isinstance(args[-1], Tensor) and len(args) > bool(operator.writes):
        yield Demand(args[-1], 0, 1)
    elif name in _DIVISIONS and isinstance(args[1], Tensor):
        is_whole = not any(torch.is_tensor(a) and a.is_floating_point() for a in args[:2])
        if is_whole and (name != "div" or kwargs.get("rounding_mode")):
            yield Demand(args[1], 1, math.inf)


def selects_by_mask(name: str, args: Sequence[Any]) -> bool:
    """Indexing with a mask gives, or takes, as many values as the mask has set."""
    if name not in ("index", "index_put", "_index_put_impl"):
        return False
    return any(index is not None and index.dtype not in INDEX_DTYPES for index in args[1])
