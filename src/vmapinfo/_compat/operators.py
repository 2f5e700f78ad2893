"""What the guard and the tracer need to know about each operator, worked out once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat import dispatch
from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.dispatch import argument_names, composite_kernel, written_arguments

# These update running statistics without declaring it.
BATCH_NORMS = frozenset(
    {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats"}
    | {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}
)

# cuDNN's recurrent layers have a generator of their own, which this seeds from the device's.
SEEDS_RNN_DROPOUT = "_cudnn_init_dropout_state"

_BUILT_IN = ("aten", "prim", "profiler")


@dataclass(slots=True, eq=False, repr=False)
class Operator:
    """One overload of an operator. ``writes`` has the position and name of what it writes to."""

    overload: Any
    name: str
    namespace: str
    writes: tuple[tuple[int, str], ...] = ()
    is_view: bool = False
    rearranges: bool = False  # changes its argument's shape in place, and none of its data
    is_pointwise: bool = False
    is_higher_order: bool = False
    composite: Callable[..., Any] | None = None
    is_view_copy: bool = False
    is_in_place: bool = False  # it writes to its first argument, a tensor, and to nothing else
    takes_tensor: bool = True  # besides one to write its result to
    returns_tensor: bool = True
    may_draw: bool = True  # random numbers
    dropout_state: int | None = None  # the position of a generator's state, which it advances
    rule: Callable[..., Any] | None = None  # its results' shapes, if it stands in for another

    @property
    def label(self) -> str:
        return self.name if self.is_higher_order else f"{self.namespace}.{self.name}"

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if self.name in BATCH_NORMS and len(args) > 5 and not args[5]:  # not training
            return []
        return tensors_in(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes]
        )


_KNOWN: dict[int, tuple[Operator, Any]] = {}


def describe(op: Any) -> Operator:
    known = _KNOWN.get(id(op))
    if known is None:
        known = _KNOWN[id(op)] = (_describe(op), op)
    return known[0]


def _describe(op: Any) -> Operator:
    if dispatch.is_higher_order(op):
        return Operator(op, op.name(), "higher_order", is_higher_order=True)
    namespace, name = op.namespace, op.overloadpacket.__name__
    writes, names = written_arguments(op), argument_names(op)
    if name in BATCH_NORMS:
        writes = tuple(pair for pair in enumerate(names) if pair[1].startswith("running_"))
    elif namespace == "c10d" and name.endswith("_"):  # a collective fills its first argument
        writes = ((0, names[0]),)
    elif name == "irecv":
        writes = ((0, "tensor"),)
    schema = op._schema
    rearranges = torch.Tag.inplace_view in op.tags and not name.startswith(("resize", "set"))
    writes = () if rearranges or name == "set_" else writes
    return Operator(
        op,
        name,
        namespace,
        writes,
        op.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        rearranges,
        torch.Tag.pointwise in op.tags,
        composite=composite_kernel(op),
        is_view_copy=torch.Tag.view_copy in op.tags,
        is_in_place=writes == ((0, "self"),) and str(schema.arguments[0].type) == "Tensor",
        takes_tensor=any("Tensor" in str(a.type) and not a.is_out for a in schema.arguments),
        returns_tensor=any("Tensor" in str(result.type) for result in schema.returns),
        may_draw=torch.Tag.nondeterministic_seeded in op.tags or namespace not in _BUILT_IN,
        dropout_state=names.index("dropout_state") if "dropout_state" in names else None,
    )
