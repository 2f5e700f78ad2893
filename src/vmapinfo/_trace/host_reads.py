"""Handles what passes by the operators: reads of a tensor's memory, and autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.dispatch import active_modes, below_all_modes
from vmapinfo._compat.tensors import is_dense, physical
from vmapinfo._isolate.protection import HostWrites
from vmapinfo._trace.gpu.autocast import CudaAutocasts
from vmapinfo._trace.mode import Tracer
from vmapinfo._trace.placeholder import Placeholder
from vmapinfo._trace.skip.operators import Demand


class HostReads(HostWrites, CudaAutocasts):
    """The handlers of all the functions that the sandbox intercepts for a traced run."""

    def __init__(self, tracer: Tracer) -> None:
        HostWrites.__init__(self, tracer)
        is_plan = bool(tracer.plan and tracer.plan.emulates_cuda)
        CudaAutocasts.__init__(self, is_plan, tracer.is_on_cuda)
        self._tracer, self._skipper, self._storages = tracer, tracer.skipper, tracer.storages

    def address(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The forward is about to reach a tensor's memory by itself."""
        self._give_out_memory(tensor)
        return original(tensor, *args, **kwargs)

    def share(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        for shared in (*tensors_in(args), tensor):
            self._give_out_memory(shared)
        self._give_out_values(tensor)
        return super().share(original, tensor, *args, **kwargs)

    def _writable(self, tensor: Tensor) -> Tensor:
        if self._skipper:
            self._skipper.before_real_writes([tensor])
        return super()._writable(tensor)

    def replay_graph(self, _original: Any, _graph: torch.cuda.CUDAGraph) -> None:
        """Its kernels would write to the user's own tensors, so it is only noted."""
        self._tracer.unseen.is_certain_in(self._tracer.position.path())

    def tolist(self, original: Any, tensor: Tensor) -> Any:
        tracer = self._tracer
        if tracer in active_modes():  # or else the tracer itself is reading
            self._give_out_values(tensor)
        with tracer.lock, below_all_modes():
            if tracer.is_ordinary(tensor):
                tensor = tracer.isolation.redirect(tensor)
                if self._skipper:
                    tensor = self._skipper.verifier.values(tensor, "tolist")
            if is_dense(tensor):
                return original(tensor)
        return original(tensor)

    def _give_out_memory(self, tensor: Tensor) -> None:
        storage = self._storages.of(physical(tensor))
        if self._skipper and (type(tensor) is Placeholder or self._skipper.lacks_data(storage)):
            reason = "the forward takes a skipped result's memory out of torch"
            self._skipper.verifier.give_up(reason)
        self._tracer.unseen.exported(storage)

    def _give_out_values(self, tensor: Tensor) -> None:
        storage = self._storages.of(physical(tensor))
        self._tracer.steering.read([storage])
        self._tracer.unseen.exported(storage)
        self._tracer.unseen.read_out(tensor)

    def show(self, original: Any, tensor: Tensor, **options: Any) -> str:
        """A forward that prints a tensor is not steered by it, and needs no values."""
        if self._skipper and self._skipper.lacks_data(self._storages.of(physical(tensor))):
            return f"tensor(..., size={tuple(tensor.shape)})"
        with self._tracer.lock, self._tracer.steering.only_checking():
            return str(original(tensor, **options))

    def one_hot(self, original: Any, tensor: Tensor, num_classes: int = -1) -> Any:
        """torch checks a real tensor's range by reading it, and a placeholder's not at all."""
        if num_classes < 1:
            return original(tensor, num_classes)
        if self._skipper and type(tensor) is Placeholder and tensor.dtype is torch.int64:
            verifier = self._skipper.verifier
            with self._tracer.lock, below_all_modes():
                if not verifier.meets(Demand(tensor, 0, num_classes - 1), "aten.one_hot"):
                    verifier.give_up("one_hot gets a class that is out of range")
            return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor[..., None], 1)
        with self._tracer.steering.only_checking():
            return original(tensor, num_classes)
