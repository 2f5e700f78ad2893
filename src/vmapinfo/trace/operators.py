"""What the tracer needs to know about each operator, worked out once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vmapinfo import internals
from vmapinfo.trace.macs import Formula, formula_for, may_multiply

# These update running statistics without declaring it.
BATCH_NORMS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
)


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    label: str
    is_aten: bool
    formula: Formula | None
    may_multiply: bool
    writes: tuple[tuple[int, str], ...] = ()
    is_view: bool = False
    rearranges: bool = False  # changes its argument's shape in place, and none of its data
    is_pointwise: bool = False
    is_higher_order: bool = False
    composite: Callable[..., Any] | None = None

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.name in BATCH_NORMS and len(args) > 5 and not args[5]:  # not training
            return []
        return tensors_in(
            args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes
        )


_KNOWN: dict[int, tuple[Operator, Any]] = {}


def describe(op: Any) -> Operator:
    known = _KNOWN.get(id(op))
    if known is None:
        known = _KNOWN[id(op)] = (_describe(op), op)
    return known[0]


def _describe(op: Any) -> Operator:
    if internals.is_higher_order(op):
        name = op.name()
        return Operator(
            name, name, False, formula_for("higher_order", name), True, is_higher_order=True
        )
    namespace, name = op.namespace, op.overloadpacket.__name__
    writes = internals.written_arguments(op)
    if name in BATCH_NORMS:
        arguments = enumerate(internals.argument_names(op))
        writes = tuple(pair for pair in arguments if pair[1].startswith("running_"))
    rearranges = torch.Tag.inplace_view in op.tags and not name.startswith(("resize", "set"))
    return Operator(
        name,
        f"{namespace}.{name}",
        namespace == "aten",
        formula_for(namespace, name),
        may_multiply(namespace, name),
        () if rearranges or name == "set_" else writes,
        op.is_view or name == "_unsafe_view",
        rearranges,
        torch.Tag.pointwise in op.tags,
        composite=internals.composite_kernel(op),
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            if value and type(value[0]) is not int:
                found += tensors_in(value)
        elif kind not in internals.ATOMS and isinstance(value, Tensor):
            found.append(value)
    return found
