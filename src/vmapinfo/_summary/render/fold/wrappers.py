"""Simplifies the overview's tree: drops idle layers, merges wrappers, and shows each key once."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from operator import attrgetter

from vmapinfo._base.words import plural, printable
from vmapinfo._summary.layer import NOT_RUN, RAW_WEIGHTS, TARGET, Layer, Stack
from vmapinfo._summary.render.rows import CONTAINERS, SAME_AS, TIED_TO, Row, shapes_text

WRAPPERS, WEIGHTLESS = "wrappers", "weightless layers"
_LONGEST_PREFIX, _HELPERS = 12, 2
_CALLS = attrgetter("calls")
_EMPTY_TYPES = CONTAINERS | {"ParameterDict", "ParameterList", "Identity", "TensorDictModule"}
# Also as attention, weight norm, pruning and parametrizations name them.
_WEIGHT_OR_BIAS = re.compile(r"(in_proj_)?(weight|bias)(_g|_v|_orig)?|original\d?").fullmatch
_DISTRIBUTION = "distribution_class="


def show_keys_once(row: Row, shown_above: Collection[str] = (), in_policy: bool = False) -> None:
    """Leaves TensorDict keys only on a policy, and on the outermost wrapper around one network.

    ``shown_above`` are the input keys that rows above show.
    """
    if not _has_keys(row):
        if row.out_keys:  # what a loss or the like was seen to return
            row.out_keys = tuple(sorted(row.out_keys, key=lambda key: not key.startswith("loss")))
            row.output_shapes = row.output_shapes if len(row.out_keys) == 1 else ()
        for child in row.children:
            if child.children or child.in_keys or child.out_keys:
                show_keys_once(child, shown_above, in_policy)
        return
    if row.layer and row.layer.same_as is not None:
        row.in_keys = row.out_keys = ()  # its first place shows them
        return
    steps = list(_steps(row))
    distributions = [name for step in steps if (name := _distribution_of(step.layer))]
    networks = sum(bool(step.totals.params or step.tags) for step in steps)
    is_policy = len(distributions) == 1 and not in_policy
    is_one_network = networks <= 1 and len(distributions) <= 1
    if is_policy or is_one_network:
        row.distribution = distributions[0] if is_policy else ""
        _keep_results(row, steps, without_log_prob=bool(distributions))
        if all(key in shown_above for key in row.in_keys):
            row.in_keys = ()
        shown_above = {*shown_above, *row.in_keys}
    else:
        row.in_keys = row.out_keys = ()
    if is_one_network:
        for below in row.flat()[1:]:
            below.in_keys = below.out_keys = ()
    else:
        for child in row.children:
            show_keys_once(child, shown_above, in_policy or is_policy)


def _steps(row: Row) -> Iterator[Row]:
    """The innermost rows that have keys, in order."""
    found = False
    for child in row.children:
        for step in _steps(child):
            found = True
            yield step
    if not found and _has_keys(row):
        yield row


def _keep_results(row: Row, steps: list[Row], without_log_prob: bool) -> None:
    """Leaves out the keys that only carry a value from one step to the next."""
    unread: set[str] = set()
    for step in steps:
        unread = unread.difference(step.in_keys).union(step.out_keys)
    kept = [
        at
        for at, key in enumerate(row.out_keys)
        if key in unread and key != "_" and not (without_log_prob and key.endswith("log_prob"))
    ]
    if kept:
        if len(row.output_shapes) == len(row.out_keys):
            row.output_shapes = tuple(row.output_shapes[at] for at in kept)
        row.out_keys = tuple(row.out_keys[at] for at in kept)


def _has_keys(row: Row) -> bool:
    return row.layer is not None and bool(row.layer.in_keys or row.layer.out_keys)


def _distribution_of(layer: Layer | None) -> str:
    for fact in (*(layer.behaviour or ()), *layer.settings) if layer else ():
        if fact.startswith(_DISTRIBUTION):
            return printable(fact.removeprefix(_DISTRIBUTION))
    return ""


def _is_network(row: Row) -> bool:
    """Whether the row has weights, products, a stack or a tie, or is above a row that has."""
    totals = row.totals
    if (
        totals.params
        or totals.targets
        or totals.macs
        or totals.params_uncounted
        or totals.uncounted
    ):
        return True
    if row.stacks or (row.tags and any(tag.startswith((SAME_AS, TIED_TO)) for tag in row.tags)):
        return True
    return any(map(_is_network, row.children))


def _matters(row: Row, buffers: bool) -> bool:
    """Whether some column would not add up without the row."""
    totals = row.totals
    in_backward = totals.saved_bytes or totals.backward_macs or totals.backward_uncounted
    return bool(in_backward or (buffers and totals.buffers)) or _is_network(row)


def prune(row: Row, hidden: dict[str, int], drop_weightless: bool, buffers: bool) -> None:
    """Removes weightless layers: those that did nothing, or all that stand beside weights.

    One that changes the shape stays, since the next row's shape would be a riddle without it.
    """
    drop_weightless = drop_weightless and _is_network(row)
    a_sibling_ran = any(map(_CALLS, row.children))
    kept = []
    for child in row.children:
        if child.children:
            prune(child, hidden, drop_weightless, buffers)
        is_spare = not child.each and (
            (drop_weightless and not child.changes_shape) or _is_idle(child, a_sibling_ran)
        )
        if is_spare and not (child.has_fault or child.is_slow or _matters(child, buffers)):
            hidden[WEIGHTLESS] += len(child.flat())
        else:
            kept.append(child)
    row.children = kept


def _is_idle(row: Row, a_sibling_ran: bool) -> bool:
    """Whether the layer is private, did not run, or computes nothing."""
    if row.name.startswith("_") or NOT_RUN in row.tags:
        return True
    if row.children or row.layer is None:
        return False
    if row.layer.in_keys and _distribution_of(row.layer):
        return not row.distribution  # the policy above names it
    never_ran = a_sibling_ran and not row.calls and row.layer.same_as is None
    return never_ran or (row.type in _EMPTY_TYPES and not row.out_keys)


def sort_by_run(row: Row) -> float:
    """Returns when the row first ran. One that did not, or a target, stays after its neighbour."""
    first, ranks, rank = row.order, {}, -1.0
    for child in row.children:
        ran = sort_by_run(child) if child.children else child.order
        if ran < first:
            first = ran
        if ran < math.inf and TARGET not in child.tags:
            rank = ran
        elif _is_own_operations(child):
            rank = math.inf
        ranks[child] = rank
    row.children.sort(key=ranks.__getitem__)
    return first


def merge_wrappers(
    row: Row, hidden: dict[str, int], is_top: bool = True, keyed: bool = False
) -> None:
    """Makes one row of each chain of wrappers. ``keyed`` is true inside a TensorDict module."""
    calls_one_module = _has_keys(row) and [child.name for child in row.children] == ["module"]
    row.is_wrapper = calls_one_module or row.type in CONTAINERS or not row.type
    keyed = calls_one_module or (keyed and row.is_wrapper)
    stays_open = is_top or row.is_wrapper or row.has_fault or row.is_slow or _is_network(row)
    if not stays_open and len(row.flat()) <= _HELPERS + 1:
        hidden[WEIGHTLESS] += sum(child.repeats for child in row.flat()[1:] if child.layer)
        row.children = []  # such as the softplus of a parameter extractor
    if row.stacks and row.out_keys and row.children:  # both are long, so each gets a row
        members = replace(row, name="", in_keys=(), out_keys=(), distribution="")
        members.run, members.alike = 1, ()
        row.children, row.stacks, row.tags, row.config = [members], (), (), ""
        row.functions = ()
        row.is_wrapper = True
    for child in row.children:
        if TARGET in child.tags:
            _shorten_target(child, row.children)
    for child in row.children:
        if child.children:
            merge_wrappers(child, hidden, False, keyed)
    if keyed:
        _lift_only_network(row, hidden)
    while len(row.children) == 1:
        wrappers = row.repeats  # merging gives the row its child's
        if not _merge_only_child(row, is_top, keyed):
            break
        hidden[WRAPPERS] += wrappers
    if keyed:
        is_one_network = sum(map(_is_network, row.children)) == 1
        for child in row.children:
            if child.name == "module" or (is_one_network and child.name.isdecimal()):
                child.name = ""


def _shorten_target(target: Row, siblings: list[Row]) -> None:
    """A target network refers to its online network, instead of describing it again."""
    name = target.name.removeprefix("target_")
    online = next((row for row in siblings if row.name == name and row is not target), None)
    tags = [tag for tag in target.tags if tag != TARGET]
    target.tags = (plural(target.totals.targets, "target params"), *tags)
    target.in_keys = target.out_keys = ()
    target.distribution = ""
    if online and (online.type, online.stacks) == (target.type, target.stacks):
        target.type, target.config, target.stacks = f"as {name}", "", ()
        target.functions = ()
    elif target.layer:
        target.stacks_inside = list(_stacks_below(target.layer))


def _is_plain_wrapper(row: Row) -> bool:
    return bool(row.is_wrapper and row.children and row.run == 1) and not (
        row.stacks or row.out_keys or row.tags or row.functions
    )


def _lift_only_network(row: Row, hidden: dict[str, int]) -> None:
    """Opens a wrapper that has only weightless siblings, such as a policy's parameter extractor."""
    networks = [child for child in row.children if _is_network(child)]
    if len(networks) == 1 < len(row.children) and _is_plain_wrapper(wrapper := networks[0]):
        at = row.children.index(wrapper)
        for child in row.children:
            child.name = "" if child.name.isdecimal() else child.name
        row.children[at : at + 1] = _unwrapped(wrapper)
        hidden[WRAPPERS] += wrapper.repeats


def _unwrapped(wrapper: Row) -> list[Row]:
    """Its children, which take its number of calls where they have none."""
    for child in wrapper.children:
        child.calls = child.calls or wrapper.calls
    return wrapper.children


def _merge_only_child(row: Row, is_top: bool, keyed: bool) -> bool:
    """Makes one row of a parent and its only child, and returns whether that was possible."""
    (child,) = row.children
    is_anonymous = child.name in ("", "module") or (keyed and child.name.isdecimal())
    if _is_plain_wrapper(child) and (is_top or is_anonymous or not row.is_wrapper):
        row.children = _unwrapped(child)
        if row.stacks and row.is_wrapper and child.type == "Sequential":
            row.type = child.type
        row.output_shapes = row.output_shapes or (() if row.out_keys else child.output_shapes)
        if not is_anonymous and len(child.name) <= _LONGEST_PREFIX:
            for below in row.children:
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
    """The row keeps its name and totals, and otherwise describes its only child."""
    if child.stacks or child.run > 1 or not row.output_shapes:
        row.output_shapes = child.output_shapes
    if child.has_fault or not (row.has_fault and row.measured):
        row.measured = child.measured or row.measured
    if not row.out_keys:
        row.in_keys, row.out_keys = child.in_keys, child.out_keys
    row.type, row.config, row.layer, row.each = child.type, child.config, child.layer, child.each
    row.stacks, row.stacks_inside = child.stacks or row.stacks, child.stacks_inside
    row.tags = tuple(dict.fromkeys(row.tags + child.tags))
    row.functions = tuple(dict.fromkeys(row.functions + child.functions))
    row.distribution = row.distribution or child.distribution
    row.calls = child.calls or row.calls
    row.run, row.repeats = row.run * child.run, child.repeats
    row.copies, row.alike = child.copies, row.alike or child.alike
    row.is_wrapper, row.children = child.is_wrapper, child.children


def absorb_own_weights(row: Row) -> None:
    """A layer's own weight and bias, and its work with them, are in its row and need no other."""
    for child in row.children:
        if child.children:
            absorb_own_weights(child)
    if row.layer is None or not (row.layer.weights and row.children):
        return
    if RAW_WEIGHTS in row.tags or row.type in ("ParameterDict", "ParameterList"):
        return
    # A weight that opens a stack has the only row for one member's size.
    own = [x for x in row.children if x.weights and _WEIGHT_OR_BIAS(x.name) and not x.stacks]
    if not row.config:  # nothing else would give its sizes
        row.config = shapes_text([x.weights[0] for x in own if x.name == "weight" or not row.type])
    if any("bias" not in x.name for x in own):
        own += filter(_is_own_operations, row.children)
    row.children = [child for child in row.children if child not in own]


def _is_own_operations(row: Row) -> bool:
    return row.layer is None and not (row.weights or row.children)


def _stacks_below(layer: Layer) -> Iterator[tuple[Stack, ...]]:
    for part in layer.walk():
        if part.stack:
            yield part.all_stacks
        yield from {(weight.batched,): None for weight in part.weights if weight.batched}
