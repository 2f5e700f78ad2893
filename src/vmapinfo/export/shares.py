"""For one operator: which share of its arguments gives one agent's share of its result?

A share keeps the agent dimension, at size 1, so that an operator's ``dim`` arguments stay valid.
Operators that pick or join agents, or that reshape, have a rule. Any other is tried on random
values, which covers all that treat the agents alike and apart, from ``tanh`` to ``conv2d``.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
_REGROUPS = (*RESHAPES, aten.flatten.using_ints, aten.unflatten.int)
_MAX_TRIALS = 100


class Cut(NamedTuple):
    """Where a tensor has its agents: along ``dim``, taking turns in runs of ``run`` entries.

    A run is longer than 1, or the turns repeat, where a reshape has merged dimensions.
    """

    dim: int
    run: int = 1


@dataclass(frozen=True)
class Share:
    """A node's value as an argument: the agent's share of it, or all of it if ``cut`` is None."""

    node: fx.Node
    cut: Cut | None = None


class Call(NamedTuple):
    """An operator, with a Share in the place of each node among its arguments."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Any

    def shares(self) -> list[Share]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [value for value in found if isinstance(value, Share)]

    def bind(self, value_of: Any) -> Any:
        """The arguments and keywords, with ``value_of(share)`` for each Share."""
        return map_aggregate(
            (self.args, self.kwargs), lambda x: value_of(x) if isinstance(x, Share) else x
        )


def take(tensor: Tensor, dim: int, run: int, index: int, count: int, repeats: bool) -> Tensor:
    """The share of agent ``index`` out of ``count``."""
    if not repeats:
        return tensor.narrow(dim, index * run, run)
    turns: Tensor = tensor.unflatten(dim, (-1, count, run))
    return turns.select(dim + 1, index).flatten(dim, dim + 1)


def is_static(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def shape_of(node: fx.Node) -> Any:
    return node.meta["val"].shape


def traced(size: Any) -> Any:
    """A symbolic number's value in the traced run, or None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size


class Rules:
    """Finds the calls that compute the share of agent ``index`` out of ``count``."""

    def __init__(self, index: int, count: int) -> None:
        self.index, self.count = index, count

    def whole(self, node: fx.Node) -> Call:
        """All of a node's value. If it picks our agent, that needs only our agent's share."""
        source: Any = node.args[0] if node.args else None
        if (dim := self._picked_dim(node)) is not None:
            drops_dim = node.target is aten.select.int
            share = Share(source, Cut(dim))
            return Call(aten.squeeze.dim, (share, dim), {}) if drops_dim else _alias(share)
        target = aten.reshape.default if node.target in RESHAPES else node.target
        return Call(target, map_arg(node.args, Share), map_arg(node.kwargs, Share))  # type: ignore

    def share(self, node: fx.Node, cuts: dict[int | None, Cut]) -> Call | None:
        """Our agent's share, if it can be had for less. ``cuts`` is by place in a tuple result."""
        cut = cuts.get(None)
        if cut is not None:
            picked = self._picked_dim(node)
            if picked is not None and picked <= cut.dim:  # agents come before their features
                return None
            if node.target in _REGROUPS and (call := self._reshaped(node, cut)):
                return call
            if self.is_one_each(shape_of(node)[cut.dim], cut) and (call := self._joined(node, cut)):
                return call
        return self._tried(node, cuts) if hasattr(node.target, "_schema") else None

    def is_one_each(self, size: Any, cut: Cut) -> bool:
        """Whether each agent has one turn in this dimension."""
        return is_static(size) and traced(size) == self.count * cut.run

    def _picked_dim(self, node: fx.Node) -> int | None:
        """The dimension in which this is ``x[:, index]`` or ``x[:, index : index + 1]``."""
        spans: dict[Any, Any] = {
            aten.select.int: [(self.index,), (self.index - self.count,)],
            aten.slice.Tensor: [(self.index, self.index + 1)],
            aten.narrow.default: [(self.index, 1)],
        }
        if tuple(node.args[2:]) not in spans.get(node.target, ()):
            return None
        source, dim = node.args[:2]
        shape = shape_of(source)  # type: ignore[arg-type]
        return dim % len(shape) if self.is_one_each(shape[dim], Cut(0)) else None  # type: ignore

    def _joined(self, node: fx.Node, cut: Cut) -> Call | None:
        """Where the agents' results are put together, ours is one of the arguments."""
        args: Any = node.args
        rank = len(shape_of(node))
        if node.target is aten.select_scatter.default and args[2] % rank == cut.dim:
            if cut.run == 1 and args[3] % self.count == self.index:
                return Call(aten.unsqueeze.default, (Share(args[1]), cut.dim), {})
            return _alias(Share(args[0], cut)) if cut.run == 1 else None
        if node.target not in (aten.stack.default, aten.cat.default, aten.concat.default):
            return None
        parts, dim = (*args, node.kwargs.get("dim", 0))[:2]
        if dim % rank != cut.dim or len(parts) != self.count:
            return None
        ours = Share(parts[self.index])
        if node.target is aten.stack.default:
            return Call(aten.unsqueeze.default, (ours, cut.dim), {})
        sizes = [traced(shape_of(part)[dim]) for part in parts]
        return _alias(ours) if sizes == [cut.run] * self.count else None

    def _reshaped(self, node: fx.Node, cut: Cut) -> Call | None:
        """The agents are as many elements apart before a reshape as after it."""
        source: Any = node.args[0]
        before, after = shape_of(source), shape_of(node)
        sizes = [traced(size) if is_static(size) else -1 for size in after]
        if sizes.count(-1) > 1 or None in map(traced, (*before, *after)):
            return None
        apart = cut.run * prod(map(traced, after[cut.dim + 1 :]))
        for dim in reversed(range(len(before))):
            inside = prod(map(traced, before[dim + 1 :]))
            if inside * traced(before[dim]) > apart:
                run = apart // inside
                # A run cannot be as long as the batch, whose size is not known yet.
                same_side = (-1 in sizes[cut.dim + 1 :]) != all(map(is_static, before[dim + 1 :]))
                if apart % inside or traced(before[dim]) % (run * self.count) or not same_side:
                    return None
                sizes[cut.dim] = max(sizes[cut.dim] // self.count, -1)
                return Call(aten.reshape.default, (Share(source, Cut(dim, run)), sizes), {})
        return None

    def _tried(self, node: fx.Node, cuts: dict[int | None, Cut]) -> Call | None:
        """The first choice of shares that gives each agent its share, on random values."""
        whole = self.whole(node)
        values = [{s.node: _random(s.node.meta.get("val")) for s in whole.shares()} for _ in "ab"]
        if any(value is None for value in values[0].values()):
            return None
        results = [self._run(whole, trial, 0) for trial in values]
        if any(result is None for result in results):
            return None
        for call in itertools.islice(self._choices(node, whole, cuts), _MAX_TRIALS):
            if all(
                self._agrees(self._run(call, trial, index), result, cuts, index, node)
                for trial, result in zip(values, results, strict=True)
                for index in {0, self.index, self.count - 1}
            ):
                return call
        return None

    def _choices(self, node: fx.Node, whole: Call, cuts: dict[int | None, Cut]) -> Iterator[Call]:
        """The call with each tensor cut in a dimension of the right size, likeliest first."""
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
        for at, argument in enumerate(node.target._schema.arguments[: len(args)]):  # type: ignore
            if argument.name == "size" and len(args[at]) == result.dim():  # as of expand or zeros
                sizes = args[at] = list(args[at])
                if sizes[cut.dim] == size:
                    sizes[cut.dim] = size // self.count
        # All in the same dimension, as for a join, is worth trying before the many mixtures.
        alike = [[dim if dim in own else None for own in options] for dim in range(result.dim())]
        first = [own[0] for own in options]
        for choice in itertools.chain([first], alike, itertools.product(*options)):
            chosen = iter([None if dim is None else Cut(dim, cut.run) for dim in choice])
            resized = Call(whole.target, tuple(args), whole.kwargs)
            yield Call(whole.target, *resized.bind(lambda s, c=chosen: Share(s.node, next(c))))

    def _take(self, tensor: Any, cut: Cut | None, index: int) -> Any:
        return tensor if cut is None else take(tensor, *cut, index, self.count, True)

    def _run(self, call: Call, values: dict[fx.Node, Any], index: int) -> Any:
        args, kwargs = call.bind(lambda share: self._take(values[share.node], share.cut, index))
        try:
            return call.target(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError):  # these shares do not fit together
            return None

    def _agrees(
        self, got: Any, whole: Any, cuts: dict[int | None, Cut], index: int, node: fx.Node
    ) -> bool:
        if got is None:
            return False
        for place, cut in cuts.items():
            ours, theirs = (got, whole) if place is None else (got[place], whole[place])
            theirs = self._take(theirs, cut, index)
            if ours.shape != theirs.shape:
                return False
            close = 1e-4 if ours.dtype.itemsize > 2 else 3e-2
            is_close = torch.allclose(ours.double(), theirs.double(), close, close, equal_nan=True)
            if not is_close and "empty" not in str(node.target):
                return False
        return True


def _alias(share: Share) -> Call:
    return Call(aten.alias.default, (share,), {})


def _random(like: Any) -> Any:
    """A value like a traced one, or None. Whole numbers are 0 or 1, so that they are indices."""
    if not isinstance(like, Tensor):
        return None if isinstance(like, (list, tuple)) else traced(like)
    shape = [traced(size) for size in like.shape]
    if None in shape:
        return None
    values = torch.rand(shape, device=like.device)
    return (values - 0.25 if like.is_floating_point() else values < 0.5).to(like.dtype)
