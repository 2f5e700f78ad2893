"""Rebuilds layers and stacks from names and shapes, and notes where they are ambiguous."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from vmapinfo._checkpoint import buffers
from vmapinfo._checkpoint.formats.huggingface import is_mask_or_table
from vmapinfo._checkpoint.quantized import is_scale
from vmapinfo._checkpoint.select import Entries
from vmapinfo._checkpoint.tensors import is_quantized
from vmapinfo._compat.tensors import is_lazy, storage_id
from vmapinfo._resolve import names as rules
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._resolve.walk import Walk
from vmapinfo._summary.layer import ALL_MEMBERS, TARGET, Note, Role, Shape, Stack, join_path
from vmapinfo._values.blocks import is_readable

_TORCHRLS_TARGET = re.compile(r"target_.+_params")


class TreeBuilder:
    """Makes the nodes for a file's entries."""

    def __init__(self, entries: Entries, agents: int | None) -> None:
        self.entries, self.agents = entries, agents
        self.notes: list[Note] = []
        self.keys: dict[Node, str] = {}
        self.presumed_copies: dict[str, list[Tensor]] = {}  # by key: no params, by their names
        self._top = _branches_of(entries.tensors)
        self._followed = _find_followed(self._top)
        self._unused_templates = _find_unused_templates(self._top, self._followed)
        self._detached: dict[str, Tensor] = {}  # by key: the weight that it is a saved copy of
        self._holders: dict[str, Node] = {}  # by path: the dicts that hold whole models too
        self._walk = Walk()

    def build(self, beside: Node | None = None) -> Node:
        """``beside`` is the root of the file's whole models, which gets these nodes too."""
        for store in self._top.inner_stores():
            if store.key in self._followed and not rules.says_target(store.name):
                self._tie_detached(store, self._followed[store.key])
        if beside is None:
            return self._add(None, "", self._top, "param")
        self._holders = {n.path: n for n in beside.walk() if isinstance(n.module, Models)}
        self._add_slots(beside, self._top, "param")
        self._add_children(beside, self._top, "param")
        return beside

    def _tie_detached(self, store: _Branch, stack: _Branch) -> None:
        """Older tensordict saves a copy of a store that, in the model, only views another."""
        if store.memory() != stack.memory():
            self._detached |= {store.key + key: tensor for key, tensor in stack.leaves().items()}
            message = f"presumed by its name to be a detached view of {stack.key}, and not counted."
            self.notes.append(Note("detached-copy", store.key, message))
            self._presume_copy(store)

    def _presume_copy(self, branch: _Branch) -> None:
        self.presumed_copies[branch.key] = list(filter(is_readable, branch.leaves().values()))

    def _add(self, parent: Node | None, name: str, branch: _Branch, role: Role) -> Node:
        stack_shape, doubt = self._stack_shape(branch, parent.stacks if parent else ())
        stacks = rules.stacks_for(branch.name, stack_shape)
        agents_name = rules.agents_name(branch.name)
        if self.agents:
            stacks = rules.as_agents(stacks, self.agents, shared=bool(agents_name)) or stacks
        if stacks and name == branch.name:
            name = agents_name or name
        holder = None if stacks else self._holders.get(branch.key)
        top = node = holder or self._walk.add_node(parent, name or ("_" if parent else ""))
        for stack in stacks:
            node.container, node.stack = "ModuleList", stack
            node = self._walk.add_node(node, ALL_MEMBERS)
        node.container, self.keys[node] = "Module", branch.key
        if stack_shape and not doubt and all(stack.noun != "agents" for stack in stacks):
            doubt = (
                f"the file does not say whether these {' × '.join(map(str, stack_shape))} "
                "members are agents, critics or an ensemble; agents= names a multi-agent "
                "net's size."
            )
        if doubt and role != "target" and branch.key not in self._followed:
            self.notes.append(Note("ambiguous-stack", top.path, doubt))
        self._add_slots(node, branch, role)
        self._add_children(node, branch, role)
        return top

    def _add_slots(self, node: Node, branch: _Branch, role: Role) -> None:
        axes = tuple(stack.shared_by is None for stack in node.stacks)
        siblings = branch.tensors.keys() | branch.branches.keys()
        shaped = {name: t for name, t in branch.tensors.items() if not is_lazy(t)}
        for name, tensor in branch.tensors.items():
            shape = None if is_lazy(tensor) else tuple(tensor.shape)
            is_number = tensor.is_floating_point() or tensor.is_complex()
            is_buffer = (
                buffers.is_buffer(name, shape, node.name, siblings)
                or not (is_number or "weight" in name)
                or (name in shaped and is_scale(name, tensor, shaped))
                or (name in shaped and is_mask_or_table(name, tensor, shaped))
            )
            key = join_path(branch.key, name)
            tensor = self._detached.get(key, tensor)
            if name in shaped and is_number and not is_quantized(tensor):
                tensor = tensor.detach().requires_grad_()
            node.slots.append(Slot(node, name, tensor, "buffer" if is_buffer else role, axes, key))

    def _add_children(self, node: Node, branch: _Branch, role: Role) -> None:
        templates = self._templates(node, branch)
        stores = [name for name in branch.branches if rules.agents_name(name)]
        for stored_as, child in branch.branches.items():
            if stored_as in templates.values() or any(rules.is_pair(s, stored_as) for s in stores):
                continue
            if child.key in self._unused_templates:
                self._note_template(node, stored_as, "a stack")
                if not any(rules.is_pair(store, stored_as) for store in branch.branches):
                    self._presume_copy(child)
                continue
            name = templates.get(stored_as, rules.stack_name(stored_as))
            sibling = None if stored_as in templates else branch.branches.get(name)
            if sibling and sibling.key not in self._unused_templates:
                name = stored_as
            online = (b.shapes() for n, b in branch.branches.items() if not rules.says_target(n))
            is_target = (
                rules.says_target(stored_as)
                and (rules.is_store(stored_as) or bool(child.inner_stores()) or role == "target")
                and (
                    child.key in self._followed
                    or rules.is_target(stored_as, child.shapes(), online)
                )
            )
            top = self._add(node, name, child, "target" if is_target else role)
            if is_target:
                top.tags += (TARGET,)
                if role != "target" and not _TORCHRLS_TARGET.fullmatch(stored_as):
                    self._presume_copy(child)

    def _templates(self, node: Node, branch: _Branch) -> dict[str, str]:
        """For each store, the sibling that was saved with it although it is only its template."""
        found: dict[str, str] = {}
        for store in filter(rules.is_store, branch.branches):
            stored = branch.branches[store]
            shapes = stored.shapes()
            fitting = [
                name
                for name, other in branch.branches.items()
                if not (rules.is_store(name) or name in found.values())
                and _is_template(other.shapes(), shapes)
            ]
            emptied = [name for name in fitting if not branch.branches[name].has_values()]
            # A stack's second store takes no working layer, unlike the stack at a second place.
            if self._followed.get(stored.key, stored).name != store:
                fitting = [name for name in fitting if rules.shared_words(store, name)]
            for name in (emptied or fitting)[:1]:
                found[store] = name
                self._note_template(node, name, store)
                if not rules.is_pair(store, name):
                    self._presume_copy(branch.branches[name])
        return found

    def _note_template(self, node: Node, name: str, store: str) -> None:
        message = f"the file also holds the template of {store}, which is not counted."
        self.notes.append(Note("unused-template", join_path(node.path, name), message))

    def _stack_shape(self, branch: _Branch, around: tuple[Stack, ...]) -> tuple[Shape, str]:
        """The stack dimensions that a branch adds to those around it, and any doubt about them."""
        is_store = rules.is_store(branch.name) or not branch.key
        if around and not is_store:
            return (), ""
        known = sum(stack.shared_by is None for stack in around)
        shapes = {key: shape[known:] for key, shape in branch.shapes().items()}
        common = _common_prefix(list(shapes.values()))
        recorded = self.entries.batch_sizes.get(branch.key)
        if recorded is not None:
            stack_shape = recorded[known:]
            fits = not shapes or common[: len(stack_shape)] == stack_shape
            if stack_shape or any(b.key in self.entries.batch_sizes for b in branch.inner_stores()):
                return stack_shape if fits else (), ""
        from_biases = _stacks_from_biases(shapes)
        stack_shape = _common_prefix([common, *from_biases]) if from_biases else ()
        if branch.inner_stores():
            if not rules.is_store(branch.name) or recorded is not None:
                return (), ""
            return self._outer_stack_shape(branch.name, stack_shape)
        if from_biases or not is_store or recorded is not None:
            is_one_stack = is_store or len(from_biases) == 1
            return stack_shape if is_one_stack else (), ""
        if self.agents is not None and common[:1] == (self.agents,):
            return (self.agents,), ""
        may_be_stacked = common[:1] > (1,) and all(len(shape) > 2 for shape in shapes.values())
        if may_be_stacked and (branch.key or len(shapes) > 1):
            return (), (
                f"every weight here begins with {common[0]}, which may be a stack dimension, but "
                f"nothing in the file says so. If it is, pass agents={common[0]}."
            )
        return (), ""

    def _outer_stack_shape(self, name: str, stack_shape: Shape) -> tuple[Shape, str]:
        """The dimensions that belong to a loss's store, and not to the multi-agent net in it."""
        if len(stack_shape) != 1:
            return stack_shape[:1], ""
        if self.agents is not None:
            return (() if stack_shape == (self.agents,) else stack_shape), ""
        doubt = f"read as {stack_shape[0]} critics, but they could be agents; agents= settles it."
        return (stack_shape, doubt) if rules.is_usually_stacked(name) else ((), "")


@dataclass
class _Branch:
    """The saved tensors whose names begin with ``key``."""

    key: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    branches: dict[str, _Branch] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    def walk(self) -> Iterator[_Branch]:
        yield self
        for branch in self.branches.values():
            yield from branch.walk()

    def leaves(self) -> dict[str, Tensor]:
        return {
            join_path(branch.key, name)[len(self.key) :]: tensor
            for branch in self.walk()
            for name, tensor in branch.tensors.items()
            if not is_lazy(tensor)
        }

    def shapes(self) -> dict[str, Shape]:
        return {key: tuple(tensor.shape) for key, tensor in self.leaves().items()}

    def has_values(self) -> bool:
        return any(map(is_readable, self.leaves().values()))

    def memory(self) -> frozenset[object]:
        """Equal for two branches that view the same weights."""
        leaves = self.leaves().items()
        return frozenset((key, storage_id(t), t.storage_offset(), t.shape) for key, t in leaves)

    def nearness(self, other: _Branch) -> tuple[int, int]:
        steps = zip(self.key.split("."), other.key.split("."), strict=False)
        words = rules.shared_words(self.name, other.key.replace(".", "_"))
        return len(list(takewhile(lambda pair: pair[0] == pair[1], steps))), len(words)

    def inner_stores(self) -> list[_Branch]:
        return [b for b in self.walk() if b is not self and rules.is_store(b.name)]

    def outside_stores(self) -> Iterator[_Branch]:
        for branch in self.branches.values():
            if not rules.is_store(branch.name):
                yield branch
                yield from branch.outside_stores()


def _branches_of(tensors: dict[str, Tensor]) -> _Branch:
    top = _Branch("")
    for key, tensor in tensors.items():
        *steps, name = key.split(".")
        branch = top
        for step in steps:
            branch = branch.branches.setdefault(step, _Branch(join_path(branch.key, step)))
        branch.tensors[name] = tensor
    return top


def _is_template(shapes: rules.Shapes, stored: rules.Shapes) -> bool:
    return (
        bool(shapes)
        and shapes.keys() == stored.keys()
        and all(rules.leading_dims(stored[key], shape) for key, shape in shapes.items())
    )


def _common_prefix(shapes: list[Shape]) -> Shape:
    agreed = takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in agreed)


def _stacks_from_biases(shapes: dict[str, Shape]) -> set[Shape]:
    """A bias is a vector, so the leading dimensions that it shares with its weight are a stack."""
    found = set()
    for name, shape in shapes.items():
        head, word, tail = name.rpartition("bias")
        weight = shapes.get(f"{head}weight{tail}") if word else None
        # Norms have a weight like their bias, of any rank; batched layers have a bias [E, 1, out].
        if weight and shape and len(weight) > len(shape) and weight[: len(shape) - 1] == shape[:-1]:
            found.add(shape[:-1])
    return found


def _find_followed(top: _Branch) -> dict[str, _Branch]:
    """For the key of each store that views or mirrors another, anywhere in the file: that one."""

    def is_named_copy(store: _Branch) -> bool:
        return rules.says_target(store.name) or rules.says_detached(store.name)

    followed = {}
    by_memory: dict[object, _Branch] = {}
    by_shapes: dict[object, list[_Branch]] = defaultdict(list)
    for store in sorted(filter(_Branch.leaves, top.inner_stores()), key=is_named_copy):
        alike = by_shapes[frozenset(store.shapes().items())]
        if viewed := by_memory.get(store.memory()):
            followed[store.key] = viewed
        elif not is_named_copy(store):
            by_memory[store.memory()] = store
            alike.append(store)
        elif alike:  # a target needs only the shapes
            is_target = rules.says_target(store.name)
            followed[store.key] = alike[0] if is_target else max(alike, key=store.nearness)
    return followed


def _find_unused_templates(top: _Branch, followed: Container[str]) -> set[str]:
    """The keys of the layers, anywhere in the file, that only stand for a store's weights."""
    stores = top.inner_stores()
    layers = {b.key: b for b in top.outside_stores()} if stores else {}
    emptied = {key: layer for key, layer in layers.items() if not layer.has_values()}
    with_values = [store.shapes() for store in stores if emptied and store.has_values()]
    unused = set()
    for key, layer in reversed(emptied.items()):  # the innermost first
        shapes, parts = layer.shapes(), layer.branches.values()
        fits = shapes and any(shapes == s or _is_template(shapes, s) for s in with_values)
        if fits or (not layer.tensors and all(part.key in unused for part in parts)):
            unused.add(key)
    # A loss makes its stack from a layer that the file may also hold.
    of_losses = [
        store.shapes()
        for store in stores
        if rules.stack_name(store.name) != store.name and store.key not in followed
    ]
    templates = [layers[key].shapes() for key in unused]
    lacking = [s for s in of_losses if not any(_is_template(shapes, s) for shapes in templates)]
    for key, layer in layers.items() if lacking else ():
        shapes = layer.shapes()
        if shapes not in of_losses and any(_is_template(shapes, stored) for stored in lacking):
            unused.add(key)
    return unused
