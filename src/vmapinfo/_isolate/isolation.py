"""An isolated copy of a model that shares the weights' memory until something writes to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.pickles import public
from vmapinfo._compat.modules import COMPILED_CALL, wrapped_child
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.switches import outside_the_run
from vmapinfo._compat.tensors import (
    alias,
    has_inner_tensors,
    inner_tensors,
    is_dense,
    is_lazy,
    lazy_copy,
    on_storage,
    retype,
    storage_id,
    view_base,
    with_inner_tensors,
    without_vmap,
)
from vmapinfo._isolate.copier import Copier, DeferredName, defer

# Small buffers are copied outright, which also protects them from writes through .numpy().
_SMALL_BYTES = 4096


class Isolation:
    """Makes the copies for one run, and knows which of the user's memory they borrow."""

    def __init__(self) -> None:
        self.copier = Copier(self.copy_tensor)
        self.borrowed: dict[int, list[Tensor]] = defaultdict(list)  # storage → our views of it
        self.moved: dict[int, torch.UntypedStorage] = {}  # storage → the copy that replaces it
        self._small_copies: dict[int, torch.UntypedStorage] = {}
        self._deferred: list[DeferredName] = []
        self._wrapped: list[tuple[nn.Module, str]] = []

    def copy_model(
        self, model: nn.Module, needed: Iterable[nn.Module | Tensor] | None = None
    ) -> nn.Module:
        """Given the modules and weights that are ``needed`` at once, other bulky data is copied
        only if the forward asks for it."""
        left_out = self.copier.left_out = None if needed is None else []
        duplicate: nn.Module = _copy_plainly(self.copier, model)
        self.copier.left_out = None
        if left_out and needed is not None:
            copy = partial(_copy_during_run, self.copier)
            self._deferred += [defer(module, name, copy) for module, name in left_out]
            if not all(map(self._has_copy, needed)):
                for name in self._deferred:
                    name.fill()
        return duplicate

    def _has_copy(self, part: nn.Module | Tensor) -> bool:
        base = view_base(part) if isinstance(part, Tensor) else None
        return any(self.copier.copy_of(value) is not None for value in (part, base))

    def wrap(
        self, original: nn.Module | None, wrapper: Callable[..., Any], name: str = "forward"
    ) -> None:
        """Has the layer's copy call ``wrapper`` with this method, and then with its arguments.

        Hooks would miss the code that calls a forward directly. A script's cannot be wrapped.
        """
        module = self.copier.copy_of(original)
        if module is None or (name == "forward" and isinstance(module, torch.jit.ScriptModule)):
            return
        method = getattr(module, name)
        vars(module)[name] = update_wrapper(partial(wrapper, method), method)
        self._wrapped.append((module, name))

    def release(self) -> None:
        """Breaks the cycles through the copier and the wrappers, so the copy is freed at once."""
        del self.copier
        for module, name in self._wrapped:
            vars(module).pop(name, None)
        for name in self._deferred:  # from here on the copy is only read
            name.fill(with_copy=False)

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.is_meta and not tensor.requires_grad:
            return without_vmap(tensor)  # an emptied template's stand-in has nothing to protect
        if is_dense(tensor):
            duplicate = self._view_or_copy(tensor)
            if tensor.__dict__:
                duplicate.__dict__.update(tensor.__dict__)
            return duplicate
        if is_lazy(tensor):
            return lazy_copy(tensor)
        if (usable := without_vmap(tensor)) is not tensor:
            return usable
        duplicate = self._rewrap(tensor) if _is_wrapper(tensor) else tensor.detach().clone()
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(duplicate, tensor.requires_grad) if is_parameter else duplicate

    def _rewrap(self, wrapper: Tensor) -> Tensor:
        """Cloning would cost the weight's size, and some libraries dequantize for it."""
        return with_inner_tensors(wrapper, partial(Isolation.copy_tensor, self))

    def _view_or_copy(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        key, duplicate = storage_id(tensor), None
        if key not in self.borrowed and type(tensor) is Tensor and not tensor.is_meta:
            if (nbytes := storage.nbytes()) <= _SMALL_BYTES:
                is_whole = (
                    nbytes == tensor.nbytes and tensor.is_contiguous() and not tensor.is_conj()
                )
                duplicate = tensor.clone() if is_whole and not tensor.requires_grad else None
                whole = storage.clone() if duplicate is None else duplicate.untyped_storage()
                self._small_copies[key] = whole
        views = self.borrowed[key]
        if (small := self._small_copies.get(key)) is not None:
            return retype(on_storage(tensor, small), tensor) if duplicate is None else duplicate
        views.append(duplicate := retype(alias(tensor), tensor))
        return duplicate

    def before_write(self, tensor: Tensor) -> None:
        """Moves a borrowed storage to a copy, which all later operators then use."""
        key = storage_id(tensor)
        if _is_wrapper(tensor):  # its own kernels do the writing, where no guard sees it
            for part in inner_tensors(tensor) or ():
                self.before_write(part)
                if storage_id(part) in self.moved:
                    part.data = self.redirect(part)
        elif key in self.borrowed and key not in self.moved and not tensor.is_meta:
            storage = self.moved[key] = tensor.untyped_storage().clone()
            self.on_move(tensor, on_storage(tensor, storage))
            for view in self.borrowed[key]:
                if storage_id(view) == key:
                    view.data = on_storage(view, storage)

    def on_move(self, original: Tensor, moved: Tensor) -> None:
        """For a subclass that keeps track of storages."""

    def needs_redirect(self, operator: Operator, tensors: list[Tensor]) -> bool:
        return not operator.rearranges and any(storage_id(t) in self.moved for t in tensors)

    def redirect(self, tensor: Tensor) -> Tensor:
        """An operator's argument, on the copy of its storage if there is one."""
        storage = self.moved.get(storage_id(tensor))
        return tensor if storage is None else on_storage(tensor, storage)


class WholeCopy(Isolation):
    """It borrows no memory, so that even code that no guard sees cannot write to the user's."""

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        duplicate = super().copy_tensor(tensor)
        if duplicate is not tensor and (is_dense(tensor) or has_inner_tensors(tensor)):
            self.before_write(duplicate)
            if is_dense(tensor):
                duplicate.data = self.redirect(duplicate)
        return duplicate


def _is_wrapper(tensor: Tensor) -> bool:
    """A subclass that keeps its data in other tensors, as quantized weights do."""
    return has_inner_tensors(tensor) and not tensor.is_nested


def _copy_plainly(copier: Copier, value: Any) -> Any:
    known = len(copier.modules)
    duplicate = copier.copy(value)
    for module in copier.modules[known:]:
        unwrap_compiled(module)
        _run_layer_by_layer(module)
    return duplicate


def _copy_during_run(copier: Copier, value: Any) -> Any:
    with outside_the_run():
        return _copy_plainly(copier, value)


@public
def call_child(module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, name)(*args, **kwargs)


def unwrap_compiled(module: nn.Module) -> None:
    """Makes a copied wrapper call its child plainly: compiled code is bound to the original, and
    DistributedDataParallel would wait for the other ranks."""
    module.__dict__.pop(COMPILED_CALL, None)
    if child := wrapped_child(module):
        module.__dict__["forward"] = partial(call_child, module, child)


def _run_layer_by_layer(module: nn.Module) -> None:
    state = module.__dict__
    if isinstance(module, nn.DataParallel):
        state["device_ids"] = module.device_ids[:1]
    elif isinstance(module, nn.TransformerEncoder):
        state["use_nested_tensor"] = False
    elif isinstance(module, nn.TransformerEncoderLayer):
        state["activation_relu_or_gelu"] = 0  # turns off the kernel that fuses the whole layer
    elif isinstance(module, nn.SyncBatchNorm):
        module.__class__ = _unsynchronized(module.__class__)  # type: ignore[arg-type]


@cache
def _unsynchronized(kind: type[nn.SyncBatchNorm]) -> type[Any]:
    """The class with BatchNorm's forward in the place of the one that waits for the other ranks."""
    name, is_own = kind.__name__, kind is nn.SyncBatchNorm
    local = type(name, (nn.SyncBatchNorm,), {"forward": nn.BatchNorm1d.forward})
    return local if is_own else type(name, (kind, local), {})
