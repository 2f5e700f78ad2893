"""Finds out by trial which shares of an operator's arguments give an agent's share of its result.

This covers every operator that treats the agents alike and apart, from ``tanh`` to ``conv2d``,
with no rule for each. It is run whole and on shares, on random values, and the results compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from vmapinfo.export.shares import Call, Cut, Cuts, Seat, Share, traced

_MAX_CHOICES = 100
_ROUNDS = 2

Values = dict[fx.Node, Any]


def find_by_trial(node: fx.Node, whole: Call, cuts: Cuts, seat: Seat) -> Call | None:
    """The first choice of shares that gives several agents theirs, or None."""
    nodes = [share.node for share in whole.shares()]
    rounds = [{node: _random(node.meta.get("val")) for node in nodes} for _ in range(_ROUNDS)]
    if any(value is None for value in rounds[0].values()):
        return None
    results = [_run(whole, values, seat, "cpu") for values in rounds]
    if any(result is None for result in results):
        return None
    seats = [seat._replace(number=number) for number in {0, seat.number, seat.agents - 1}]
    has_values = "empty" not in str(node.target)

    def agrees(call: Call, at: int, seat: Seat, device: str) -> bool:
        got = _run(call, rounds[at], seat, device)
        return got is not None and all(
            _is_same(
                got if place is None else got[place],
                seat.take(results[at] if place is None else results[at][place], cut),
                by_value=has_values and device != "meta",
            )
            for place, cut in cuts.items()
        )

    for call in itertools.islice(_choices(node, whole, cuts, seat.agents), _MAX_CHOICES):
        # Shapes first: some kernels trust their caller, and would read out of bounds.
        if agrees(call, 0, seat, "meta") and all(
            agrees(call, at, other, "cpu") for at in range(_ROUNDS) for other in seats
        ):
            return call
    return None


def _choices(node: fx.Node, whole: Call, cuts: Cuts, agents: int) -> Iterator[Call]:
    """The call with each tensor whole or cut in a dimension of the right size, likeliest first."""
    place, cut = next(iter(cuts.items()))
    result = node.meta["val"] if place is None else node.meta["val"][place]
    size = traced(result.shape[cut.dim])
    options = []
    for share in whole.shares():
        shape = getattr(share.node.meta["val"], "shape", ())
        dims = [dim for dim, own in enumerate(shape) if traced(own) == size]
        broadcast = cut.dim + len(shape) - result.dim()
        likely = [dim for dim in dict.fromkeys((broadcast, cut.dim)) if dim in dims]
        options.append([*likely, None, *(dim for dim in dims if dim not in likely)])
    args = list(whole.args)
    for at, argument in enumerate(whole.target._schema.arguments[: len(args)]):
        if argument.name == "size" and len(args[at]) == result.dim():  # as of expand or zeros
            sizes = args[at] = list(args[at])
            if sizes[cut.dim] == size:
                sizes[cut.dim] = size // agents
    resized = whole._replace(args=tuple(args))
    # All in the same dimension, as for a join, is worth trying before the many mixtures.
    alike = [[dim if dim in own else None for own in options] for dim in range(result.dim())]
    first = [own[0] for own in options]
    for choice in itertools.chain([first], alike, itertools.product(*options)):
        chosen = iter([None if dim is None else Cut(dim, cut.run) for dim in choice])
        yield Call(whole.target, *resized.bind(lambda s, c=chosen: Share(s.node, next(c))))


def _run(call: Call, values: Values, seat: Seat, device: str) -> Any:
    def value_of(share: Share) -> Any:
        value = values[share.node]
        return seat.take(value, share.cut).to(device) if isinstance(value, Tensor) else value

    args, kwargs = map_aggregate(
        call.bind(value_of), lambda x: torch.device(device) if isinstance(x, torch.device) else x
    )
    try:
        return call.target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError):  # these do not fit together
        return None


def _is_same(ours: Tensor, theirs: Tensor, by_value: bool) -> bool:
    return ours.shape == theirs.shape and (
        not by_value or torch.allclose(ours.double(), theirs.double(), equal_nan=True)
    )


def _random(like: Any) -> Any:
    """A value like a traced one, or None. Whole numbers are 0 or 1, so that they are indices.

    Floats are doubles, which are exact enough to compare and stay clear of vendors' kernels.
    """
    if not isinstance(like, Tensor):
        return None if isinstance(like, (list, tuple)) else traced(like)
    shape = [traced(size) for size in like.shape]
    if None in shape:
        return None
    values = torch.randn(shape, dtype=torch.float64, device="cpu")
    return values if like.is_floating_point() else (values < 0).to(like.dtype)
