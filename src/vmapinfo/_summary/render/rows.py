"""The tree of rows that every table and picture draws.

There is a row for each layer, but a stack and its template share one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter

from vmapinfo._base.words import keys_text, printable, shape_text
from vmapinfo._summary.layer import (
    ALL_MEMBERS,
    EXPERTS,
    FAULTS,
    NOT_RUN,
    RAW_WEIGHTS,
    TARGET,
    Layer,
    OutputStats,
    Shape,
    Stack,
    Totals,
    Weight,
    add_up,
    innermost,
    member_shape,
)
from vmapinfo._summary.member_names import stack_text
from vmapinfo._summary.paths import member
from vmapinfo._summary.report import Report, has_only_names

SAME_AS, TIED_TO = "same as ", "tied to "
CONTAINERS = frozenset({"Sequential", "ModuleList", "ModuleDict", "dict", "list", "tuple"})
_WEIGHT_KINDS = {"param": "Parameter", "buffer": "buffer", "target": "target"}
_BATCHED = attrgetter("batched")
_FLAGS = ("lazy", "uncounted", "backward_uncounted", "params_uncounted")
_TYPE_IN_FILES = "Module"
_OWN_WORK = "(ops between layers)"
_NOTABLE_TIME = 0.02


@dataclass(slots=True, eq=False, repr=False)
class Row:
    """One line of a table, with those indented below it. Its text is already printable."""

    name: str
    type: str
    totals: Totals
    """Over all copies and repeats, and all layers below."""
    each: int
    """The params of one member, in one repeat."""
    layer: Layer | None = None
    config: str = ""
    in_keys: tuple[str, ...] = ()
    out_keys: tuple[str, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    calls: int = 0
    order: float = math.inf
    """The rank of its layer's first call."""
    tags: tuple[str, ...] = ()
    stacks: tuple[Stack, ...] = ()
    """Set where the row opens a stack."""
    children: list[Row] = field(default_factory=list)
    weights: tuple[Weight, ...] = ()
    """Those of a row that is not a whole layer."""
    copies: int = 1
    """How many members hold it."""
    run: int = 1
    """How many alike siblings it stands for, itself included."""
    repeats: int = 1
    """``run``, times that of the rows above."""
    alike: Sequence[Row] = ()
    """The siblings after it that it stands for."""
    functions: tuple[str, ...] = ()
    """Those that its layer runs between its children."""
    own_functions: tuple[str, ...] = ()
    """Those that its layer runs, also if it has no children. They only tell layers apart."""
    measured: tuple[OutputStats, ...] = ()
    """The figures of its layer's outputs, and of all alike layers that it stands for."""
    has_fault: bool = False
    """Whether a fault's note points at its layer, or at one below."""
    is_slow: bool = False
    """Whether it takes enough of the measured time to be worth a row."""

    # Only the overview sets the rest.
    distribution: str = ""
    """The class of a policy's distribution."""
    is_wrapper: bool = False
    """Whether its type says nothing but that it holds or calls other layers."""
    is_closed: bool = False
    """Whether there is no room for its children. Text leaves them out, and HTML collapses them."""
    stacks_inside: Sequence[tuple[Stack, ...]] = ()
    """The stacks below it that have no visible row."""

    @property
    def visible_children(self) -> list[Row]:
        return [] if self.is_closed else self.children

    @property
    def count(self) -> int:
        """How many members and repeats it stands for."""
        return self.copies * self.repeats

    @property
    def what(self) -> str:
        """Its type with its counts, such as ``3 agents × MLP`` or ``12 × Block``."""
        text = stack_text(self.stacks, self.type) if self.stacks else self.type
        if self.run == 1:
            return text
        if text:
            return f"{self.run:,} × {text}"
        return f"{self.run:,}" if self.config else f"{self.run:,} alike"

    @property
    def keys(self) -> str:
        return keys_text(self.in_keys, self.out_keys)

    @property
    def input_shapes(self) -> tuple[Shape, ...]:
        return self.layer.input_shapes if self.layer else ()

    @property
    def changes_shape(self) -> bool:
        """Whether its first result has a shape that it was not given."""
        given, results = self.input_shapes, self.layer.output_shapes if self.layer else ()
        return bool(given and results) and results[0] not in given

    @property
    def kernel(self) -> str:
        return shape_text(self.layer.kernel_size) if self.layer and self.layer.kernel_size else ""

    @property
    def dtypes(self) -> str:
        layer = self.layer
        weights = [w for below in layer.walk() for w in below.weights] if layer else self.weights
        params = [weight for weight in weights if weight.role != "buffer"] or weights
        return printable(", ".join(dict.fromkeys(weight.dtype for weight in params)))

    @property
    def keys_replace_type(self) -> bool:
        """Whether it is a mere wrapper, for which the overview prints the keys and no type."""
        return self.is_wrapper and bool(self.out_keys) and not self.stacks and self.run == 1

    def bracketed(self, config: str) -> str:
        """The config as it follows the title. In a file it lists weights, and no type is known."""
        if not config:
            return ""
        if self.type:
            return f"({config})"
        return f" × {config}" if self.what else f": {config}"

    def walk(self, step: int = 3) -> list[Branch]:
        """The visible rows from top to bottom, each level indented by ``step``."""
        tree = [(self, "", "")]
        _add_branches(tree, self.visible_children, "", "─" * (step - 2))
        return tree

    def flat(self) -> list[Row]:
        """This row and the visible ones below it, level by level."""
        rows = [self]
        for row in rows:
            if row.children and not row.is_closed:
                rows += row.children
        return rows

    def copy(self) -> Row:
        """It shares the list of children."""
        return Row(*_ALL_FIELDS(self))


# A row with the tree lines before it, and before any lines that continue it.
Branch = tuple[Row, str, str]
_ALL_FIELDS = attrgetter(*[known.name for known in fields(Row)])


def _add_branches(tree: list[Branch], rows: list[Row], indent: str, dash: str) -> None:
    gap = " " * (len(dash) + 1)
    prefix, below = f"{indent}├{dash} ", f"{indent}│{gap}"
    for row in rows:
        if row is rows[-1]:
            prefix, below = f"{indent}└{dash} ", f"{indent} {gap}"
        tree.append((row, prefix, below))
        if row.children and not row.is_closed:
            _add_branches(tree, row.children, below, dash)


def group(name: str, what: str, rows: list[Row], parent: Row) -> Row:
    """A row that is no layer, above some of the parent's children."""
    each = sum([row.each * row.copies * row.run for row in rows]) // parent.copies
    return Row(
        name, what, sum_of(rows), each, children=rows, copies=parent.copies, repeats=parent.repeats
    )


def sum_of(rows: Sequence[Row]) -> Totals:
    sums = Totals._make(map(sum, zip(*[row.totals for row in rows], strict=True)))
    # The flags were added as numbers.
    if sums.params_uncounted or sums.uncounted or sums.backward_uncounted:
        return sums._replace(**{flag: bool(getattr(sums, flag)) for flag in _FLAGS})
    return sums


def time_of(totals: Totals) -> int:
    return totals.nanoseconds + totals.backward_nanoseconds


def check_depth(depth: object) -> None:
    if depth is not None and (not isinstance(depth, int) or isinstance(depth, bool)):
        raise TypeError(f"depth must be a whole number or None, not {depth!r}")
    if depth is not None and depth < 0:
        raise ValueError(f"depth must be 0 or more, or None for all levels; got {depth}")


def build_rows(report: Report, depth: int | None, expand: bool, buffers: bool) -> Row:
    """With ``buffers``, those beside child layers get rows, so that their column adds up."""
    return _Builder(report, expand, buffers).row(report.root, depth, None)


def _ways_to_faults(report: Report) -> set[str]:
    """The layers that faults' notes point at, and those above. A member stands for its stack."""
    found: set[str] = set()
    for path in {note.path for note in report.notes if note.code in FAULTS}:
        level = [report.root]
        for name in path.split("."):
            level = [
                child
                for layer in level
                for child in layer.children
                if layer.stack or name in (child.name, ALL_MEMBERS)
            ]
            found.update(layer.path for layer in level)
    return found


class _Builder:
    def __init__(self, report: Report, expand: bool, buffers: bool) -> None:
        self.root = report.root
        self.expand = expand
        self.buffers = buffers
        self.from_file = has_only_names(report)
        self._faulty = _ways_to_faults(report)
        self._notable_time = _NOTABLE_TIME * time_of(report.root.totals)
        self._known_batched: dict[str, Stack | None] = {}

    @functools.cached_property
    def _weighted(self) -> set[str]:
        return {layer.path for layer in self.root.walk() if layer.weights or layer.children}

    def row(self, layer: Layer, depth: int | None, outer_batched: Stack | None) -> Row:
        name = layer.name
        while self.from_file and name and self._only_leads_on(layer):
            layer = layer.children[0]
            name += f".{layer.name}"
        inner = innermost(layer) if layer.stack else layer
        shown = layer if self.expand else inner
        kind, config = _type_and_config(inner.type, shown.config)
        row = Row(
            printable(name), kind, layer.totals, shown.totals.params, shown, config,
            shown.in_keys, shown.out_keys or shown.result_keys, shown.output_shapes, shown.calls,
            math.inf if shown.order is None else shown.order,
        )  # fmt: skip
        row.has_fault = layer.path in self._faulty
        if self._notable_time:
            row.is_slow = time_of(layer.totals) >= self._notable_time
        if shown.output_stats:
            row.measured = (shown.output_stats,)
        if shown.wiring:
            row.own_functions = tuple(map(printable, shown.wiring.functions))
            row.functions = row.own_functions if shown.children else ()
        if shown.stacks or shown.stack:
            row.stacks = shown.all_stacks if layer.stack else ()
            row.copies = shown.copies
            row.each = row.each and shown.params_each
        if not _is_ordinary_leaf(layer):
            row.tags = self._tags(layer, shown)
            batched = self._batched(shown) if row.each else None
            if batched:
                row.each //= batched.size
                row.copies *= batched.size
                if not outer_batched:
                    row.stacks += (batched,)
            # A target repeats the layers of its online stack.
            if depth != 0 and (self.expand or TARGET not in layer.tags):
                row.children = self._children(shown, None if depth is None else depth - 1, batched)
        if self.from_file and row.type == _TYPE_IN_FILES:
            row.type = "Checkpoint" if layer is self.root else ""
            row.config = "" if row.children else shapes_text(shown.weights)
        return row

    def _only_leads_on(self, layer: Layer) -> bool:
        """Whether a name in a file does nothing but lead to one other."""
        return len(layer.children) == 1 and not (layer.weights or layer.stack or layer.tags)

    def _tags(self, layer: Layer, shown: Layer) -> tuple[str, ...]:
        tags = layer.tags if shown is layer else tuple(dict.fromkeys(layer.tags + shown.tags))
        tags = tags and tuple(map(printable, tags))
        if shown.same_as is not None:
            if shown.same_as in self._weighted:
                tags += (SAME_AS + (printable(shown.same_as) or "the model"),)
            return tags
        tie = shown.weights and first_tie(shown)
        return (*tags, TIED_TO + printable(tie)) if tie else tags

    def _batched(self, layer: Layer) -> Stack | None:
        """The stack, if any, that all params of a layer have along a dimension of their own."""
        if layer.path in self._known_batched:
            return self._known_batched[layer.path]
        found = {weight.batched for weight in layer.weights if weight.role == "param"}
        for child in layer.children:
            if None in found:
                break
            if child.totals.params:
                stack = None if child.stack else self._batched(child)
                # An ensemble's member runs through all layers, but each layer has its own experts.
                is_its_own = stack and stack.noun == EXPERTS and layer.type in CONTAINERS
                found.add(None if is_its_own else stack)
        stack = self._known_batched[layer.path] = found.pop() if len(found) == 1 else None
        return stack

    def _children(self, layer: Layer, depth: int | None, batched: Stack | None) -> list[Row]:
        if layer.stack:
            return [self.row(member(layer, at), depth, batched) for at in range(layer.stack.size)]
        rows = []
        if layer.weights and layer.same_as is None and _lists_weights(layer, batched):
            shown = [w for w in layer.weights if self.buffers or w.role != "buffer"]
            rows = [_weight_row(layer, weight, batched) for weight in shown]
        rows += [self.row(child, depth, batched) for child in layer.children]
        if not rows:
            return rows
        if NOT_RUN in layer.tags:
            for row in rows:
                row.tags = tuple(tag for tag in row.tags if tag != NOT_RUN)
        did_work = layer.own_macs or layer.own_backward_macs or layer.own_saved_bytes
        own_time = (layer.own_nanoseconds or 0) + (layer.own_backward_nanoseconds or 0)
        did_work = did_work or 0 < self._notable_time <= own_time
        if did_work or layer.uncounted_ops or layer.uncounted_backward_ops:
            rows.append(Row("", _OWN_WORK, layer.own_totals()._replace(params_uncounted=False), 0))
        return rows


@functools.lru_cache(maxsize=1024)
def _type_and_config(kind: str, config: str) -> tuple[str, str]:
    config = "" if kind.startswith("Parameter") else " ".join(config.split())
    return printable(kind), printable(config)


def first_tie(layer: Layer) -> str | None:
    return next((w.tied_to for w in layer.weights if w.tied_to and w.role != "buffer"), None)


def _is_ordinary_leaf(layer: Layer) -> bool:
    """Most layers are: their rows have no tag, no stack and no row below them."""
    for weight in layer.weights:
        if weight.tied_to or weight.batched:
            return False
    is_marked = layer.tags or layer.same_as is not None
    return not (layer.children or is_marked or layer.type.startswith("Parameter"))


def _lists_weights(layer: Layer, batched: Stack | None) -> bool:
    """Whether each of the layer's own weights gets a row."""
    if layer.children or layer.type.startswith("Parameter") or RAW_WEIGHTS in layer.tags:
        return True
    return batched is None and any(map(_BATCHED, layer.weights))


def shapes_text(weights: Sequence[Weight]) -> str:
    """What stands for a layer's config in a file."""
    weights = sorted(weights, key=lambda w: (w.role == "buffer", -len(w.shape or ())))
    return printable(", ".join(f"{w.name} {shape_text(w.shape or ())}" for w in weights))


def _weight_row(layer: Layer, weight: Weight, outer_batched: Stack | None) -> Row:
    each, shape = add_up((weight,), levels=len(layer.stacks)).params, weight.shape
    copies = layer.copies
    if weight.batched and shape:
        members = weight.batched.size
        each, copies = each // members, copies * members
        shape = member_shape(shape, weight.batched_dim, members)
    return Row(
        printable(weight.name),
        f"{_WEIGHT_KINDS[weight.role]} {'?' if shape is None else shape_text(shape)}",
        add_up((weight,)),
        each,
        tags=(TIED_TO + printable(weight.tied_to),) if weight.tied_to else (),
        stacks=(weight.batched,) if weight.batched and not outer_batched else (),
        weights=(weight,),
        copies=copies,
    )
