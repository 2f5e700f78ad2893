"""For one operator: the call that computes only an agent's share of its result."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from vmapinfo.export.shares import Call, Cut, Cuts, Seat, Share, is_static, shape_of, traced
from vmapinfo.export.trials import find_by_trial

aten: Any = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_RESHAPES = (*_VIEWS, aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
_JOINS = (aten.stack.default, aten.cat.default, aten.concat.default, aten.concatenate.default)


def whole_call(node: fx.Node, seat: Seat) -> Call:
    """All of a node's value. If it picks our agent, that needs only our agent's share."""
    args: Any = node.args
    if (dim := _picked_dim(node, seat)) is not None:
        share = Share(args[0], Cut(dim))
        drops_dim = node.target is aten.select.int
        return Call(aten.squeeze.dim, (share, dim), {}) if drops_dim else _alias(share)
    return _plain_call(node)


def _plain_call(node: fx.Node) -> Call:
    target = aten.reshape.default if node.target in _VIEWS else node.target  # strides may change
    shares: Any = map_arg((node.args, node.kwargs), Share)  # type: ignore[arg-type]
    return Call(target, *shares)


def share_call(node: fx.Node, cuts: Cuts, seat: Seat) -> Call | None:
    """Our agent's share of a node's value, if that can be had without all of it."""
    if (cut := cuts.get(None)) is not None:
        picked = _picked_dim(node, seat)
        # Two dimensions are as long as the team. Agents come after the batch, before features.
        if picked is not None and 0 < picked <= cut.dim:
            return None
        if node.target in _RESHAPES and (call := _reshaped(node, cut, seat)):
            return call
        if seat.has_one_turn(shape_of(node)[cut.dim], cut) and (call := _joined(node, cut, seat)):
            return call
    if not hasattr(node.target, "_schema"):
        return None
    return find_by_trial(node, _plain_call(node), cuts, seat)


def _picked_dim(node: fx.Node, seat: Seat) -> int | None:
    """The dimension in which this is ``x[:, ours]`` or ``x[:, ours : ours + 1]``."""
    args: Any = node.args
    if node.target not in (aten.select.int, aten.slice.Tensor, aten.narrow.default):
        return None
    if len(args) < 3 or args[2] not in (seat.number, seat.number - seat.agents):
        return None
    before, after = shape_of(args[0]), shape_of(node)
    is_one = node.target is aten.select.int or traced(after[args[1]]) == 1
    return args[1] % len(before) if is_one and seat.has_one_turn(before[args[1]], Cut(0)) else None


def _joined(node: fx.Node, cut: Cut, seat: Seat) -> Call | None:
    """Where the agents' results are put together, ours is one of the arguments."""
    args: Any = node.args
    rank = len(shape_of(node))
    if node.target is aten.select_scatter.default and args[2] % rank == cut.dim and cut.run == 1:
        if args[3] % seat.agents == seat.number:
            return Call(aten.unsqueeze.default, (Share(args[1]), cut.dim), {})
        return _alias(Share(args[0], cut))
    if node.target not in _JOINS:
        return None
    parts, dim = args[0], args[1] if len(args) > 1 else 0
    if dim % rank != cut.dim or len(parts) != seat.agents:
        return None
    ours = Share(parts[seat.number])
    if node.target is aten.stack.default:
        return Call(aten.unsqueeze.default, (ours, cut.dim), {})
    sizes = {traced(shape_of(part)[dim]) for part in parts}
    return _alias(ours) if sizes == {cut.run} else None


def _reshaped(node: fx.Node, cut: Cut, seat: Seat) -> Call | None:
    """The agents are as many elements apart before a reshape as after it."""
    source: Any = node.args[0]
    before, after = shape_of(source), shape_of(node)
    sizes = [traced(size) if is_static(size) else -1 for size in after]
    if sizes.count(-1) > 1 or None in map(traced, (*before, *after)):
        return None
    apart = cut.run * prod(map(traced, after[cut.dim + 1 :]))
    dim = max(dim for dim in range(len(before)) if prod(map(traced, before[dim:])) > apart)
    run, rest = divmod(apart, prod(map(traced, before[dim + 1 :])))
    # A run cannot take in the batch, whose size is not known yet.
    batch_moves = (-1 in sizes[cut.dim + 1 :]) == all(map(is_static, before[dim + 1 :]))
    if rest or traced(before[dim]) % (run * seat.agents) or batch_moves:
        return None
    sizes[cut.dim] = max(sizes[cut.dim] // seat.agents, -1)
    return Call(aten.reshape.default, (Share(source, Cut(dim, run)), sizes), {})


def _alias(share: Share) -> Call:
    return Call(aten.alias.default, (share,), {})
