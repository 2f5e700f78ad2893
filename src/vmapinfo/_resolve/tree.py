"""A model's tree, as if each stack were a ModuleList. It points at live modules and tensors.

A Node is one place in it, and a Slot is one weight of a node. A Binding pairs a template with its
stacked weights. Below it, a Scope maps the template's own tensors to the stored ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._compat.modules import registered_modules
from vmapinfo._compat.tensors import is_dense, is_lazy
from vmapinfo._resolve.templates import ModuleTensor
from vmapinfo._summary.layer import Note, Role, Shape, Stack, join_path, member_shape

Picks = tuple[int | None, ...]  # a number for each stack, outermost first; None for all members


class Encoding(NamedTuple):
    """A weight as its layer computes with it, and what it takes to store."""

    shape: Shape
    dtype: str  # of the stored values, such as "int8" or "nf4"
    nbytes: int  # scales and zero points included
    decode: Callable[[], Tensor] | None = None  # gives its values, as a plain tensor
    stored_values: int | None = None  # of a sparse weight in a file
    note: Note | None = None  # what a file leaves in doubt about it


@cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def is_trained_kind(tensor: Tensor) -> bool:
    """Whether a tensor is the kind that an optimizer takes, frozen or not."""
    return (tensor.requires_grad and tensor.is_leaf) or isinstance(tensor, nn.Parameter)


@dataclass(eq=False, repr=False)
class Binding:
    """A template and the weights that it runs with. This is what a resolver finds.

    ``stack_shape`` is the weights' stack dimensions. ``stacks`` describes them, and may add the
    one-member stack of a shared net. ``replaced`` holds objects that the binding stands in for,
    which are then not shown on their own.
    """

    name: str
    template: nn.Module
    weights: dict[str, Tensor]
    stack_shape: Shape
    stacks: tuple[Stack, ...]
    store_name: str = ""
    replaced: list[object] = field(default_factory=list)
    owner_tags: tuple[str, ...] = ()
    located: dict[str, ModuleTensor] = field(default_factory=dict)  # spares a second search
    guess: bool | None = None  # if it is in doubt: whether ``template`` is only a template


class StoredTensor(NamedTuple):
    """A stored tensor, and for each enclosing stack whether it has that dimension."""

    tensor: Tensor
    axes: tuple[bool, ...]
    key: str

    def share(self, picks: Picks) -> Tensor:
        kept = (pick for pick, present in zip(picks, self.axes, strict=False) if present)
        index = tuple(slice(None) if pick is None else pick for pick in kept)
        return self.tensor.detach()[index] if index else self.tensor.detach()


@dataclass(eq=False, repr=False)
class Scope:
    """Maps a template's own tensors to the stored ones, by (layer's id, name) and by id."""

    parent: Scope | None
    binding: Binding
    by_name: dict[tuple[int, str], StoredTensor] = field(default_factory=dict)
    by_identity: dict[int, StoredTensor] = field(default_factory=dict)

    def lookup(self, tensor: Tensor, name: tuple[int, str] | None = None) -> StoredTensor | None:
        """The stored tensor that replaces this one, here or in an enclosing stack."""
        if name in self.by_name:
            return self.by_name[name]
        found = self.by_identity.get(id(tensor))
        if found is None and self.parent and (outer := self.parent.lookup(tensor, name)):
            return outer._replace(axes=outer.axes + (False,) * len(self.binding.stacks))
        return found


@dataclass(slots=True, eq=False, repr=False)
class Slot:
    """One weight of a node. The ledger fills in what it counts for."""

    node: Node
    name: str
    tensor: Tensor
    role: Role
    axes: tuple[bool, ...]  # for each enclosing stack, whether the tensor has that dimension
    key: str | None = None  # its name in the store, when it comes from one
    packed: bool = False  # unpacked from a quantized layer, so not among its parameters
    count: int = 0
    nbytes: int = 0
    stored: tuple[int, ...] = ()  # for each enclosing stack, how many copies are in memory
    tied_to: Slot | None = None
    encoding: Encoding | None = None
    member_dim: int | None = None  # set where the innermost stack lies along one of its own axes

    @property
    def path(self) -> str:
        return join_path(self.node.path, self.name)

    @property
    def shape(self) -> Shape | None:
        """The shape in one member."""
        if is_lazy(self.tensor):
            return None
        shape = tuple((self.encoding or self.tensor).shape)
        if self.member_dim is None:
            return shape[sum(self.axes) :] if self.axes else shape
        return member_shape(shape[sum(self.axes) - 1 :], self.member_dim, self.node.stacks[-1].size)

    def share(self, tensor: Tensor, picks: Picks = ()) -> Tensor:
        """Some members' part of the weight, or of a tensor of its shape, as a detached view.

        The stacks that ``picks`` leaves open come first, where the weight has them.
        """
        if self.member_dim is not None:
            size, at = self.node.stacks[-1].size, sum(self.axes) - 1
            if tensor.shape[dim := at + self.member_dim] != size:  # the members lie end to end
                tensor = tensor.detach().unflatten(dim, (size, -1))
            tensor = tensor.detach().movedim(dim, at)
        return StoredTensor(tensor, self.axes, "").share(picks)

    @property
    def dtype(self) -> str:
        return self.encoding.dtype if self.encoding else dtype_name(self.tensor.dtype)

    @property
    def has_values(self) -> bool:
        tensor = self.tensor
        if is_lazy(tensor) or tensor.is_meta:
            return False
        if self.encoding:
            return self.encoding.decode is not None
        if is_dense(tensor):  # its storage may have been freed
            return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()
        return tensor.is_quantized or tensor.layout is not torch.strided

    def values(self) -> Tensor | None:
        """All members' values as a plain tensor, or None where there are none to read."""
        if not self.has_values:
            return None
        if self.encoding and self.encoding.decode:
            return self.encoding.decode().detach()
        tensor = self.tensor.detach()
        return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()

    @property
    def trainable(self) -> bool:
        return self.role == "param" and self.tensor.requires_grad and not self.packed


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One place in the un-stacked model. Stacks and plain containers have no ``module``."""

    name: str
    path: str
    parent: Node | None
    module: nn.Module | None
    scope: Scope | None
    stacks: tuple[Stack, ...]
    depth: int
    container: str = ""  # the type name of a node without a module
    stack: Stack | None = None
    binding: Binding | None = None  # set on the outermost node that a binding made
    first: Node | None = None  # the module's first place, if this is a later one
    tags: tuple[str, ...] = ()
    slots: list[Slot] = field(default_factory=list)
    children: list[Node] = field(default_factory=list)
    is_stock: bool = False  # one of torch's own layers, with weights of the usual dimensions
    listed_agents: int = 0  # in a file: its children are this many agents, by ``agents=``
    picked: Sequence[Node] = ()  # those of its children that a plain list also holds

    @property
    def entries(self) -> Sequence[Node]:
        """Its modules, where it is taken as a list."""
        return self.picked or self.children

    def walk(self) -> Iterator[Node]:
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            if node.children:
                pending += node.children[::-1]

    def ancestors(self) -> Iterator[Node]:
        """From the parent up to the root."""
        node = self.parent
        while node is not None:
            yield node
            node = node.parent

    def all_slots(self) -> Iterator[Slot]:
        return (slot for node in self.walk() for slot in node.slots)


# For each path whose guess a run has settled: whether the layer there is a template.
SettledGuesses = Mapping[str, bool]


class TemplateGuess(NamedTuple):
    """A layer that has real weights of its own, and that stacked weights fit as well.

    Structure cannot tell whether it is only their template or a working layer. ``is_template`` is
    guessed from the owner's code, until a run shows which weights the layer computes with.
    """

    path: str
    layer: nn.Module
    own: Sequence[Tensor]
    stored: Sequence[Tensor]
    is_template: bool
    is_noted: bool = True  # False where structure leaves no doubt worth a note

    def settle(
        self, has_read: Callable[[Tensor], bool], has_run: Callable[[nn.Module], bool]
    ) -> bool | None:
        """Whether the layer ran with the stacked weights and not its own; None if with neither."""
        if any(map(has_read, self.own)):
            return False
        ran = any(has_run(part) for _, part in registered_modules(self.layer))
        return True if ran and any(map(has_read, self.stored)) else None


@dataclass(eq=False, repr=False)
class Resolved:
    """What ``resolve`` returns: the tree, with its nodes and counted slots also as flat lists."""

    root: Node
    nodes: list[Node]
    slots: list[Slot]
    notes: list[Note]
    registered: int  # how many tensors parameters() lists
    guesses: list[TemplateGuess]  # that no run has settled yet
    settled: SettledGuesses  # by earlier runs

    def settle_guesses(
        self, has_read: Callable[[Tensor], bool], has_run: Callable[[nn.Module], bool]
    ) -> SettledGuesses:
        """The guesses settled so far, and by a run that read these tensors and ran these layers."""
        settled = dict(self.settled)
        answers = {guess.path: guess.settle(has_read, has_run) for guess in self.guesses}
        settled.update((path, answer) for path, answer in answers.items() if answer is not None)
        return settled

    def has_wrong_guess(self, settled: SettledGuesses) -> bool:
        """Whether a run contradicts this tree, so that the model must be resolved again."""
        return any(settled.get(g.path, g.is_template) != g.is_template for g in self.guesses)

    @property
    def lazy(self) -> bool:
        return any(is_lazy(slot.tensor) for slot in self.slots)

    def modules_and_weights(self) -> Iterator[nn.Module | Tensor]:
        """What a copy of the model must have from the start."""
        yield from (node.module for node in self.nodes if node.module is not None)
        yield from (slot.tensor for slot in self.slots)

    def release(self) -> None:
        """Breaks the tree's cycles: the garbage collector is slow to free a large one."""
        for node in self.nodes:
            node.children.clear()
            node.slots.clear()

    @property
    def has_stores(self) -> bool:
        """Whether any weights live in a store instead of in their layers."""
        return any(node.binding or node.container == "TensorDictParams" for node in self.nodes)
