"""What one run does otherwise because it is a plan. Only a plan imports this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from vmapinfo._compat.operators import Operator
from vmapinfo._compat.switches import is_saving_on_cpu
from vmapinfo._summary.layer import Note
from vmapinfo._summary.report import Memory
from vmapinfo._trace.gpu import Event, Gpu
from vmapinfo._trace.gpu.allocator import estimate
from vmapinfo._trace.gpu.branches import has_its_own_answer
from vmapinfo._trace.gpu.kernels import as_on_cuda, as_planned, scratch_bytes, with_cuda_defaults
from vmapinfo._trace.memory import Meter, Steady
from vmapinfo._trace.position import Position

# Where a plan and a real run may part, by the operator or the event that shows it.
_GAPS = {
    "_cudnn_rnn": "cuDNN's workspace for recurrent layers is a fit to one H100 that errs high, so "
    "the real peak may be lower.",
    "_scaled_dot_product_cudnn_attention": "the plan takes cuDNN's attention without its "
    "workspace, and a torch with cuDNN before 9.15.1 may choose another kernel, so the real peak "
    "may be higher.",
    Event.NO_ATTENTION_KERNEL: "no attention kernel that is enabled seems to take these inputs on "
    "this GPU, so a real run may fail. The plan has the full scores.",
    Event.MOVE_TO_HOST: "the plan counts what is moved to the CPU, so the real peak may be lower.",
    Event.CPU_BRANCH: "the forward asks for its device in a way that a plan cannot answer, or has "
    "a branch that needs a real GPU, so the plan takes the CPU's branch and the real peak may "
    "differ. To be sure, plan a model that lies on the GPU.",
}


class Plan:
    """Follows one run for a GPU. It ``emulates_cuda`` unless the model already lies on one."""

    def __init__(self, gpu: Gpu, emulates_cuda: bool) -> None:
        self._gpu, self.emulates_cuda = gpu, emulates_cuda
        self.events: set[str] = set()  # with the names of its operators

    def on_its_device(self) -> AbstractContextManager[None]:
        return as_on_cuda(self._gpu, self.events) if self.emulates_cuda else nullcontext()

    def operator_for(self, operator: Operator) -> Operator:
        return as_planned(operator, self.emulates_cuda)

    def prepare(self, optimizer: Optimizer) -> None:
        if self.emulates_cuda:
            with_cuda_defaults(optimizer)

    def follow(
        self, operator: Operator, args: Sequence[Any], meter: Meter, position: Position
    ) -> None:
        """An operator has run. Adds what its CUDA kernel would have taken meanwhile."""
        self.events.add(operator.name)
        if is_saving_on_cpu():
            self.events.add(Event.MOVE_TO_HOST)
        if sizes := scratch_bytes(operator, args):
            path = position.path()
            scratch = [meter.allocate(nbytes, path, args[0].device) for nbytes in sizes]
            meter.end_moment(position.stage.phase, path)
            for made in scratch:
                meter.free(made)

    def estimate(self, memory: Memory, meter: Meter, steady: Steady, held: list[int]) -> Memory:
        return estimate(memory, meter, steady, held, self._gpu)

    def notes(self, layers: list[nn.Module], is_training: bool) -> Iterator[Note]:
        """Names what a real run allocates and a plan does not, and the reverse. ``layers`` ran."""
        events = self.events
        is_ddp = any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in layers)
        found = {
            "DDP's second copy of the gradients": is_training and is_ddp,
            "cuDNN's workspace for convolutions": "convolution" in events,
        }
        if missing := " and ".join(what for what, is_there in found.items() if is_there):
            message = f"the plan leaves out {missing}, so the real peak may be higher."
            yield Note("estimate", "", message)
        if self.emulates_cuda and has_its_own_answer(layers, Event.GPU_BRANCH in events):
            events = {*events, Event.CPU_BRANCH}
        yield from (Note("estimate", "", text) for event, text in _GAPS.items() if event in events)
