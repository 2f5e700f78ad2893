"""Builds the un-stacked model: ordinary modules whose weights are views of the stacks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.tensordicts import is_instance
from vmapinfo.compat.tensors import alias, is_dense, is_lazy, lazy_copy, storage_id, without_vmap
from vmapinfo.integrations import require_model
from vmapinfo.isolate.copier import Copier
from vmapinfo.isolate.isolation import unwrap_compiled
from vmapinfo.members.conventions import adapt
from vmapinfo.members.filling import fill, refresh
from vmapinfo.resolve import resolve
from vmapinfo.resolve.holdings import is_layer
from vmapinfo.resolve.node import Node, Scope, Slot, is_trained_kind, select_member

Index = tuple[int, ...]

# A forward updates running statistics. Those are small, and copied so that the original's stay.
_COPIED_BUFFER_SIZE = 2**14


def unstack(model: nn.Module) -> nn.Module:
    """The model with every stack as a ModuleList of real members, and no vmap.

    Module names are the summary's paths. The weights are views: they follow the original's
    optimizer steps, but gradients do not flow back to it. The original is not changed.
    """
    return Unstacker().build(resolve(require_model(model)).root)


class Unstacker:
    """``always_per_agent`` calls a shared net once for each agent even where that could change
    its output. ``plain_stores`` makes ordinary modules of unmatched stores, which cannot run."""

    def __init__(self, *, always_per_agent: bool = False, plain_stores: bool = False) -> None:
        self.always_per_agent = always_per_agent
        self.plain_stores = plain_stores
        self.modules: dict[tuple[Node, Index], nn.Module] = {}
        self._copiers: dict[tuple[Scope | None, Index], Copier] = {}
        self._views: dict[Any, Tensor] = {}

    def build(self, node: Node, index: Index = ()) -> nn.Module:
        with torch.inference_mode(False):
            module = self.modules[node, index] = self._build(node, index)
        return module

    def _build(self, node: Node, index: Index) -> nn.Module:
        if node.stack:
            members = (self.build(node.children[0], (*index, at)) for at in range(node.stack.size))
            return nn.ModuleList(members)
        if node.module is None or (self.plain_stores and not is_layer(node.module)):
            return self._container(node, index)
        copier = self._copiers.setdefault((node.scope, index), Copier(self._alias, lasting=True))
        module = copier.copy(node.module)
        opaque = isinstance(module, torch.jit.ScriptModule) or any(s.packed for s in node.slots)
        if node.first is not None or opaque or not is_layer(module):
            return module
        unwrap_compiled(module)
        if is_instance(module, "torchrl.modules", "VmapModule"):
            module.__dict__["mock"] = True  # its own switch from vmap to a loop
        removed = self._remove_stores(module, node)
        for slot in node.slots:
            if slot.key is not None or slot.name not in module._buffers:
                fill(module, slot.name, self._member_view(slot, index))
        refresh(module)
        children = {child.name: self.build(child, index) for child in node.children}
        if not any(child.binding for child in node.children):
            # Plain lists and dicts stay where the forward expects them, and are registered too.
            module._modules.update(children)
            return module
        for name in children:
            module.__dict__.pop(name, None)
        module._modules.clear()
        module._modules.update(children)
        adapt(module, node, removed, self.always_per_agent)
        return module

    def _container(self, node: Node, index: Index) -> nn.Module:
        in_order = [child.name for child in node.children] == list(
            map(str, range(len(node.children)))
        )
        module = nn.ModuleList() if in_order and not node.slots else nn.ModuleDict()
        module._modules.update({child.name: self.build(child, index) for child in node.children})
        for slot in node.slots:
            fill(module, slot.name, self._member_view(slot, index))
        return module

    def _remove_stores(self, module: nn.Module, node: Node) -> dict[str, Any]:
        replaced = {
            id(part)
            for child in node.children
            if child.binding
            for part in child.binding.replaced
            if part is not None
        }
        if not replaced or node.module is None:
            return {}
        originals = {**vars(node.module), **node.module._modules}
        removed = {name: value for name, value in originals.items() if id(value) in replaced}
        for name in removed:
            module.__dict__.pop(name, None)
        kept = {slot.name for slot in node.slots}
        for table in (module._parameters, module._buffers):
            for name in table.keys() - kept:
                del table[name]
        return removed

    def _member_view(self, slot: Slot, index: Index) -> Tensor:
        tensor = slot.tensor
        if is_lazy(tensor):
            lazy: Any = (
                nn.UninitializedParameter if slot.role == "param" else nn.UninitializedBuffer
            )
            unshaped: Tensor = lazy(slot.trainable, tensor.device, tensor.dtype)
            return unshaped
        view = select_member(tensor, slot.axes, index) if any(slot.axes) else tensor.detach()
        if slot.role == "param":
            return self._parameter(view, (slot.tied_to or slot).trainable)
        return view if slot.role == "target" else _buffer(view)

    def _alias(self, tensor: Tensor) -> Tensor:
        tensor = without_vmap(tensor)
        if is_lazy(tensor):
            return lazy_copy(tensor)
        if is_trained_kind(tensor):
            return self._parameter(tensor.detach(), tensor.requires_grad)
        return _buffer(tensor.detach())

    def _parameter(self, view: Tensor, trainable: bool) -> Tensor:
        """Equal views become one Parameter, so that tied weights stay tied."""
        if not is_dense(view):
            return nn.Parameter(view, trainable)
        key = (
            storage_id(view),
            view.storage_offset(),
            view.shape,
            view.stride(),
            view.dtype,
        )
        if key not in self._views:
            self._views[key] = nn.Parameter(alias(view), trainable)
        return self._views[key]


def _buffer(view: Tensor) -> Tensor:
    return view.clone() if view.numel() <= _COPIED_BUFFER_SIZE else view
