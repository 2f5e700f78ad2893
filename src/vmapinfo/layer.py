"""The frozen tree that a summary is made of, and the only place where figures are added up."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Literal, NamedTuple

Shape = tuple[int, ...]
Role = Literal["param", "buffer", "target"]

ALL_MEMBERS = "*"

CENTRALIZED = "centralized"
DECENTRALIZED = "decentralized"
TARGET = "target"
TEMPLATE = "template"
UNREGISTERED = "unregistered"
RAW_WEIGHTS = "raw weights"
NOT_RUN = "not run"


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@dataclass(frozen=True, slots=True)
class Note:
    """Something the figures alone do not say. ``path`` is the layer it is about."""

    code: str
    path: str
    message: str


@dataclass(frozen=True, slots=True)
class Stack:
    """One stack dimension: ``size`` stored members, which are ``noun``.

    A net that several agents share has one member, and their number in ``shared_by``.
    """

    size: int
    noun: str = "members"
    shared_by: int | None = None


@dataclass(frozen=True, slots=True)
class Stats:
    """A weight's values: one entry per member, outermost stack first."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    norm: tuple[float, ...]
    non_finite: tuple[int, ...]
    checksum: tuple[str, ...]
    grad_norm: tuple[float, ...] | None = None
    grad_non_finite: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Weight:
    """One tensor of a layer. ``shape`` is one member's, or None while the weight is lazy.

    ``count`` and ``nbytes`` are what it adds to the totals, over all members: nothing where the
    same elements were counted at ``tied_to``. ``stored`` is the number of distinct copies along
    each enclosing stack, which is 1 where the members share the weight.
    """

    name: str
    shape: Shape | None
    dtype: str
    trainable: bool
    role: Role = "param"
    count: int = 0
    nbytes: int = 0
    stored: tuple[int, ...] = ()
    tied_to: str | None = None
    stats: Stats | None = None


class Totals(NamedTuple):
    """Sums over some weights and the layers below them. The flags mark lower bounds."""

    params: int
    trainable: int
    targets: int
    buffers: int
    param_bytes: int
    macs: int
    lazy: bool
    uncounted: bool

    def times(self, repeats: int) -> Totals:
        p, t, g, b, size, macs = (figure * repeats for figure in self[:6])
        return Totals(p, t, g, b, size, macs, self.lazy, self.uncounted)


def add_up(
    weights: tuple[Weight, ...] = (),
    children: tuple[Layer, ...] = (),
    macs: int = 0,
    uncounted: bool = False,
    levels: int = 0,
) -> Totals:
    """With ``levels``, the weights count for one member of that many outermost stacks."""
    params = trainable = targets = buffers = param_bytes = 0
    lazy = False
    for weight in weights:
        lazy = lazy or weight.shape is None
        copies = (prod(weight.stored[:levels]) or 1) if levels else 1
        count = weight.count // copies
        if weight.role == "param":
            params += count
            param_bytes += weight.nbytes // copies
            trainable += count if weight.trainable else 0
        elif weight.role == "target":
            targets += count
        else:
            buffers += count
    for child in children:
        below = child.totals
        params += below.params
        trainable += below.trainable
        targets += below.targets
        buffers += below.buffers
        param_bytes += below.param_bytes
        macs += below.macs
        lazy = lazy or below.lazy
        uncounted = uncounted or below.uncounted
    return Totals(params, trainable, targets, buffers, param_bytes, macs, lazy, uncounted)


@dataclass(frozen=True, slots=True, repr=False)
class Layer:
    """One module of the un-stacked model. Figures include the layers below it.

    A layer with a ``stack`` is the ModuleList of its members, and its one child, named ``*``,
    stands for all of them. ``stacks`` are the stacks around a layer that its path leaves open.
    A module that is reached a second time has ``same_as``, no children and no counts.
    """

    name: str
    path: str
    type: str
    config: str = ""
    settings: tuple[str, ...] = ()  # such as "num_heads=8", which the module's repr leaves out
    weights: tuple[Weight, ...] = ()
    children: tuple[Layer, ...] = ()
    stack: Stack | None = None
    stacks: tuple[Stack, ...] = ()
    tags: tuple[str, ...] = ()
    same_as: str | None = None
    in_keys: tuple[str, ...] = ()
    out_keys: tuple[str, ...] = ()
    kernel_size: Shape = ()
    is_list: bool = False
    none_children: tuple[tuple[int, str], ...] = ()
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    calls: int = 0
    own_macs: int | None = None
    uncounted_ops: tuple[str, ...] = ()
    totals: Totals = field(init=False, compare=False)

    def __post_init__(self) -> None:
        totals = add_up(self.weights, self.children, self.own_macs or 0, bool(self.uncounted_ops))
        object.__setattr__(self, "totals", totals)

    def __repr__(self) -> str:
        params = f"{'≥' if self.lazy else ''}{self.params}"
        return f"Layer(path={self.path!r}, type={self.type!r}, copies={self.copies}, {params=!s})"

    @property
    def all_stacks(self) -> tuple[Stack, ...]:
        return (*self.stacks, self.stack) if self.stack else self.stacks

    @property
    def copies(self) -> int:
        """How many members hold this layer. For a stack itself, how many members it has."""
        return prod([stack.size for stack in self.all_stacks])

    @property
    def params(self) -> int:
        """Parameters over all copies; a lower bound where ``lazy`` is true."""
        return self.totals.params

    @property
    def params_each(self) -> int:
        """Parameters of one copy."""
        return self.totals_at(len(self.all_stacks)).params

    @property
    def trainable_params(self) -> int:
        return self.totals.trainable

    @property
    def target_params(self) -> int:
        return self.totals.targets

    @property
    def buffers(self) -> int:
        return self.totals.buffers

    @property
    def param_bytes(self) -> int:
        return self.totals.param_bytes

    @property
    def macs(self) -> int | None:
        """Multiplications over the whole batch and all copies; None without inputs."""
        return None if self.own_macs is None else self.totals.macs

    @property
    def lazy(self) -> bool:
        """Whether some weight here or below has no shape yet."""
        return self.totals.lazy

    def totals_at(self, levels: int) -> Totals:
        """The weights' totals for one member of the outermost ``levels`` stacks.

        A member holds whole any weight that all members share.
        """
        if not levels:
            return self.totals
        weights = self.weights
        if self.children:
            weights = tuple([weight for layer in self.walk() for weight in layer.weights])
        return add_up(weights, levels=levels)

    def walk(self) -> Iterator[Layer]:
        """This layer and all below it, parents first."""
        pending = [self]
        while pending:
            layer = pending.pop()
            yield layer
            pending.extend(reversed(layer.children))
