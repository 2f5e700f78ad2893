"""The frozen tree that a summary is made of, and the only place where figures are added up."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass, field, fields
from math import isnan, prod
from typing import Any, Literal, NamedTuple, TypeVar

from vmapinfo._base.pickles import public
from vmapinfo._summary.wiring import Wiring

Key = TypeVar("Key")
Shape = tuple[int, ...]
Role = Literal["param", "buffer", "target"]

ALL_MEMBERS = "*"
AGENTS_STORE = "params"  # where TorchRL's multi-agent net keeps its weights
AGENT_NETWORKS = "agent_networks"  # the name that its stack is shown under
EXPERTS = "experts"

CENTRALIZED = "centralized"
DECENTRALIZED = "decentralized"
# The codes of the notes that name a bug, with each cause before what may follow from it.
FAULTS = (
    *("non-finite", "outlier", "dead-layer", "no-gradient", "target-gradient", "unused-input"),
    *("mixed-rows", "mixed-agents", "mixed-modes"),
)
TARGET = "target"
TEMPLATE = "template"
UNREGISTERED = "unregistered"
RAW_WEIGHTS = "raw weights"
NOT_RUN = "not run"

# In a layer's behaviour:
IN_ORDER = "in_order=True"  # it runs its named layers one after another
OTHERS_UNKNOWN = "…"  # an older release stored it, which knew only some options
UNREADABLE = "?"  # the value of an option on the meta device


def join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def free_name(name: Key | str, taken: Container[Any]) -> Key | str:
    """Keys that come to read alike, such as 1 and "1", are told apart by underscores."""
    while name in taken:
        name = f"{name}_"
    return name


def member_shape(shape: Shape, dim: int, members: int) -> Shape:
    """One member's part of a weight. The dimension stays if each has several entries of it."""
    each = shape[dim] // members
    return (*shape[:dim], *([each] if each > 1 else []), *shape[dim + 1 :])


@public
@dataclass(frozen=True, slots=True)
class Note:
    """Something that the figures alone do not say."""

    code: str
    """The kind of note, such as ``"lazy"``, for tests and filters."""
    path: str
    """The layer that it is about; empty for the whole model."""
    message: str
    """What is the matter, and what to do about it."""


@public
@dataclass(frozen=True, slots=True)
class Stack:
    """One dimension along which members are stacked."""

    size: int
    """How many members are stored. A net that agents share is one member."""
    noun: str = "members"
    """What the members are: agents, critics, experts or members."""
    shared_by: int | None = None
    """How many agents share the one member; None where each has its own."""
    active: int | None = None
    """How many of these experts one token is routed to; None where nothing is routed."""
    names: tuple[str, ...] = ()
    """The members' own names, such as the keys of a dict; empty where they have only numbers."""


@public
@dataclass(frozen=True, slots=True)
class Stats:
    """A weight's values. Each field has one entry per member, outermost stack first."""

    mean: tuple[float, ...]
    """The mean of the values."""
    std: tuple[float, ...]
    """Their standard deviation, with Bessel's correction."""
    norm: tuple[float, ...]
    """Their Euclidean norm."""
    non_finite: tuple[int, ...]
    """How many of them are NaN or infinite."""
    checksum: tuple[str, ...]
    """64 bits that change with any bit of any value."""
    grad_norm: tuple[float, ...] | None = None
    """The Euclidean norm of the gradient; None where there is no gradient."""
    grad_non_finite: tuple[int, ...] | None = None
    """How many values of the gradient are NaN or infinite."""
    sketch: tuple[str, ...] | None = None
    """A short random projection of the values, from which ``diff`` estimates how far they moved."""


@public
@dataclass(frozen=True, slots=True)
class OutputStats:
    """What a layer returned in a real run. Each field has one entry per member, outermost stack
    first; or just one where the layer lies in no stack."""

    rms: tuple[float, ...]
    """The root of the mean square of its float outputs."""
    max: tuple[float, ...]
    """Their largest magnitude."""
    dormant: tuple[float, ...]
    """The share of its units whose mean magnitude is at most 2.5% of the layer's."""
    grad_rms: tuple[float, ...] | None = None
    """The root mean square of the loss's gradient at those outputs; None if none reached them."""


@public
@dataclass(frozen=True, slots=True)
class Weight:
    """One tensor of a layer."""

    name: str
    """Its name in the layer, such as ``"bias"``."""
    shape: Shape | None
    """Its shape in one copy of the layer; None while it is lazy."""
    dtype: str
    """The type of its elements, such as ``"float32"``."""
    trainable: bool
    """Whether it is a param that requires grad."""
    role: Role = "param"
    """Which total it counts for: params, buffers or targets."""
    count: int = 0
    """The elements that it adds to that total, over all copies; 0 if counted at ``tied_to``."""
    nbytes: int = 0
    """The memory of those elements."""
    stored: tuple[int, ...] = ()
    """How many distinct copies it has along each enclosing stack; 1 where members share it."""
    tied_to: str | None = None
    """The path of the weight that has the same elements, and counts them."""
    stats: Stats | None = None
    """Its values in each copy; None without ``stats=True``."""
    batched: Stack | None = None
    """The members or experts along one of its own dimensions, as in a weight [E, in, out]."""
    batched_stats: Stats | None = None
    """Like ``stats``, with ``batched`` as the innermost stack."""
    batched_dim: int = 0
    """The dimension of ``shape`` that ``batched`` lies along."""


@public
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
    backward_macs: int = 0
    saved_bytes: int = 0
    backward_uncounted: bool = False
    params_uncounted: bool = False
    nanoseconds: int = 0
    backward_nanoseconds: int = 0


def add_up(
    weights: tuple[Weight, ...] = (),
    children: tuple[Layer, ...] = (),
    macs: int = 0,
    uncounted: bool = False,
    levels: int = 0,
    backward_macs: int = 0,
    saved_bytes: int = 0,
    backward_uncounted: bool = False,
    params_uncounted: bool = False,
    nanoseconds: int = 0,
    backward_nanoseconds: int = 0,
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
        backward_macs += below.backward_macs
        saved_bytes += below.saved_bytes
        backward_uncounted = backward_uncounted or below.backward_uncounted
        params_uncounted = params_uncounted or below.params_uncounted
        nanoseconds += below.nanoseconds
        backward_nanoseconds += below.backward_nanoseconds
    return Totals(
        params, trainable, targets, buffers, param_bytes, macs, lazy, uncounted,
        backward_macs, saved_bytes, backward_uncounted, params_uncounted or lazy,
        nanoseconds, backward_nanoseconds,
    )  # fmt: skip


@public
@dataclass(frozen=True, slots=True, repr=False)
class Layer:
    """One module of the un-stacked model. Its figures include the layers below it."""

    name: str
    """Its name in its parent."""
    path: str
    """The names from the root down to it, joined with dots."""
    type: str
    """The name of its class."""
    config: str = ""
    """The text between the brackets of its repr."""
    settings: tuple[str, ...] = ()
    """Options that its repr leaves out, such as ``"num_heads=8"``."""
    weights: tuple[Weight, ...] = ()
    """The tensors that it holds itself."""
    children: tuple[Layer, ...] = ()
    """The layers in it. A stack has one child, ``*``, which stands for all its members."""
    stack: Stack | None = None
    """Set where this layer is the ModuleList of a stack's members."""
    stacks: tuple[Stack, ...] = ()
    """The stacks around it that its path leaves open with a ``*``, outermost first."""
    tags: tuple[str, ...] = ()
    """Words such as "target" or "centralized", which tables print beside it."""
    same_as: str | None = None
    """The module's first path, if this is a later one. It then has no children and no counts."""
    in_keys: tuple[str, ...] = ()
    """The TensorDict keys that it reads; nested ones are joined with dots."""
    out_keys: tuple[str, ...] = ()
    """The TensorDict keys that it writes."""
    kernel_size: Shape = ()
    """The window of a convolution or a pooling layer."""
    is_list: bool = False
    """Whether it prints as a ModuleList does, with equal children folded."""
    none_children: tuple[tuple[int, str], ...] = ()
    """The position and name of each child that is set to None."""
    input_shapes: tuple[Shape, ...] = ()
    """The shapes that one member was given in its first call."""
    output_shapes: tuple[Shape, ...] = ()
    """The shapes that one member returned from its first call."""
    calls: int = 0
    """How often it was called."""
    own_macs: int | None = None
    """The multiplications that it did outside of its children; None without inputs."""
    uncounted_ops: tuple[str, ...] = ()
    """Its own work that could not be counted, which makes its MACs a lower bound."""
    totals: Totals = field(init=False, compare=False)
    """The sums that the properties read."""
    order: int | None = None
    """The rank of its first call among all layers'; None if it is not known to have run."""
    result_keys: tuple[str, ...] = ()
    """The keys that it was seen to return, where ``out_keys`` does not say, as for a loss."""
    behaviour: tuple[str, ...] | None = None
    """The options beyond its repr that are not at their default, such as a policy's bounds; None
    if unknown. A last ``"…"`` says that it was stored with only some."""
    own_backward_macs: int | None = None
    """Like ``own_macs``, for the backward pass; None without ``backward``."""
    own_saved_bytes: int | None = None
    """What its own operators keep for the backward pass; None without ``backward``."""
    uncounted_backward_ops: tuple[str, ...] = ()
    """Like ``uncounted_ops``, for the backward pass."""
    has_uncounted_weights: bool = False
    """Whether it holds or uses weights that could not be counted. A note says which."""
    is_unfinished: bool = False
    """Whether the run failed, so that it may not have done all of its work."""
    wiring: Wiring | None = None
    """What its own forward did; None without a run, and for the layers of torch and TorchRL."""
    output_stats: OutputStats | None = None
    """Figures of its outputs, which only ``diagnose`` measures."""
    own_nanoseconds: int | None = None
    """The time that it took outside of its children; None without ``time``."""
    own_backward_nanoseconds: int | None = None
    """Likewise in the backward pass; None without ``time`` and ``backward``."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "totals", self.own_totals(self.weights, self.children))

    def __repr__(self) -> str:
        params = f"{'' if self.params_exact else '≥'}{self.params}"
        return f"Layer(path={self.path!r}, type={self.type!r}, copies={self.copies}, {params=!s})"

    def own_totals(
        self, weights: tuple[Weight, ...] = (), children: tuple[Layer, ...] = ()
    ) -> Totals:
        """The work of this layer's own operators, added to these weights and layers."""
        uncounted = bool(self.uncounted_ops) or self.is_unfinished
        return add_up(
            weights, children, self.own_macs or 0, uncounted, 0,
            self.own_backward_macs or 0, self.own_saved_bytes or 0,
            bool(self.uncounted_backward_ops) or (uncounted and self.own_backward_macs is not None),
            self.has_uncounted_weights,
            self.own_nanoseconds or 0, self.own_backward_nanoseconds or 0,
        )  # fmt: skip

    @property
    def all_stacks(self) -> tuple[Stack, ...]:
        """The stacks around it, and then its own."""
        return (*self.stacks, self.stack) if self.stack else self.stacks

    @property
    def copies(self) -> int:
        """How many members hold this layer. For a stack itself, how many members it has."""
        return prod([stack.size for stack in self.all_stacks])

    @property
    def params(self) -> int:
        """Parameters over all copies; a lower bound unless ``params_exact``."""
        return self.totals.params

    @property
    def params_each(self) -> int:
        """Parameters of one copy."""
        return self.totals_at(len(self.all_stacks)).params

    @property
    def trainable_params(self) -> int:
        """Those of ``params`` that require grad."""
        return self.totals.trainable

    @property
    def target_params(self) -> int:
        """Target copies of parameters, which are not in ``params``."""
        return self.totals.targets

    @property
    def buffers(self) -> int:
        """Elements of all other buffers."""
        return self.totals.buffers

    @property
    def param_bytes(self) -> int:
        """The memory of ``params``."""
        return self.totals.param_bytes

    @property
    def macs(self) -> int | None:
        """Multiplications over the whole batch and all copies; None without inputs."""
        return None if self.own_macs is None else self.totals.macs

    @property
    def backward_macs(self) -> int | None:
        """Multiplications in the backward pass, with recomputation; None without ``backward``."""
        return None if self.own_backward_macs is None else self.totals.backward_macs

    @property
    def saved_bytes(self) -> int | None:
        """What autograd keeps for it, besides weights and inputs; None without ``backward``."""
        return None if self.own_saved_bytes is None else self.totals.saved_bytes

    @property
    def seconds(self) -> float | None:
        """The measured time of all its calls, for all copies; None without ``time``."""
        return None if self.own_nanoseconds is None else self.totals.nanoseconds / 1e9

    @property
    def backward_seconds(self) -> float | None:
        """Its measured time in the backward pass; None without ``time`` and ``backward``."""
        is_known = self.own_backward_nanoseconds is not None
        return self.totals.backward_nanoseconds / 1e9 if is_known else None

    @property
    def params_exact(self) -> bool:
        """False where ``params`` is a lower bound: some weights are lazy, or were not counted."""
        return not self.totals.params_uncounted

    @property
    def macs_exact(self) -> bool | None:
        """False where ``macs`` is a lower bound; None without inputs."""
        return None if self.own_macs is None else not self.totals.uncounted

    @property
    def backward_macs_exact(self) -> bool | None:
        """False where ``backward_macs`` is a lower bound; None without ``backward``."""
        return None if self.own_backward_macs is None else not self.totals.backward_uncounted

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
        return add_up(weights, levels=levels, params_uncounted=not self.params_exact)

    def walk(self) -> Iterator[Layer]:
        """This layer and all below it, parents first."""
        pending = [self]
        while pending:
            layer = pending.pop()
            yield layer
            pending += layer.children[::-1]


def innermost(layer: Layer) -> Layer:
    """A stack's template, below any nested stacks; any other layer itself."""
    while layer.stack:
        layer = layer.children[0]
    return layer


def sizes_of(layer: Layer) -> list[int]:
    """The sizes of the stacks around a layer, outermost first."""
    return [stack.size for stack in layer.stacks]


def may_be_mask(name: str, role: Role) -> bool:
    """Whether infinities are no fault in a weight. A file tells a mask only by its name."""
    name = name.rpartition(".")[2]
    return not name.startswith("running_") if role == "buffer" else name.endswith("mask")


def is_sound_buffer(weight: Weight) -> bool:
    if weight.role != "buffer" or weight.stats is None:
        return False
    if may_be_mask(weight.name, weight.role):
        return not any(map(isnan, weight.stats.norm))
    return not any(weight.stats.non_finite)


def unpickle_grown(self: Any, values: list[Any]) -> None:
    """A pickle lists the fields in order, so new fields go last and older pickles lack them."""
    for position, known in enumerate(fields(self)):
        value = values[position] if position < len(values) else known.default
        object.__setattr__(self, known.name, value)
    if isinstance(self, Layer):  # its totals may lack new flags
        self.__post_init__()
        if self.behaviour is not None and "wiring" in [f.name for f in fields(self)[len(values) :]]:
            object.__setattr__(self, "behaviour", (*self.behaviour, OTHERS_UNKNOWN))


for _grown in (Stack, Stats, Weight, Layer):
    # Set from outside, because Python 3.10's dataclass would replace a method of this name.
    _grown.__setstate__ = unpickle_grown  # type: ignore[union-attr]
