"""The copy that one run works on: the model, and its arguments."""

from __future__ import annotations

from functools import partial
from itertools import chain
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._compat.dispatch import has_gradient_hooks
from vmapinfo._compat.tensors import (
    has_inner_tensors,
    inner_tensors,
    is_dense,
    is_lazy,
    mark_as_parameter,
    retype,
    view_base,
)
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._resolve import registered_parameters
from vmapinfo._resolve.models import LooseStack
from vmapinfo._resolve.tree import Resolved, Slot
from vmapinfo._trace.inputs import Arguments, Inputs, make_up
from vmapinfo._trace.placeholder import Spec, contiguous, spec_of
from vmapinfo._trace.skip.bounds import Bounds, bounds_of_values
from vmapinfo._trace.skip.skipper import LARGE, Skipper
from vmapinfo._trace.storages import Origin, Storage, Storages
from vmapinfo._trace.values import survey


class RunCopy(Isolation):
    """The copy of a model that one run works on, with the records of its storages.

    With a skipper, meta weights become placeholders on a real device. Masks, ids and other small
    tensors then have their values beside them, and the kernels are that device's.
    """

    model: nn.Module

    def __init__(self, resolved: Resolved, storages: Storages, skips: bool, inputs: Inputs) -> None:
        super().__init__()
        self.resolved, self.storages = resolved, storages
        self.skipper = Skipper(storages, self.borrowed) if skips else None
        weights = [slot.tensor for slot in resolved.slots]
        real = [tensor for tensor in weights if not tensor.is_meta]
        self.has_meta_weights = len(real) < len(weights)
        self.is_all_meta = self.has_meta_weights and not real
        given = [tensor for _, tensor in survey((inputs.args, inputs.kwargs))[1]]
        devices = (t.device for t in chain(real, given) if not (t.is_cpu or t.is_meta))
        self.device = next(devices, torch.device("cpu"))
        self.weights: dict[Slot, Storage] = {}  # where the copy of each weight lies
        self.uncounted: list[Tensor] = []  # the copies of all other tensors
        self.own: set[Storage] = set()  # in which a tensor of the copied model or inputs lies
        self.moved_from: dict[Storage, Storage] = {}  # the user's, which was copied before a write
        self.refusals = self.copier.refusals
        self._with_gradients: list[tuple[Tensor, Tensor]] = []
        self._counted = set(map(id, weights))

    @property
    def subject(self) -> nn.Module:
        """The module that the inputs are meant for."""
        return self.model.template if isinstance(self.model, LooseStack) else self.model

    def make(self, model: nn.Module) -> None:
        self.model = self.copy_model(model, self.resolved.modules_and_weights())
        for slot in self.resolved.slots:  # packed weights are copied out of our sight
            if (duplicate := self.copy_of(slot.tensor)) is not slot.tensor:
                if not is_lazy(duplicate):
                    self.weights[slot] = self._claim(duplicate, Origin.COUNTED)
                    self._lend_gradient(slot.tensor, duplicate)

    def _lend_gradient(self, weight: Tensor, duplicate: Tensor) -> None:
        """A forward may read the gradient that the last step has left."""
        if weight.is_leaf and (gradient := weight.grad) is not None and is_dense(duplicate):
            if duplicate.shape == gradient.shape and duplicate.dtype == gradient.dtype:
                duplicate.grad = lent = self.copier.copy(gradient)
                self._with_gradients.append((duplicate, lent))

    def drop_lent_gradients(self) -> None:
        """As ``zero_grad`` does before a backward pass."""
        while self._with_gradients:
            weight, lent = self._with_gradients.pop()
            if weight.grad is lent:
                weight.grad = None

    def _claim(self, duplicate: Tensor, origin: Origin | None) -> Storage:
        storage = self.storages.of(duplicate)
        self.own.add(storage)
        if origin:
            storage.origin = origin
        if has_inner_tensors(duplicate):
            for part in inner_tensors(duplicate) or ():
                self._claim(part, Origin.COUNTED)
        return storage

    def copy_of(self, tensor: Tensor) -> Tensor:
        """A weight in the copy. A view that a resolver has made stands for the tensor it views."""
        found = self.copier.copy_of(tensor)
        if found is None and (base := view_base(tensor)) is not None:
            found = self.copier.copy_of(base)
        return tensor if found is None else found

    def trainable(self) -> list[Tensor]:
        """The copy's leaves that require grad, also those that the forward has only just made."""
        counted = [self.copier.copy_of(slot.tensor) for slot in self.resolved.slots]
        weights = [*registered_parameters(self.model).values(), *counted]
        usable = [w for w in weights if w is not None and not is_lazy(w) and w.requires_grad]
        return list({id(weight): weight for weight in usable if weight.is_leaf}.values())

    def hooked(self) -> list[Tensor]:
        """The copies of the weights that have hooks on their gradients. The copies have none."""
        trained = (slot.tensor for slot in self.resolved.slots if slot.trainable)
        return [self.copy_of(t) for t in trained if not is_lazy(t) and has_gradient_hooks(t)]

    def release(self) -> None:
        super().release()
        vars(self).pop("model", None)
        self.borrowed.clear()
        self.uncounted.clear()
        self._with_gradients.clear()
        if self.skipper and self.skipper.has_skipped:
            torch.clear_autocast_cache()  # it keeps the casts of the copy's weights

    def on_move(self, original: Tensor, moved: Tensor) -> None:
        self.moved_from[self.storages.of(moved)] = self.storages.of(original)

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if self.has_meta_weights and self.skipper and tensor.is_meta and not is_lazy(tensor):
            duplicate = self._without_values(tensor, self.skipper)
        else:
            duplicate = super().copy_tensor(tensor)
        if id(tensor) in self._counted or duplicate is tensor or is_lazy(tensor):
            return duplicate
        if tensor.is_meta:  # it has no memory to add
            self._claim(duplicate, Origin.COUNTED)
        else:
            self._claim(duplicate, None)
            self.uncounted.append(duplicate)
        return duplicate

    def _without_values(self, tensor: Tensor, skipper: Skipper) -> Tensor:
        if not is_dense(tensor):
            return super().copy_tensor(tensor)
        duplicate = skipper.made_up(spec_of(tensor)._replace(device=self.device))
        if isinstance(tensor, nn.Parameter):
            mark_as_parameter(duplicate)
        duplicate.__dict__.update(tensor.__dict__)
        return duplicate.requires_grad_(tensor.requires_grad)

    def copy_input(self, tensor: Tensor) -> Tensor:
        if self.is_all_meta and self.skipper is None:
            return tensor.detach().to("meta")
        if tensor.is_meta or not is_dense(tensor) or tensor.numel() > LARGE or 0 in tensor.stride():
            return self.copy_tensor(tensor)
        # Borrowed, a slice of a replay buffer would have all of it copied at the first write.
        duplicate = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        duplicate.copy_(tensor)
        return retype(duplicate, tensor)

    def make_input(self, spec: Spec, seed: int) -> Tensor:
        if self.skipper is None:
            return make_up(spec, seed)
        if spec.device.type == "meta":
            spec = spec._replace(device=self.device)
        if prod(spec.shape) <= LARGE:
            return make_up(spec, seed)
        bounds: Bounds = (0, 1)
        if not spec.dtype.is_floating_point:  # all its values are the same
            bounds = bounds_of_values(make_up(contiguous((1,), spec.dtype, spec.device)))
        return self.skipper.made_up(spec, partial(make_up, spec, seed), bounds)

    def fill_in_rows(self, tensor: Tensor) -> Tensor:
        """An input that repeats one row stands for a batch with memory for every row."""
        if not is_dense(tensor) or 0 not in tensor.stride():
            return self.copy_input(tensor)
        if self.skipper is None or tensor.numel() <= LARGE:
            return self.copy_input(tensor.contiguous())
        spec = contiguous(
            tensor.shape, tensor.dtype, self.device if tensor.is_meta else tensor.device
        )
        make = None if tensor.is_meta else tensor.detach().contiguous
        rows = self.skipper.made_up(spec, make, bounds_of_values(tensor))
        return rows.requires_grad_(tensor.requires_grad)

    def arguments(self, inputs: Inputs, specs: list[Spec]) -> Arguments:
        def copy(tensor: Tensor) -> Tensor:
            duplicate = self.fill_in_rows(tensor) if inputs.expanded else self.copy_input(tensor)
            for name, value in vars(tensor).items():
                vars(duplicate).setdefault(name, value)
            return duplicate

        copier = Copier(copy)
        copier.refusals = self.refusals
        known = len(self.uncounted)
        given: Any = copier.copy((inputs.args, inputs.kwargs))
        del self.uncounted[known:]  # an input ends with its step
        made = [self.make_input(spec, seed) for seed, spec in enumerate(specs)]
        return inputs.arrange(self.subject, made, *given)
