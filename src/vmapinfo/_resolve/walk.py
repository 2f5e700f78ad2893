"""Walks a model and lays out its tree, with one subtree for each template.

The registered modules come first, and then what the model keeps where ``parameters()`` does not
look.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.methods import is_same_module
from vmapinfo._compat.modules import is_layer, loose_attributes, packed_weights, registered_modules
from vmapinfo._compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo._compat.tensors import is_blank
from vmapinfo._resolve.attributes import Attribute, all_parts, search_attributes
from vmapinfo._resolve.matching import Followers, bindings_of
from vmapinfo._resolve.templates import Kind, ModuleTensor, locate, own_tensors
from vmapinfo._resolve.tree import (
    Binding,
    Node,
    Scope,
    SettledGuesses,
    Slot,
    StoredTensor,
    TemplateGuess,
    is_trained_kind,
)
from vmapinfo._summary.layer import (
    ALL_MEMBERS,
    RAW_WEIGHTS,
    UNREGISTERED,
    Role,
    free_name,
    join_path,
)

MAX_DEPTH = 100
MAX_MODULES = 200_000


def too_many_modules() -> InvalidInputError:
    return InvalidInputError(
        f"the model has more than {MAX_MODULES:,} distinct modules; summarize a part of it"
    )


class Walk:
    """Visits each module of a model once, and makes a node for it. The sets hold ids."""

    def __init__(
        self,
        settled: SettledGuesses | None = None,
        omitted: Collection[str] = (),
        followers: Followers | None = None,
    ) -> None:
        self.settled = settled or {}
        self.omitted = omitted  # paths of weights and stores to leave out
        self.followers = followers
        self.found: list[tuple[Node, Binding]] = []  # with their owners; also the rejected ones
        self.guesses: list[TemplateGuess] = []
        self.searched: set[int] = set()  # see search_attributes
        self.root: nn.Module | None = None
        self.left_out: list[tuple[Node, Attribute]] = []  # attributes with uncounted layers
        self.first_nodes: dict[tuple[int, int], Node] = {}  # by module and scope
        self.visited: set[int] = set()  # modules
        self.seen_tensors: set[int] = set()
        self.replaced: set[int] = set()  # stores and templates that a binding stands in for
        self.stored: set[int] = set()  # tensors of stores, which are shown in their templates
        self.template_weights: list[tuple[Node, Tensor]] = []  # templates' own, unused tensors
        # Unregistered attributes, which add_unregistered takes up after the walk.
        self.unexplored: deque[tuple[Node, list[Attribute]]] = deque()

    def add_node(self, parent: Node | None, name: str, module: nn.Module | None = None) -> Node:
        if parent is None:
            self.root = module
            return Node(name, "", None, module, None, (), 0)
        path = join_path(parent.path, name)
        if parent.depth >= MAX_DEPTH:
            raise InvalidInputError(
                f"the model is nested deeper than {MAX_DEPTH} levels, below {path[:60]!r}; "
                "summarize a part of it"
            )
        stacks = (*parent.stacks, parent.stack) if parent.stack else parent.stacks
        node = Node(name, path, parent, module, parent.scope, stacks, parent.depth + 1)
        parent.children.append(node)
        return node

    def visit(self, node: Node) -> None:
        """Fills in the weights and children of a node whose module is set."""
        module = node.module
        assert module is not None
        first = self.first_nodes.setdefault((id(module), id(node.scope)), node)
        if first is not node:
            node.first = first
            for slot in first.slots:
                axes = (*slot.axes, *[False] * len(node.stacks))[: len(node.stacks)]
                node.slots.append(Slot(node, slot.name, slot.tensor, slot.role, axes, slot.key))
            return
        self.visited.add(id(module))
        if len(self.visited) > MAX_MODULES:
            raise too_many_modules()
        if not is_layer(module):
            node.container = "TensorDictParams"
            self.add_raw_weights(node, dict(tensordict_leaves(module)))
            return
        for own in own_tensors(module):
            self.add_slot(node, own)
        loose = loose_attributes(module)
        if node.scope and loose:
            loose = [entry for entry in loose if not self._add_emptied(node, module, *entry)]
        if packed := packed_weights(module):
            axes = (False,) * len(node.stacks)
            node.slots += [Slot(node, n, t, "param", axes, packed=True) for n, t in packed.items()]
            return
        attributes = search_attributes(module, loose, self.searched, self.root) if loose else []
        bindings = bindings_of(module, attributes, self.followers)
        if bindings:
            self.found += [(node, binding) for binding in bindings]
            bindings = [binding for binding in bindings if self._accepts(node, binding)]
        if bindings:
            self._add_children_and_stacks(node, module, bindings)
        else:
            for name, child in module._modules.items():
                if child is not None:
                    self._add_child(node, name, child)
        if attributes:
            self.unexplored.append((node, attributes))

    def _add_emptied(self, node: Node, module: nn.Module, name: str, value: object) -> bool:
        """Adds the stored weight that an emptied template's attribute stands for, if it is one."""
        count = len(node.slots)
        if isinstance(value, Tensor):
            self.add_slot(node, ModuleTensor(module, name, value, "attribute"))
        return len(node.slots) > count

    def is_omitted(self, parent: Node, name: str) -> bool:
        return bool(self.omitted) and join_path(parent.path, name) in self.omitted

    def _add_child(self, parent: Node, name: str, module: nn.Module) -> None:
        if not self.is_omitted(parent, name):
            self.visit(self.add_node(parent, name, module))

    def _accepts(self, owner: Node, binding: Binding) -> bool:
        return binding.guess is None or self.is_template(guess_for(owner, binding))

    def is_template(self, guess: TemplateGuess) -> bool:
        """Whether to take a layer for a template: as a run has shown, or else as guessed."""
        if guess.path not in self.settled:
            self.guesses.append(guess)
        return self.settled.get(guess.path, guess.is_template)

    def add_slot(self, node: Node, own: ModuleTensor) -> None:
        tensor, kind, scope = own.tensor, own.kind, node.scope
        stored = scope.lookup(tensor, (id(own.holder), own.name)) if scope else None
        role: Role
        if self.omitted and self.is_omitted(node, own.name):
            self.seen_tensors.add(id(tensor))
        elif stored:
            is_param = stored.tensor.requires_grad or is_trained_kind(stored.tensor)
            role = "param" if kind == "param" or is_param else "buffer"
            node.slots.append(Slot(node, own.name, stored.tensor, role, stored.axes, stored.key))
        elif kind != "attribute" and not (scope and _is_unused_meta(tensor, scope)):
            role = "param" if kind == "param" else "buffer"
            node.slots.append(Slot(node, own.name, tensor, role, (False,) * len(node.stacks)))
            self.seen_tensors.add(id(tensor))

    def add_raw_weights(self, node: Node, tensors: dict[str, Tensor]) -> None:
        """Shows a store that no template fits as it is."""
        node.tags += (RAW_WEIGHTS,)
        holder = nn.Module() if node.module is None else node.module
        for name, tensor in tensors.items():
            kind: Kind = "param" if is_trained_kind(tensor) else "buffer"
            self.add_slot(node, ModuleTensor(holder, name, tensor, kind))

    def _add_children_and_stacks(
        self, node: Node, owner: nn.Module, bindings: list[Binding]
    ) -> None:
        """Each stack takes the position of its store or template, whichever comes first."""
        replaced = {
            id(part) for binding in bindings for part in binding.replaced if part is not None
        }
        self.replaced |= replaced
        waiting = list(bindings)
        for name, child in owner._modules.items():
            if child is None:
                continue
            if id(child) not in replaced:
                self._add_child(node, name, child)
                continue
            if is_layer(child):
                self._record_spare_template(node, child, bindings)
            for binding in [b for b in waiting if any(part is child for part in b.replaced)]:
                waiting.remove(binding)
                self.add_binding(node, binding)
        for binding in waiting:
            self.add_binding(node, binding)

    def _record_spare_template(self, node: Node, spare: nn.Module, bindings: list[Binding]) -> None:
        """Records a registered template that no binding took, since parameters() lists it."""
        if all(binding.template is not spare for binding in bindings):
            stored = {id(t) for binding in bindings for t in binding.weights.values()}
            self.template_weights += [
                (node, t) for t in nn.Module.parameters(spare) if id(t) not in stored
            ]

    def add_binding(self, owner: Node | None, binding: Binding) -> Node:
        """Adds a node for each of a binding's stacks, and the template below the innermost."""
        name = binding.name
        if owner is not None:
            owner.tags += binding.owner_tags
            registered = owner.module._modules if owner.module is not None else {}
            taken = {child.name for child in owner.children}
            taken |= {n for n, child in registered.items() if id(child) not in self.replaced}
            name = free_name(name, taken)
        top = node = self.add_node(owner, name if owner else "")
        top.binding = binding
        scope, leftovers = self._scope_for(top, binding)
        top.scope = scope
        for stack in binding.stacks:
            node.container, node.stack = "ModuleList", stack
            node = self.add_node(node, ALL_MEMBERS)
        node.module = binding.template
        self.visit(node)
        for key, stored in leftovers.items():
            role: Role = "param" if is_trained_kind(stored.tensor) else "buffer"
            node.slots.append(Slot(node, key, stored.tensor, role, stored.axes, stored.key))
        return top

    def _scope_for(
        self, top: Node, binding: Binding
    ) -> tuple[Scope | None, dict[str, StoredTensor]]:
        """Maps the template's tensors to the stored ones. Also returns those left over."""
        outer = top.scope
        scope = Scope(outer, binding)
        own_axes = tuple(stack.shared_by is None for stack in binding.stacks)
        leftovers = {}
        changes_something = bool(binding.stacks)
        axes = (False,) * len(top.stacks) + own_axes
        for key, own in locate(binding.template, binding.weights, binding.located).items():
            tensor = binding.weights[key]
            if outer and (found := outer.lookup(tensor)):
                stored = StoredTensor(found.tensor, found.axes + own_axes, found.key)
            else:
                stored = StoredTensor(tensor, axes, key)
            # A layer that the template uses twice is stored twice, and runs with the first entry.
            taken = scope.by_name.setdefault((id(own.holder), own.name), stored)
            if taken.tensor is not stored.tensor:
                leftovers[key] = stored
            scope.by_identity.setdefault(id(own.tensor), stored)
            self.seen_tensors.update((id(tensor), id(own.tensor)))
            if own.tensor is not tensor:
                changes_something = True
                self.template_weights.append((top, own.tensor))
            if own.tensor is not tensor or binding.stacks:
                self.stored.add(id(tensor))
        return (scope if changes_something else outer), leftovers


def guess_for(owner: Node, binding: Binding) -> TemplateGuess:
    stored = {id(tensor): tensor for tensor in binding.weights.values()}
    own = [t for t in nn.Module.parameters(binding.template) if id(t) not in stored]
    path = join_path(owner.path, binding.name)
    return TemplateGuess(path, binding.template, own, list(stored.values()), bool(binding.guess))


def _is_unused_meta(tensor: Tensor, scope: Scope) -> bool:
    """A meta tensor that a template keeps although its real weights are stored elsewhere."""
    return is_blank(tensor) and not all(is_blank(t) for t in scope.binding.weights.values())


def add_unregistered(walk: Walk, root: Node) -> None:
    """Runs after the registered tree, so that a mere second reference to a layer adds nothing."""
    if not walk.unexplored:
        return
    tensors = (slot.tensor for slot in root.all_slots())
    finder = _UnregisteredFinder(walk, root, has_real_weights=not all(is_blank(t) for t in tensors))
    explored = []
    while walk.unexplored:
        node, attributes = walk.unexplored.popleft()
        explored += [(node, item) for item in attributes]
        is_a_list = isinstance(node.module, (nn.ModuleList, nn.ModuleDict))
        for item in attributes:
            if finder.is_new(item):
                finder.add(node, item, top=True)
            elif isinstance(item.value, (list, tuple)) and not (node.picked or is_a_list):
                node.picked = _children_in(node, item)
    walk.left_out = [
        (node, item)
        for node, item in explored
        if any(part.is_unsearched or any(map(finder.is_new, part.left_out)) for part in item.walk())
    ]


def _children_in(node: Node, item: Attribute) -> list[Node]:
    """The children that a plain list holds once more, if it holds several and nothing else."""
    children = {id(child.module): child for child in node.children}
    listed = [children.pop(id(part.value)) for part in item.parts if id(part.value) in children]
    return listed if len(listed) == len(item.value) > 1 else []


class _UnregisteredFinder:
    """Tells which attributes hold weights that the tree lacks, and adds them."""

    def __init__(self, walk: Walk, root: Node, has_real_weights: bool) -> None:
        self.walk = walk
        self.root = root
        self.has_real_weights = has_real_weights
        self.dismissed: set[int] = set()  # modules that were searched and have nothing new

    def is_new(self, item: Attribute) -> bool:
        value = item.value
        if id(value) in self.walk.replaced:
            return False
        if item.parts:
            return any(map(self.is_new, item.parts))
        if is_layer(value):
            return self._has_new_weights(value)
        return any(self._is_new_weight(tensor) for tensor in _tensors(value).values())

    def _is_new_weight(self, tensor: Tensor) -> bool:
        return is_trained_kind(tensor) and self._is_unseen(tensor)

    def _is_unseen(self, tensor: Tensor) -> bool:
        is_template = is_blank(tensor) and self.has_real_weights
        return id(tensor) not in self.walk.seen_tensors and not is_template

    def _has_new_weights(self, module: nn.Module) -> bool:
        if id(module) in self.walk.visited or id(module) in self.dismissed:
            return False
        if any(is_same_module(part, self.root.module) for _, part in registered_modules(module)):
            self.dismissed.add(id(module))  # the model's own parent
            return False
        visited, seen, searched = self.walk.visited, set[int](), set[int]()
        pending = [module]
        while pending:
            for _, part in registered_modules(pending.pop(), visited):
                if id(part) in seen:
                    continue
                seen.add(id(part))
                if any(self._is_unseen(own.tensor) for own in own_tensors(part)):
                    return True
                found = search_attributes(part, loose_attributes(part), searched, self.walk.root)
                loose = [item.value for item in all_parts(found) if not item.parts]
                if (
                    any(item.is_unsearched for item in all_parts(found))
                    or any(self._is_new_weight(t) for v in loose for t in _tensors(v).values())
                    or packed_weights(part)
                ):
                    return True
                layers = (v for v in loose if isinstance(v, nn.Module))
                pending += [v for v in layers if id(v) not in visited and id(v) not in seen]
        self.dismissed |= seen
        return False

    def add(self, parent: Node, item: Attribute, top: bool = False) -> None:
        value, name = item.value, item.names[-1]
        if isinstance(value, Tensor):
            if self._is_new_weight(value):
                holder = nn.Module() if parent.module is None else parent.module
                self.walk.add_slot(parent, ModuleTensor(holder, name, value, "param"))
            return
        name = name.replace(".", "_") or "_"
        if top or not name.isdecimal():
            name = free_name(name, {child.name for child in parent.children})
        if self.walk.is_omitted(parent, name):
            return
        node = self.walk.add_node(parent, name, value if is_layer(value) else None)
        node.tags += (UNREGISTERED,) if top else ()
        if node.module is not None:
            self.walk.visit(node)
            return
        node.container = type(value).__name__
        if not item.parts or (isinstance(value, dict) and _holds_only_tensors(item)):
            tensors = item.leaves() if item.parts else _tensors(value)
            self.walk.add_raw_weights(
                node, {k: t for k, t in tensors.items() if self._is_unseen(t)}
            )
            return
        for part in item.parts:
            weightless = is_layer(part.value) and not any(
                own_tensors(module) for _, module in registered_modules(part.value)
            )
            if self.is_new(part) or weightless or id(part.value) in self.walk.visited:
                self.add(node, part)


def _tensors(value: object) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {"": value}
    return dict(tensordict_leaves(value)) if is_tensordict(value) else {}


def _holds_only_tensors(item: Attribute) -> bool:
    return all(part.parts or isinstance(part.value, Tensor) for part in item.walk())
