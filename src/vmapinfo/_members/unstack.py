"""Builds members as real modules, and from them the un-stacked model, which needs no vmap."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.pickles import public
from vmapinfo._compat.modules import (
    MODULE_TABLES,
    clear_forward_pre_hooks,
    is_layer,
    refresh_flat_weights,
)
from vmapinfo._compat.tensors import alias, is_dense, is_lazy, lazy_copy, storage_id, without_vmap
from vmapinfo._integrations import hooks, require_whole
from vmapinfo._isolate.adapters import Unrunnable, Unstacked, adapted_class
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.isolation import unwrap_compiled
from vmapinfo._resolve import describe, resolve
from vmapinfo._resolve.tree import Node, Scope, Slot, is_trained_kind

Index = tuple[int, ...]  # a member's number in each enclosing stack

# A forward updates running statistics. Those are small, and copied so that the original's stay.
_COPIED_BUFFER_SIZE = 2**14


def unstack(model: nn.Module) -> nn.Module:
    """The model with every stack as a ModuleList of real members, and no vmap.

    Module names are the summary's paths. The weights are views: they follow the original's
    optimizer steps, but gradients do not flow back to it. A forward leaves the original's running
    statistics alone, while ``load_state_dict`` writes them to it, as it does the weights.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> unstack(net).agent_networks[2][0]
        Linear(in_features=6, out_features=8, bias=True)
    """
    unstacker = Unstacker()
    unstacked = unstacker.build(resolve(require_whole(model)).root)
    copied = unstacker.builder.copied_buffers
    for layer in unstacked.modules():
        buffers = layer._buffers.items()
        if originals := {name: copied[id(own)][1] for name, own in buffers if id(own) in copied}:
            hook = WriteThrough(layer, originals)
            # A scripted layer runs these hooks, but hides the methods.
            nn.Module._register_load_state_dict_pre_hook(layer, hook.before_load, with_module=True)
            nn.Module.register_load_state_dict_post_hook(layer, hook.after_load)
    return unstacked


@public
class WriteThrough:
    """Passes the buffers that a layer loads on to the original's, of which they are copies.

    Like the weights, they part from the original in a copy or a pickle, and after a cast or a move.
    """

    def __init__(
        self, layer: nn.Module | None = None, originals: dict[str, Tensor] | None = None
    ) -> None:
        self._originals = originals or {}
        self._place = None if layer is None else self._place_of(layer)
        self._loaded: list[str] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteThrough, ()

    def before_load(
        self, layer: nn.Module, state: dict[str, Any], prefix: str, about: dict[str, Any], *_: Any
    ) -> None:
        """A buffer that is not loaded may have moved in a forward, which must not be passed on."""
        self._loaded = [
            name
            for name, original in self._originals.items()
            if getattr(state.get(prefix + name), "shape", None) == original.shape
            and state[prefix + name] is not layer._buffers[name]  # BatchNorm fills in its count
            and not about.get("assign_to_params_buffers")
        ]

    def after_load(self, layer: nn.Module, keys: Any) -> None:
        if self._loaded and self._place_of(layer) == self._place:
            for name in self._loaded:
                original = self._originals[name]
                target = alias(original) if is_dense(original) else original
                target.copy_(getattr(layer, name).detach())

    def _place_of(self, layer: nn.Module) -> tuple[object, ...]:
        """Stays the same for as long as the layer's weights are views of the original's."""
        weights = (w for w in layer.parameters(recurse=False) if not is_lazy(w) and is_dense(w))
        buffers = (b for b in layer._buffers.values() if b is not None)
        return id(layer), *map(storage_id, weights), *((b.dtype, b.device) for b in buffers)


class Unstacker:
    """Rebuilds a model with a ModuleList of real members in the place of each stack.

    ``always_per_agent`` calls a shared net once for each agent even where that could change its
    output. ``plain_stores`` makes ordinary modules of unmatched stores, which cannot run.
    """

    def __init__(self, *, always_per_agent: bool = False, plain_stores: bool = False) -> None:
        self.always_per_agent = always_per_agent
        self.plain_stores = plain_stores
        self.modules: dict[tuple[Node, Index], nn.Module] = {}
        self.builder = MemberBuilder(independent=False)

    def build(self, node: Node, index: Index = ()) -> nn.Module:
        with torch.inference_mode(False):
            module = self.modules[node, index] = self._build(node, index)
        return module

    def _build(self, node: Node, index: Index) -> nn.Module:
        if node.stack:
            members = (self.build(node.children[0], (*index, at)) for at in range(node.stack.size))
            return nn.ModuleList(members)
        if node.module is None or (self.plain_stores and not is_layer(node.module)):
            names = [child.name for child in node.children]
            is_list = names == list(map(str, range(len(names)))) and not node.slots
            module: nn.Module = nn.ModuleList() if is_list else nn.ModuleDict()
            self._register(module, node, index, node.slots)
            return module
        module = self.builder.layer(node, index)
        if is_editable(node):
            stacks = [child for child in node.children if child.binding]
            removed = _remove_stores(module, node, stacks) if stacks else {}
            unstored = [s for s in node.slots if s.key is None and s.name not in module._buffers]
            # Plain lists and dicts stay where the forward expects them, and are registered too.
            self._register(module, node, index, unstored)
            templates = {stack.name: stack.binding.template for stack in stacks if stack.binding}
            _adapt(Unstacked(module, templates, removed, self.always_per_agent), node.module)
        return module

    def _register(self, module: nn.Module, node: Node, index: Index, slots: list[Slot]) -> None:
        module._modules.update({child.name: self.build(child, index) for child in node.children})
        for slot in slots:
            fill(module, slot.name, self.builder.weight(slot, index))


def _remove_stores(module: nn.Module, node: Node, stacks: list[Node]) -> dict[str, Any]:
    """Clears a copy for its members. Returns the stores and templates that it had, by attribute."""
    assert node.module is not None
    parts = [part for stack in stacks if stack.binding for part in stack.binding.replaced]
    replaced = {id(part) for part in parts if part is not None}
    originals = {**vars(node.module), **node.module._modules}
    removed = {name: value for name, value in originals.items() if id(value) in replaced}
    for name in (*removed, *(child.name for child in node.children)):
        module.__dict__.pop(name, None)
    module._modules.clear()
    kept = {slot.name.replace(".", "_") for slot in node.slots}
    for table in (module._parameters, module._buffers):
        for name in table.keys() - kept:
            del table[name]
    return removed


def _adapt(copy: Unstacked, original: nn.Module) -> None:
    """Makes the owner of a stack call its members in a loop, or say why it cannot."""
    module, state = copy.module, vars(copy.module)
    original_class: Any = type(module)
    adapter: Any = hooks.adapter_for(copy)
    if adapter is None and copy.templates:
        adapter = Unrunnable
        for name in state.keys() - MODULE_TABLES:
            del state[name]
        state["_config"] = describe.config(original)
        clear_forward_pre_hooks(module)
    if adapter is not None:
        object.__setattr__(module, "__class__", adapted_class(adapter, original_class))


class MemberBuilder:
    """Builds layers whose weights are views of the stacks, or copies if ``independent``."""

    def __init__(self, *, independent: bool) -> None:
        self.independent = independent
        self.copied_buffers: dict[int, tuple[Tensor, Tensor]] = {}  # (copy, view), by the copy's id
        self._copiers: dict[tuple[Scope | None, Index], Copier] = {}
        self._weights: dict[Any, tuple[Tensor, Tensor]] = {}

    def layer(self, node: Node, index: Index) -> nn.Module:
        """The copy of a node's module, with this member's weights in the module itself."""
        assert node.module is not None
        scope = node.scope
        if (scope, index) not in self._copiers:
            self._copiers[scope, index] = Copier(
                lambda tensor: self._copy(tensor, scope, index), lasting=True
            )
        module = self._copiers[scope, index].copy(node.module)
        if is_editable(node):
            unwrap_compiled(module)
            for slot in node.slots:
                if slot.key is not None:
                    fill(module, slot.name, self.weight(slot, index))
            refresh_flat_weights(module)
        return module

    def weight(self, slot: Slot, index: Index) -> Tensor:
        tensor = slot.tensor
        if is_lazy(tensor):
            lazy: Any = (
                nn.UninitializedParameter if slot.role == "param" else nn.UninitializedBuffer
            )
            unshaped: Tensor = lazy(slot.trainable, tensor.device, tensor.dtype)
            return unshaped
        view = tensor.detach()
        if any(slot.axes):
            view = slot.share(view, index)
        if self.independent:
            return self._as_weight(view, slot.role != "buffer", tensor.requires_grad)
        if slot.role == "target":
            return view
        return self._as_weight(view, slot.role == "param", (slot.tied_to or slot).trainable)

    def _copy(self, tensor: Tensor, scope: Scope | None, index: Index) -> Tensor:
        """What the copier puts in place of any tensor that it meets in a template."""
        if is_lazy(tensor):
            return lazy_copy(tensor)
        # An independent member keeps its inner stores, so these need their share of the stack.
        if self.independent and scope and (stored := scope.lookup(tensor)):
            view = stored.share(index)
            is_param = is_trained_kind(tensor) or is_trained_kind(stored.tensor)
            return self._as_weight(view, is_param, stored.tensor.requires_grad)
        tensor = without_vmap(tensor)
        return self._as_weight(tensor.detach(), is_trained_kind(tensor), tensor.requires_grad)

    def _as_weight(self, view: Tensor, is_param: bool, trainable: bool) -> Tensor:
        """The member's tensor for a view. Equal views get the same one, so ties are kept."""
        if not (is_param or self.independent):
            if view.numel() > _COPIED_BUFFER_SIZE:
                return view
            copy = view.clone()
            self.copied_buffers[id(copy)] = copy, view
            return copy
        key: Any = id(view)
        if dense := is_dense(view):
            place = (storage_id(view), view.storage_offset(), view.shape, view.stride())
            key = (*place, view.dtype, is_param)
        if key not in self._weights:
            if self.independent:
                data = view.clone()
            elif dense:
                data = alias(view)
            else:
                data = view
            # The view is kept alive, so that no other tensor gets its address.
            self._weights[key] = view, nn.Parameter(data, trainable) if is_param else data
        return self._weights[key][1]


def is_editable(node: Node) -> bool:
    """Whether this is a layer's first place, and the layer keeps its weights in Python."""
    opaque = isinstance(node.module, torch.jit.ScriptModule) or any(s.packed for s in node.slots)
    return node.first is None and not opaque and is_layer(node.module)


def fill(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Registers a param or a buffer, in place of whatever the template had under that name."""
    name = name.replace(".", "_")
    module.__dict__.pop(name, None)
    if isinstance(tensor, nn.Parameter):
        module._buffers.pop(name, None)
        module._parameters[name] = tensor
    else:
        module._parameters.pop(name, None)
        module._buffers[name] = tensor
