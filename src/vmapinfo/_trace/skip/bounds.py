"""The range of a skipped result's values, as far as its recipe tells without computing it.

Bounds serve to pass checks. They take it that finite values lead to finite ones, so overflow and
underflow go unseen.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors
from vmapinfo._trace.placeholder import Spec
from vmapinfo._trace.skip.operators import base_name
from vmapinfo._trace.skip.recipes import Recipe, Source, ancestry, tensor_from

Bounds = tuple[float, float]

ANYTHING: Bounds = (-math.inf, math.inf)
_TRUE, _FALSE, _EITHER = (1, 1), (0, 0), (0, 1)
_TINY = 1e-30
_MAX_DEPTH = 24
_MAX_READ = 2**24  # elements of given tensors that are read to see that they are finite

_FIXED: dict[str, Bounds] = {
    **dict.fromkeys(["_softmax", "sigmoid", "rand", "rand_like", "bernoulli"], (0, 1)),
    **dict.fromkeys(["exp", "softplus", "exponential"], (_TINY, math.inf)),
    **dict.fromkeys(["abs", "relu"], (0, math.inf)),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "isnan", "isinf"], (0, 0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], (1, 1)),
    "tanh": (-1, 1),
}
# Each value of the result is one of the first argument's.
_PICKS = frozenset(
    "clone _to_copy repeat flip roll gather index index_select amax amin max min sort topk "
    "all any".split()
)
_POSITIONS = frozenset("argmax argmin multinomial".split())
_BINARY: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": lambda a, b: (a[0] * b[0], a[1] * b[1]) if min(a[0], b[0]) > 0 else ANYTHING,
    "floor_divide": lambda a, b: (
        (0, a[1] // b[0]) if 0 <= a[0] <= a[1] < math.inf and b[0] >= 1 else ANYTHING
    ),
    "clamp_min": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "ge": lambda a, b: _TRUE if a[0] >= b[1] else _EITHER,
    "gt": lambda a, b: _TRUE if a[0] > b[1] else _EITHER,
    "le": lambda a, b: _TRUE if a[1] <= b[0] else _EITHER,
    "lt": lambda a, b: _TRUE if a[1] < b[0] else _EITHER,
    "eq": lambda a, b: _TRUE if a[0] == a[1] == b[0] == b[1] else _EITHER,
    "ne": lambda _, b: _TRUE if b == (math.inf, math.inf) else _EITHER,
    "bitwise_or": lambda a, b: _FALSE if a == b == _FALSE else ANYTHING,
    "bitwise_and": lambda a, b: _TRUE if a == b == _TRUE else ANYTHING,
}


def bounds_of(source: Source, spec: Spec, depth: int = 0) -> Bounds:
    recipe, signature = source.recipe, source.recipe.signature
    if recipe.products is not None:
        return bounds_of_values(tensor_from(source, spec))
    if signature is None:
        return (recipe.made_up and recipe.made_up.bounds) or ANYTHING
    products = [*(signature.inputs[at] for at in signature.written), *signature.created]
    if depth > _MAX_DEPTH or products[source.product].dtype != spec.dtype:
        return ANYTHING
    sources = iter(zip(recipe.sources, signature.inputs, strict=True))
    args = map_tensors(lambda _: _Operand(*next(sources), depth + 1), signature.args)
    name = base_name(signature.operator)
    if signature.written:
        low, high = _written(name, args)
    else:
        low, high = (
            ANYTHING
            if "alpha" in signature.kwargs
            else _through(name, args, source.product, spec.dtype)
        )
    return (low, high) if low <= high else ANYTHING  # inf - inf


def bounds_of_values(tensor: Tensor) -> Bounds:
    if tensor.is_complex() or tensor.is_meta or not tensor.numel():
        return ANYTHING
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    low, high = distinct.min().item(), distinct.max().item()
    return (low, high) if low <= high else ANYTHING  # NaN


class _Operand:
    def __init__(self, source: Source, spec: Spec, depth: int) -> None:
        self.source, self.spec, self.depth = source, spec, depth


def _bounds(argument: Any) -> Bounds:
    if isinstance(argument, _Operand):
        return bounds_of(argument.source, argument.spec, argument.depth)
    return (argument, argument) if isinstance(argument, (int, float)) else ANYTHING


def _written(name: str, args: Any) -> Bounds:
    """``inverse[order] = arange(n)`` fills an empty tensor, whose other values no program reads."""
    earlier = args[0].source.recipe.signature if isinstance(args[0], _Operand) else None
    is_blank = earlier is not None and "empty" in earlier.operator.name
    return _bounds(args[2]) if name == "index_put" and is_blank and not any(args[3:]) else ANYTHING


def _through(name: str, args: Any, product: int, dtype: torch.dtype) -> Bounds:
    if name in _FIXED:
        return _FIXED[name]
    if name == "arange" and len(args) == 1:
        return 0, math.ceil(args[0]) - 1
    if name in _POSITIONS or (name in ("max", "min", "sort", "topk") and product == 1):
        return 0, _positions(name, args) - 1
    if name in _PICKS and (name not in ("_to_copy", "all", "any") or _keeps_values(args[0], dtype)):
        return _bounds(args[0])
    if name in ("cat", "stack"):
        lows, highs = zip(*map(_bounds, args[0]), strict=True)
        return min(lows), max(highs)
    if name == "mul" and dtype is torch.bool:
        name = "bitwise_and"
    if name == "clamp" and len(args) == 2:
        name = "clamp_min"
    if name in ("eq", "ne") and all(isinstance(arg, _Operand) for arg in args):
        if (args[0].source, args[0].spec) == (args[1].source, args[1].spec):
            return _TRUE if name == "eq" else _FALSE  # a test for NaN
    if name == "remainder" and args[1] == 1 and not args[0].spec.dtype.is_floating_point:
        return 0, 0  # a test for whole numbers
    if (
        name in _BINARY
        and len(args) == 2
        and (dtype.itemsize > 2 or name not in ("add", "sub", "mul"))
    ):
        return _BINARY[name](_bounds(args[0]), _bounds(args[1]))
    return ANYTHING


def _positions(name: str, args: Any) -> int:
    """How many positions there are along the dimension that an operator chooses in."""
    shape = args[0].spec.shape or (1,)
    if name == "multinomial":
        return int(shape[-1])
    at = 2 if name == "topk" else 1
    dim = args[at] if len(args) > at else -1 if name == "topk" else None
    # Without a dimension that is sure, the whole tensor is a bound.
    return int(math.prod(shape) if dim is None else shape[dim])


def _keeps_values(operand: _Operand, dtype: torch.dtype) -> bool:
    return torch.promote_types(operand.spec.dtype, dtype) == dtype


def has_finite_origins(recipe: Recipe) -> bool:
    """Whether the given tensors that a result is made from are finite. Only so much is read."""
    budget, seen = _MAX_READ, set()
    for step in ancestry([recipe]):
        specs = step.signature.inputs if step.signature and step.sources else ()
        for source, spec in zip(step.sources, specs, strict=True):
            size = math.prod(spec.shape)
            is_new = source.recipe.products is not None and (source, spec) not in seen
            if is_new and spec.dtype.is_floating_point and 1 < size <= budget:
                seen.add((source, spec))
                budget -= size
                if not tensor_from(source, spec).sum(dtype=torch.float32).isfinite():
                    return False
    return True
