"""Takes the rows that say nothing out of the compact table, and puts the rest in run order."""

from __future__ import annotations

import math
from dataclasses import replace
from operator import attrgetter

from vmapinfo.layer import NOT_RUN, TARGET
from vmapinfo.render.keys import distribution_of, has_keys
from vmapinfo.render.rows import SAME_AS, TIED_TO, Row
from vmapinfo.render.stacks import CONTAINERS, stacks_below

WRAPPERS, WEIGHTLESS = "wrappers", "weightless layers"
_LONGEST_PREFIX, _HELPERS = 12, 2
_CALLS = attrgetter("calls")
_EMPTY_TYPES = CONTAINERS | {"ParameterDict", "ParameterList", "Identity", "TensorDictModule"}


def _is_network(row: Row) -> bool:
    """Whether the row has weights, products, a stack or a tie, or is above a row that has."""
    totals = row.totals
    if totals.params or totals.targets or totals.macs or totals.lazy or totals.uncounted:
        return True
    if row.stacks or any(tag.startswith((SAME_AS, TIED_TO)) for tag in row.tags):
        return True
    return any(map(_is_network, row.children))


def _matters(row: Row, buffers: bool) -> bool:
    """Whether some column would not add up without the row."""
    totals = row.totals
    in_backward = totals.saved_bytes or totals.backward_macs or totals.backward_uncounted
    return bool(in_backward or (buffers and totals.buffers)) or _is_network(row)


def prune(row: Row, folded: dict[str, int], every_weightless: bool, buffers: bool) -> None:
    """Removes weightless layers: those that did nothing, or all that stand beside weights."""
    every_weightless = every_weightless and _is_network(row)
    a_sibling_ran = any(map(_CALLS, row.children))
    kept = []
    for child in row.children:
        if child.children:
            prune(child, folded, every_weightless, buffers)
        is_spare = not child.each and (every_weightless or _is_idle(child, a_sibling_ran))
        if is_spare and not _matters(child, buffers):
            folded[WEIGHTLESS] += len(child.flat())
        else:
            kept.append(child)
    row.children = kept


def _is_idle(row: Row, a_sibling_ran: bool) -> bool:
    if row.name.startswith("_") or NOT_RUN in row.tags:
        return True
    if row.children or row.layer is None:
        return False
    if row.layer.in_keys and distribution_of(row.layer):
        return not row.distribution  # the policy above names it
    never_ran = a_sibling_ran and not row.calls and row.layer.same_as is None
    return never_ran or (row.type in _EMPTY_TYPES and not row.out_keys)


def sort_by_run(row: Row) -> float:
    """Returns when the row first ran. One that did not, or a target, stays after its neighbour."""
    first = math.inf if row.layer is None or row.layer.order is None else row.layer.order
    if len(row.children) <= 1:
        return min(first, sort_by_run(row.children[0])) if row.children else first
    ranks, rank = {}, -1.0
    for child in row.children:
        ran = sort_by_run(child)
        first = min(first, ran)
        if child.layer is None and not (child.weights or child.children):
            rank = math.inf  # the parent's own operations
        elif ran < math.inf and TARGET not in child.tags:
            rank = ran
        ranks[child] = rank
    row.children.sort(key=ranks.__getitem__)
    return first


def merge_wrappers(
    row: Row, folded: dict[str, int], is_top: bool = True, keyed: bool = False
) -> None:
    """Makes one row of each chain of wrappers. ``keyed`` is true inside a TensorDict module."""
    calls_one_module = has_keys(row) and [child.name for child in row.children] == ["module"]
    row.is_wrapper = calls_one_module or row.type in CONTAINERS or not row.type
    keyed = calls_one_module or (keyed and row.is_wrapper)
    if not (is_top or row.is_wrapper or _is_network(row)) and len(row.flat()) <= _HELPERS + 1:
        folded[WEIGHTLESS] += sum(child.repeats for child in row.flat()[1:] if child.layer)
        row.children = []  # such as the softplus of a parameter extractor
    if row.stacks and row.out_keys and row.children:  # both are long, so each gets a row
        members = replace(row, name="", in_keys=(), out_keys=(), distribution="", run=1)
        row.children, row.stacks, row.tags, row.config = [members], (), (), ""
        row.is_wrapper = True
    for child in row.children:
        if TARGET in child.tags:
            _shorten_target(child, row.children)
    for child in row.children:
        if child.children:
            merge_wrappers(child, folded, False, keyed)
    if keyed:
        _lift_only_network(row, folded)
    while len(row.children) == 1 and _merge_only_child(row, is_top, keyed):
        folded[WRAPPERS] += row.repeats
    if keyed:
        is_one_network = sum(map(_is_network, row.children)) == 1
        for child in row.children:
            if child.name == "module" or (is_one_network and child.name.isdecimal()):
                child.name = ""


def _shorten_target(target: Row, siblings: list[Row]) -> None:
    name = target.name.removeprefix("target_")
    online = next((row for row in siblings if row.name == name and row is not target), None)
    tags = [tag for tag in target.tags if tag != TARGET]
    target.tags = (f"{target.totals.targets:,} targets", *tags)
    target.in_keys = target.out_keys = ()
    target.distribution = ""
    if online and (online.type, online.stacks) == (target.type, target.stacks):
        target.type, target.config, target.stacks = f"as {name}", "", ()
    elif target.layer:
        target.stacks_inside = list(stacks_below(target.layer))


def _is_plain_wrapper(row: Row) -> bool:
    return bool(row.is_wrapper and row.children and row.run == 1) and not (
        row.stacks or row.out_keys or row.tags
    )


def _lift_only_network(row: Row, folded: dict[str, int]) -> None:
    """Opens a wrapper that has only weightless siblings, such as a policy's parameter extractor."""
    networks = [child for child in row.children if _is_network(child)]
    if len(networks) == 1 < len(row.children) and _is_plain_wrapper(wrapper := networks[0]):
        at = row.children.index(wrapper)
        for child in row.children:
            child.name = "" if child.name.isdecimal() else child.name
        row.children[at : at + 1] = _called(wrapper)
        folded[WRAPPERS] += wrapper.repeats


def _called(wrapper: Row) -> list[Row]:
    for child in wrapper.children:
        child.calls = child.calls or wrapper.calls
    return wrapper.children


def _merge_only_child(row: Row, is_top: bool, keyed: bool) -> bool:
    (child,) = row.children
    is_anonymous = child.name in ("", "module") or (keyed and child.name.isdecimal())
    if _is_plain_wrapper(child) and (is_top or is_anonymous or not row.is_wrapper):
        row.children = _called(child)
        if row.stacks and row.is_wrapper and child.type == "Sequential":
            row.type = child.type
        row.output_shapes = row.output_shapes or (() if row.out_keys else child.output_shapes)
        for below in () if is_anonymous or len(child.name) > _LONGEST_PREFIX else row.children:
            below.name = f"{child.name}.{below.name}".rstrip(".")
        return True
    if is_top or child.layer is None or (row.run > 1 and child.run > 1):
        return False
    keeps_its_type = not row.is_wrapper and (row.config or (row.stacks and not child.stacks))
    if keeps_its_type or (row.out_keys and (child.stacks or child.out_keys)):
        return False
    if row.stacks and (child.run > 1 or child.stacks[: len(row.stacks)] not in ((), row.stacks)):
        return False
    is_its_stack = bool(child.stacks) and not row.is_wrapper
    if not (is_its_stack or (keyed and is_anonymous) or (row.run > 1 and child.name == "0")):
        row.name = ".".join(filter(None, [row.name, child.name]))
    _take_over(row, child)
    return True


def _take_over(row: Row, child: Row) -> None:
    if child.stacks or child.run > 1 or not row.output_shapes:
        row.output_shapes = child.output_shapes
    if not row.out_keys:
        row.in_keys, row.out_keys = child.in_keys, child.out_keys
    row.type, row.config, row.layer, row.each = child.type, child.config, child.layer, child.each
    row.stacks, row.stacks_inside = child.stacks or row.stacks, child.stacks_inside
    row.tags = tuple(dict.fromkeys(row.tags + child.tags))
    row.distribution = row.distribution or child.distribution
    row.calls = child.calls or row.calls
    row.run, row.repeats = row.run * child.run, child.repeats
    row.is_wrapper, row.children = child.is_wrapper, child.children
