"""Finds layers by path, and derives those that are not stored: single members and second places."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from math import prod
from typing import Any, Protocol, TypeVar

from vmapinfo._base.errors import UnknownPathError
from vmapinfo._base.words import listed
from vmapinfo._summary.layer import ALL_MEMBERS, Layer, OutputStats, Stack, Stats, Weight, join_path

ANY_LEVELS = "**"
_MATCHES_LISTED = 8


class Tree(Protocol):
    """What a path needs of a tree: a summary's ``Layer``, or the ``Node`` of a live model."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...
    @property
    def stack(self) -> Stack | None: ...
    @property
    def children(self) -> Sequence[Any]: ...
    def walk(self) -> Iterator[Tree]: ...


T = TypeVar("T", bound=Tree)
PerMember = TypeVar("PerMember", Stats, OutputStats)


def follow(root: T, path: str, first_place: Callable[[T], T]) -> tuple[T, list[tuple[T, str]]]:
    """The layer at a path, and each layer on the way to it with the name that was taken there.

    From a stack that name is ``*`` or a number, whose range the caller checks. ``first_place``
    gives the place where a shared module's children are stored. ``**`` spans any levels, and must
    leave one match.
    """
    if not isinstance(path, str):
        raise TypeError(f"a path is text, such as 'agent_networks.0', not {type(path).__name__}")
    layer, steps = first_place(root), []
    for name in path.split(".") if path else ():
        child = _child(layer, name)
        if child is None and name == ANY_LEVELS:
            return follow(root, _only_match(root, path, first_place), first_place)
        if child is None:
            raise _unknown(root, path, layer)
        steps.append((layer, name))
        layer = first_place(child)
    return layer, steps


def _child(layer: T, name: str) -> T | None:
    wanted = ALL_MEMBERS if layer.stack and name.isdecimal() else name
    return next((child for child in layer.children if child.name == wanted), None)


def _only_match(root: T, pattern: str, first_place: Callable[[T], T]) -> str:
    matches = list(_matches(root, pattern.split("."), first_place))
    if not matches:
        raise _unknown(root, pattern, root)
    if len(matches) > 1:
        raise UnknownPathError(
            f"{pattern!r} matches {len(matches):,} layers; add a name that tells them apart: "
            + listed([repr(match) for match in matches], _MATCHES_LISTED)
        )
    return matches[0]


def _matches(root: T, names: list[str], first_place: Callable[[T], T]) -> Iterator[str]:
    """A module in several places is one match, under the first path that fits."""
    pending: list[tuple[T, str, int, tuple[str, ...]]] = [(root, "", 0, ())]
    seen = set()
    while pending:
        layer, path, matched, members = pending.pop()
        layer = first_place(layer)
        if (layer.path, matched, members) in seen:
            continue
        seen.add((layer.path, matched, members))
        if matched == len(names):
            yield path
        elif (name := names[matched]) == ANY_LEVELS:
            below = reversed(layer.children)
            pending += [(child, join_path(path, child.name), matched, members) for child in below]
            pending.append((layer, path, matched + 1, members))
        elif (child := _child(layer, name)) is not None:
            if layer.stack and name != ALL_MEMBERS:
                if int(name) >= (layer.stack.shared_by or layer.stack.size):
                    continue
                members += (f"{layer.path}.{name}",)
            pending.append((child, join_path(path, name), matched + 1, members))


def is_at_or_below(path: str, pattern: str) -> bool:
    """For paths that come without their tree."""
    names = pattern.split(".") if pattern else []
    parts = (r"([^.]+\.)*" if name == ANY_LEVELS else re.escape(f"{name}.") for name in names)
    return re.match("".join(parts), f"{path}.") is not None


def find(root: Layer, path: str) -> Layer:
    _, steps = follow(root, path, lambda at: at if at.same_as is None else find(root, at.same_as))
    layer = root
    for _, name in steps:
        if not layer.stack or name == ALL_MEMBERS:
            layer = next(child for child in children_of(root, layer) if child.name == name)
        elif int(name) < layer.stack.size:
            layer = member(layer, int(name))
        else:
            raise _unknown(root, path, layer)
    return layer


def children_of(root: Layer, layer: Layer) -> tuple[Layer, ...]:
    """The children of a layer, also where they are stored only at the module's first place."""
    if layer.same_as is None:
        return layer.children
    return tuple(_second_place(child, layer) for child in find(root, layer.same_as).children)


def _second_place(first: Layer, parent: Layer) -> Layer:
    weights = tuple(
        replace(
            weight,
            count=0,
            nbytes=0,
            stats=None,
            batched_stats=None,
            tied_to=join_path(first.path, weight.name),
        )
        for weight in first.weights
    )
    return replace(
        first,
        path=join_path(parent.path, first.name),
        same_as=first.path if first.same_as is None else first.same_as,
        weights=weights,
        children=(),
        input_shapes=(),
        output_shapes=(),
        calls=0,
        order=None,
        own_macs=None,
        own_backward_macs=None,
        own_saved_bytes=None,
        output_stats=None,
        own_nanoseconds=None,
        own_backward_nanoseconds=None,
    )


def member(stack: Layer, index: int) -> Layer:
    """Member ``index`` of a stack, as a layer of its own."""
    return _select(stack.children[0], stack.path, str(index), len(stack.stacks), index)


def member_path(path: str, sizes: Sequence[int], position: int) -> str:
    """``path`` with its stars filled in for the member at a flat position in these stacks."""
    names = path.split(".")
    stars = [at for at, name in enumerate(names) if name == ALL_MEMBERS]
    for at, size in zip(reversed(stars), reversed(sizes), strict=False):
        position, index = divmod(position, size)
        names[at] = str(index)
    return ".".join(names)


def _select(layer: Layer, parent_path: str, name: str, axis: int, index: int) -> Layer:
    path = join_path(parent_path, name)
    sizes = [stack.size for stack in layer.stacks]

    def share(total: int | None) -> int | None:
        return None if total is None else _share(total, sizes[axis], index)

    return replace(
        layer,
        name=name,
        path=path,
        stacks=layer.stacks[:axis] + layer.stacks[axis + 1 :],
        weights=tuple(_select_weight(weight, sizes, axis, index) for weight in layer.weights),
        children=tuple(_select(child, path, child.name, axis, index) for child in layer.children),
        own_macs=share(layer.own_macs),
        own_backward_macs=share(layer.own_backward_macs),
        own_saved_bytes=share(layer.own_saved_bytes),
        own_nanoseconds=share(layer.own_nanoseconds),
        own_backward_nanoseconds=share(layer.own_backward_nanoseconds),
        output_stats=layer.output_stats and _select_stats(layer.output_stats, sizes, axis, index),
    )


def _share(total: int, parts: int, index: int) -> int:
    """An even share, with the remainder on the first parts so that the shares add up."""
    return total // parts + (index < total % parts)


def _select_weight(weight: Weight, sizes: list[int], axis: int, index: int) -> Weight:
    stored = weight.stored[axis]
    counts_here = index < stored  # a weight that members share counts at the first of them
    with_batched = [*sizes, weight.batched.size] if weight.batched else sizes
    return replace(
        weight,
        count=_share(weight.count, stored, index) if counts_here else 0,
        nbytes=_share(weight.nbytes, stored, index) if counts_here else 0,
        stored=weight.stored[:axis] + weight.stored[axis + 1 :],
        tied_to=weight.tied_to or (None if counts_here else "member 0"),
        stats=weight.stats and _select_stats(weight.stats, sizes, axis, index),
        batched_stats=weight.batched_stats
        and _select_stats(weight.batched_stats, with_batched, axis, index),
    )


def _select_stats(stats: PerMember, sizes: list[int], axis: int, index: int) -> PerMember:
    inner = prod(sizes[axis + 1 :])
    starts = range(index * inner, prod(sizes), sizes[axis] * inner)

    def pick(values: tuple[Any, ...] | None) -> Any:
        return values and tuple(value for at in starts for value in values[at : at + inner])

    return type(stats)(*(pick(getattr(stats, column.name)) for column in fields(stats)))


def _unknown(root: Tree, path: str, reached: Tree) -> UnknownPathError:
    import difflib

    message = f"no layer at {path!r}."
    if reached.stack:
        last = reached.stack.size - 1
        members = f"members 0 to {last}" if last else "one member, 0"
        message += f" {reached.path or 'The model'} has {members}; '*' stands for all."
    known = [layer.path for layer in root.walk() if layer.path]
    nearest = difflib.get_close_matches(path, known, n=3, cutoff=0.4)
    nearest = nearest or [child.path for child in reached.children[:3]] or [reached.path]
    return UnknownPathError(f"{message} Nearest paths: {', '.join(map(repr, nearest))}")
