"""All that is known about one model, as plain data. Renderers read this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, Protocol, TypeVar

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.pickles import public
from vmapinfo._summary.flow import RawEdge, RawVertex, VertexKind, simplify
from vmapinfo._summary.layer import (
    ALL_MEMBERS,
    TARGET,
    Layer,
    Note,
    Role,
    Shape,
    Stack,
    join_path,
    unpickle_grown,
)
from vmapinfo._summary.member_names import key_for, member_keys
from vmapinfo._summary.paths import find, is_at_or_below

Phase = Literal["forward", "backward", "optimizer step"]


@public
@dataclass(frozen=True, slots=True)
class Vertex:
    """A point that data flows through."""

    kind: VertexKind
    """One call of a layer, an input, an output, or functions between the layers of a module."""
    path: str
    """The layer, or the module that ran the operators."""
    label: str = ""
    """The name of the input, the output or the functions."""
    turns: int = 1
    """How many turns of a loop it stands for."""


Vertex.__setstate__ = unpickle_grown  # type: ignore[attr-defined]


@public
@dataclass(frozen=True, slots=True)
class Edge:
    """A tensor on its way between two vertices."""

    source: int
    """Where it comes from, as a position in ``Flow.vertices``."""
    target: int
    """Where it goes, likewise."""
    shape: Shape
    """Its shape as it leaves the source."""
    key: str = ""
    """The TensorDict key that it travels under."""


class _Recording:
    __slots__ = ("_recorded",)


@public
@dataclass(frozen=True, slots=True)
class Flow(_Recording):
    """The way that data took through the model."""

    vertices: tuple[Vertex, ...]
    """In the order in which the run reached them."""
    edges: tuple[Edge, ...]
    """The tensors between them."""

    def __getattr__(self, name: str) -> Any:
        """Only pictures and files read a flow, so a recorded one gets its fields at first use."""
        if name in ("vertices", "edges"):
            vertices, edges = simplify(*self._recorded)
            object.__setattr__(self, "vertices", tuple(Vertex(*vertex) for vertex in vertices))
            object.__setattr__(self, "edges", tuple(Edge(*edge) for edge in edges))
        return object.__getattribute__(self, name)


def recorded_flow(vertices: list[RawVertex], edges: list[RawEdge], idle: set[int]) -> Flow:
    """A flow that still has a vertex for each operator and turn. ``idle`` calls did nothing."""
    flow = object.__new__(Flow)
    object.__setattr__(flow, "_recorded", (vertices, edges, idle))
    return flow


@public
@dataclass(frozen=True, slots=True)
class OptimizerState:
    """The tensors that an optimizer keeps beside the weights."""

    type: str
    """The optimizer's class name; several are joined with ``+``."""
    count: int
    """The elements of its state."""
    nbytes: int
    """Their memory."""


@public
@dataclass(frozen=True, slots=True)
class Moment:
    """The memory at one point of a run."""

    phase: Phase
    """The part of the step that was running."""
    path: str
    """The layer that was running; empty for the model itself and for the optimizer."""
    nbytes: int
    """The bytes of all tensors that were alive."""


@public
@dataclass(frozen=True, slots=True)
class Memory:
    """Bytes of live tensors, over a training step or else over a forward under ``no_grad``.

    Kernels' own workspace and an allocator's cache are left out. The parts are not all alive at
    once, so they do not add up to ``peak``; ``at_peak`` does.
    """

    peak: int
    """The most that is alive at once, weights and inputs included."""
    weights: int
    """Params, targets and buffers."""
    inputs: int
    """The batch."""
    saved: int = 0
    """What autograd holds when the forward ends, without weights and inputs."""
    gradients: int = 0
    """The weights' gradients after the backward pass."""
    optimizer: int = 0
    """The optimizer's state."""
    at_peak: tuple[tuple[str, int], ...] = ()
    """What the peak is made of: weights, inputs, saved, gradients, optimizer and temporary."""
    when: Moment | None = None
    """Where in the step the peak is first reached."""
    timeline: tuple[Moment, ...] = ()
    """Up to 200 moments of the step, in order, the peak among them."""
    device: str = "cpu"
    """The type of device whose kernels were assumed."""
    exact: bool = True
    """False where ``peak`` is a lower bound."""
    reserved: int | None = None
    """What a GPU's allocator holds at most, with its cache; None without ``device``."""
    estimated: bool = False
    """Whether this is a plan for a GPU. ``peak`` then has the workspace that is known, too."""
    gpu: str | None = None
    """The name of that GPU."""
    room: int | None = None
    """What its allocator can reserve, beside the context. The step fits if ``reserved`` does."""
    has_backward: bool = False
    """Whether a backward pass ran inside the forward, as in a method that trains."""


@public
@dataclass(frozen=True, slots=True)
class TeamWeight:
    """A weight that each member of a team has for itself."""

    path: str
    """With a ``*`` for the stack or the list that it lies in."""
    dim: int | None = None
    """The dimension of the weight that the members lie along; None in a stack or a list."""
    role: Role = "param"
    """As in ``Weight``."""
    entries: tuple[str, ...] = ()
    """What stands for the ``*`` in each member, unless that is its number."""

    def paths(self, members: int) -> list[str]:
        """Each member's own path, where the weight lies in no stack."""
        holder, _, rest = f".{self.path}.".rpartition(f".{ALL_MEMBERS}.")
        names = self.entries or map(str, range(members))
        return [f"{holder}.{name}.{rest}".strip(".") for name in names]


@public
@dataclass(frozen=True, slots=True, repr=False)
class Team:
    """Members that do one job side by side: a group of agents, some critics, or an ensemble."""

    name: str
    """What ``team=`` takes: its group of agents, such as "red", or the layer that it makes up."""
    path: str
    """The lowest layer that holds all of the members' own weights."""
    stacks: tuple[Stack, ...]
    """What the members are and how many, outermost first."""
    params_each: int | None
    """One member's params, without those that all members use; None if they differ in size."""
    params: int
    """Those of all members; less than ``params_each`` for every one where they share some."""
    weights: tuple[TeamWeight, ...] = ()
    """The members' own weights and buffers."""
    doubts: tuple[str, ...] = ()
    """The weights about which it is only presumed whether they are the members' own."""
    is_presumed: bool = False
    """Whether it may be no team: only a name says so, or no output keeps its members apart."""
    member_params: tuple[int, ...] = ()
    """Each member's params, where they differ in size."""
    key: str | None = None
    """What its members' keys in logs begin with."""

    def __repr__(self) -> str:
        return f"Team(name={self.name!r}, size={self.size}, params_each={self.params_each})"

    @property
    def size(self) -> int:
        """How many members are stored. A net that agents share is one."""
        return prod([stack.size for stack in self.stacks])

    @property
    def log_key(self) -> str:
        """``key``, also for a summary that was stored without it."""
        first = self.weights[0].path if self.weights else ""
        return key_for(self.path, first) if self.key is None else self.key

    def member_keys(self) -> tuple[str, ...]:
        """What each member is called in logs, such as ``"critics/critic_1"``."""
        return member_keys(self.log_key, self.stacks)


# Set from outside, because Python 3.10's dataclass would replace a method of this name.
Memory.__setstate__ = Team.__setstate__ = unpickle_grown  # type: ignore[attr-defined]


class _Named(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def path(self) -> str: ...


T = TypeVar("T", bound=_Named)


def choose_team(teams: Sequence[T], wanted: Team | str) -> T:
    """The one team that has this name or, failing that, this path."""
    name = wanted.name if isinstance(wanted, Team) else wanted
    if not isinstance(name, str):
        raise TypeError(f"team must be one of Summary.teams, or its name, not {name!r}")
    found = [t for t in teams if t.name == name] or [t for t in teams if t.path == name]
    if len(found) != 1:
        names = ", ".join(repr(team.name) for team in teams)
        cure = f"The teams are: {names}." if teams else "No team was found."
        raise InvalidInputError(
            f"{name!r} is not the name of one team. {cure} For one that only a run shows, pass "
            "the team itself, from summarize(model, inputs).teams"
        )
    return found[0]


@dataclass(frozen=True, repr=False)
class Report:
    """A model's layers, and the facts that belong to no single one of them."""

    root: Layer
    """The model itself, with all other layers below it."""
    notes: tuple[Note, ...] = ()
    """What the figures alone do not say."""
    flow: Flow | None = None
    """The traced data flow; None without inputs."""
    optimizer: OptimizerState | None = None
    """The size of the optimizer's state; None without ``optimizer``."""
    memory: Memory | None = None
    """The peak memory and its parts; None without inputs."""
    batch_size: Shape | None = None
    """A TensorDict input's batch size, or else the first dimension that the inputs share."""
    inactive_params: int | None = None
    """The params of the experts that one token does not use; None where that is unknown."""
    teams: tuple[Team, ...] = ()
    """Who the members are. A summary from before release 0.2 has a team for each stack."""

    def __post_init__(self) -> None:
        """The one place where notes make figures lower bounds. All else reads the layers' flags."""
        uncounted = {note.path for note in self.notes if note.code == "uncounted-weights"}
        has_failed = any(note.code == "incomplete" for note in self.notes)
        vars(self)["root"] = _with_bounds(self.root, uncounted, has_failed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()
        if "teams" not in state:
            vars(self)["teams"] = teams_of_stacks(self.root)

    @property
    def params(self) -> int:
        """Distinct stored elements of the weights; a lower bound unless ``params_exact``."""
        return self.root.params

    @property
    def active_params(self) -> int | None:
        """``params``, less the experts that one token does not use; None where that is unknown."""
        return None if self.inactive_params is None else self.params - self.inactive_params

    @property
    def trainable_params(self) -> int:
        """Those of ``params`` that require grad."""
        return self.root.trainable_params

    @property
    def target_params(self) -> int:
        """Target copies of parameters, which are not in ``params``."""
        return self.root.target_params

    @property
    def buffers(self) -> int:
        """Elements of all other buffers."""
        return self.root.buffers

    @property
    def param_bytes(self) -> int:
        """The memory of ``params``."""
        return self.root.param_bytes

    @property
    def macs(self) -> int | None:
        """Multiplications in one forward pass; None without inputs."""
        return self.root.macs

    @property
    def backward_macs(self) -> int | None:
        """Multiplications in the backward pass, with recomputation; None without ``backward``."""
        return self.root.backward_macs

    @property
    def params_exact(self) -> bool:
        """False where ``params`` is a lower bound. A note says why."""
        return self.root.params_exact

    @property
    def macs_exact(self) -> bool | None:
        """False where ``macs`` is a lower bound; None without inputs."""
        return self.root.macs_exact

    @property
    def backward_macs_exact(self) -> bool | None:
        """False where ``backward_macs`` is a lower bound; None without ``backward``."""
        return self.root.backward_macs_exact

    @property
    def has_stats(self) -> bool:
        """Whether the weights' values were read."""
        return any(weight.stats for layer in self.root.walk() for weight in layer.weights)

    @property
    def from_checkpoint(self) -> bool:
        """Whether this was read from a file, and not from a live model."""
        return any(note.code == "checkpoint" for note in self.notes)

    def layers(self) -> tuple[Layer, ...]:
        """Every layer, the root first. A stack's members are listed once, as ``*``."""
        return tuple(self.root.walk())

    def __getitem__(self, path: str) -> Layer:
        return find(self.root, path)

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except KeyError:
            return False
        return True


def has_only_names(report: Report) -> bool:
    """Whether it was read from a state dict, which has no layers' types and nothing frozen."""
    layers = report.root.walk() if report.from_checkpoint else ()
    return any(layer.weights and layer.type == "Module" for layer in layers)


def _with_bounds(layer: Layer, uncounted: set[str], has_failed: bool) -> Layer:
    """Marks the layers that hold uncounted weights, and every layer of a run that has failed."""
    below = {path for path in uncounted if is_at_or_below(path, layer.path)}
    if not (below or has_failed):
        return layer
    children = tuple(_with_bounds(child, below, has_failed) for child in layer.children)
    is_here = any(not any(is_at_or_below(path, c.path) for c in children) for path in below)
    return replace(
        layer,
        children=children,
        has_uncounted_weights=is_here,
        is_unfinished=has_failed and layer.own_macs is not None,
    )


def teams_of_stacks(layer: Layer) -> tuple[Team, ...]:
    """The teams of a summary that was stored without any: its innermost stacks."""
    if TARGET in layer.tags:
        return ()
    inner = tuple(team for child in layer.children for team in teams_of_stacks(child))
    if inner or not (layer.stack and layer.params):
        return inner
    weights = [
        TeamWeight(join_path(at.path, w.name), role=w.role)
        for at in layer.walk()
        for w in at.weights
    ]
    name = layer.path or layer.stack.noun
    figures = layer.params_each, layer.params
    return (Team(name, layer.path, layer.all_stacks, *figures, tuple(weights)),)
