"""Rebuilds layers and stacks from names and shapes, and says where that is a matter of doubt."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from vmapinfo.checkpoint.entries import Entries
from vmapinfo.compat.tensors import is_lazy
from vmapinfo.layer import ALL_MEMBERS, TARGET, Note, Role, Shape, Stack, join_path
from vmapinfo.resolve.multi_agent import AGENT_NETWORKS
from vmapinfo.resolve.node import Node, Slot
from vmapinfo.resolve.stores import says_target
from vmapinfo.resolve.structural import stacks_for
from vmapinfo.resolve.walk import Walk

_STORE = re.compile(r"(.*_)?params(_td)?|_empty_net")
_AGENT_STORES = ("params", "_empty_net")
_BUFFER = re.compile(r"running_(mean|var)|num_batches_tracked|.*_mask")


@dataclass
class _Branch:
    key: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    branches: dict[str, _Branch] = field(default_factory=dict)

    def walk(self) -> Iterator[_Branch]:
        yield self
        for branch in self.branches.values():
            yield from branch.walk()

    def shapes(self) -> dict[str, Shape]:
        return {
            join_path(branch.key, name)[len(self.key) :]: tuple(tensor.shape)
            for branch in self.walk()
            for name, tensor in branch.tensors.items()
            if not is_lazy(tensor)
        }

    def inner_stores(self) -> list[_Branch]:
        return [
            b for b in self.walk() if b is not self and _STORE.fullmatch(b.key.rpartition(".")[2])
        ]


def _common_start(shapes: list[Shape]) -> Shape:
    agreed = takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in agreed)


def _bias_evidence(shapes: dict[str, Shape]) -> set[Shape]:
    """A bias is a vector, so any other dimensions that its weight has too are a stack's."""
    found = set()
    for name, shape in shapes.items():
        head, word, tail = name.rpartition("bias")
        weight = shapes.get(f"{head}weight{tail}") if word else None
        # Norms have a weight like their bias, of any rank; batched layers have a bias [E, 1, out].
        if weight and shape and len(weight) > len(shape) and weight[: len(shape) - 1] == shape[:-1]:
            found.add(shape[:-1])
    return found


class TreeBuilder:
    def __init__(self, entries: Entries, agents: int | None) -> None:
        self.entries, self.agents = entries, agents
        self.notes: list[Note] = []
        self.used_agents = False
        self._walk = Walk()

    def build(self) -> Node:
        top = _Branch("")
        for key, tensor in self.entries.tensors.items():
            *steps, name = key.split(".")
            branch = top
            for step in steps:
                branch = branch.branches.setdefault(step, _Branch(join_path(branch.key, step)))
            branch.tensors[name] = tensor
        return self._add(None, "", "", top, 0, "param")

    def _add(
        self,
        parent: Node | None,
        name: str,
        stored_as: str,
        branch: _Branch,
        known: int,
        role: Role,
    ) -> Node:
        """``known`` is the number of leading dimensions that enclosing stacks account for."""
        stack_shape, doubt = self._lead(
            stored_as, branch, known, in_stack=bool(parent and parent.stacks)
        )
        stacks = self._stacks(stored_as, stack_shape)
        if stacks and stored_as in _AGENT_STORES and name == stored_as:
            name = AGENT_NETWORKS
        top = node = self._walk.add_node(parent, name or ("_" if parent else ""))
        for stack in stacks:
            node.container, node.stack = "ModuleList", stack
            node = self._walk.add_node(node, ALL_MEMBERS)
        node.container = "Module"
        if stack_shape and not doubt and all(stack.noun != "agents" for stack in stacks):
            doubt = (
                f"the file does not say whether these {' × '.join(map(str, stack_shape))} "
                "members are agents, critics or an ensemble; agents= names a multi-agent "
                "net's size."
            )
        if doubt and role != "target":
            self.notes.append(Note("ambiguous-stack", top.path, doubt))
        self._fill(node, branch, known + len(stack_shape), role)
        return top

    def _fill(self, node: Node, branch: _Branch, known: int, role: Role) -> None:
        axes = tuple(stack.shared_by is None for stack in node.stacks)
        in_a_loss = node.name == "_value_estimator" or any(
            n.endswith("_params") for n in branch.branches
        )
        for name, tensor in branch.tensors.items():
            is_setting = (
                in_a_loss
                and not is_lazy(tensor)
                and not tensor.dim()
                and not name.startswith("log_alpha")
            )
            is_number = tensor.is_floating_point() or tensor.is_complex() or "weight" in name
            is_buffer = (
                is_setting or _BUFFER.fullmatch(name) or not (is_number or tensor.is_quantized)
            )
            if not is_lazy(tensor) and (tensor.is_floating_point() or tensor.is_complex()):
                tensor = tensor.detach().requires_grad_()
            node.slots.append(Slot(node, name, tensor, "buffer" if is_buffer else role, axes))
        templates = self._templates(node, branch)
        for stored_as, child in branch.branches.items():
            is_emptied = stored_as.startswith("_empty_") and "params" in branch.branches
            if is_emptied or stored_as in templates.values():
                continue
            name = templates.get(stored_as, stored_as.removesuffix("_params"))
            name = stored_as if name in branch.branches and stored_as not in templates else name
            online = (b for n, b in branch.branches.items() if not says_target(n))
            is_target = says_target(stored_as) and any(b.shapes() == child.shapes() for b in online)
            is_target = is_target and (
                bool(_STORE.fullmatch(stored_as) or child.inner_stores()) or role == "target"
            )
            top = self._add(node, name, stored_as, child, known, "target" if is_target else role)
            top.tags += (TARGET,) if is_target else ()

    def _templates(self, node: Node, branch: _Branch) -> dict[str, str]:
        """For each store, the sibling that was saved with it although it is only its template."""
        found: dict[str, str] = {}
        for store_name, store in branch.branches.items():
            stacked = store.shapes() if _STORE.fullmatch(store_name) else {}
            for name, other in branch.branches.items() if stacked else ():
                own = other.shapes()
                if (
                    own.keys() == stacked.keys()
                    and not _STORE.fullmatch(name)
                    and name not in found.values()
                    and all(
                        len(stacked[key]) > len(shape)
                        and stacked[key][len(stacked[key]) - len(shape) :] == shape
                        for key, shape in own.items()
                    )
                ):
                    found[store_name] = name
                    message = (
                        f"the file also holds the template of {store_name}, which is not counted."
                    )
                    self.notes.append(Note("unused-template", join_path(node.path, name), message))
                    break
        return found

    def _lead(self, name: str, branch: _Branch, known: int, in_stack: bool) -> tuple[Shape, str]:
        """The stack dimensions that this branch adds, and any doubt about them."""
        is_store = bool(_STORE.fullmatch(name)) or not branch.key
        if in_stack and not is_store:
            return (), ""
        shapes = {key: shape[known:] for key, shape in branch.shapes().items()}
        common = _common_start(list(shapes.values()))
        recorded = self.entries.batch_sizes.get(branch.key)
        if recorded is not None:
            stack_shape = recorded[known:]
            fits = not shapes or common[: len(stack_shape)] == stack_shape
            if stack_shape or self.entries.batch_sizes.keys() & {
                b.key for b in branch.inner_stores()
            }:
                return stack_shape if fits else (), ""
        evidence = _bias_evidence(shapes)
        stack_shape = _common_start([common, *evidence]) if evidence else ()
        if branch.inner_stores():
            return (
                self._outer_part(name, stack_shape, recorded is not None)
                if _STORE.fullmatch(name)
                else ((), "")
            )
        if evidence or not is_store or recorded is not None:
            is_one_stack = is_store or len(evidence) == 1
            return stack_shape if is_one_stack else (), ""
        if self.agents is not None and common[:1] == (self.agents,):
            return (self.agents,), ""
        if (
            common
            and all(len(shape) > 2 for shape in shapes.values())
            and (branch.key or len(shapes) > 1)
        ):
            return (), (
                f"every weight here begins with {common[0]}, which may be a stack dimension, but "
                f"nothing in the file says so. If it is, pass agents={common[0]}."
            )
        return (), ""

    def _outer_part(self, name: str, stack_shape: Shape, recorded: bool) -> tuple[Shape, str]:
        """A loss's store around a multi-agent net's: which of them does a dimension belong to?"""
        if recorded or not stack_shape:
            return (), ""
        if len(stack_shape) > 1:
            return stack_shape[:1], ""
        if self.agents is not None:
            return (() if stack_shape == (self.agents,) else stack_shape), ""
        if "qvalue" in name:
            return (
                stack_shape,
                f"read as {stack_shape[0]} critics, but they could be agents; agents= settles it.",
            )
        return (), ""

    def _stacks(self, name: str, stack_shape: Shape) -> tuple[Stack, ...]:
        stacks = stacks_for(name, stack_shape)
        if self.agents is None:
            return stacks
        if stack_shape[-1:] == (self.agents,) and stacks[-1].noun == "members":
            self.used_agents = True
            return (*stacks[:-1], Stack(self.agents, "agents"))
        if not stack_shape and name in _AGENT_STORES:
            self.used_agents = True
            return (Stack(1, "agents", self.agents),)
        return stacks
