"""Says where a plan and a real run may part."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from vmapinfo._summary.layer import Note
from vmapinfo._trace.gpu import Event
from vmapinfo._trace.gpu.branches import has_its_own_answer

_OF_EVENTS = {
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


def plan_notes(
    events: set[str], layers: list[nn.Module], is_training: bool, emulates_cuda: bool
) -> Iterator[Note]:
    """``events`` also has the names of the operators, and ``layers`` are those that ran."""
    is_ddp = any(isinstance(layer, nn.parallel.DistributedDataParallel) for layer in layers)
    found = {
        "DDP's second copy of the gradients": is_training and is_ddp,
        "cuDNN's workspace for convolutions": "convolution" in events,
    }
    if missing := [what for what, is_there in found.items() if is_there]:
        message = f"the plan leaves out {' and '.join(missing)}, so the real peak may be higher."
        yield Note("estimate", "", message)
    if emulates_cuda and has_its_own_answer(layers, Event.GPU_BRANCH in events):
        events = {*events, Event.CPU_BRANCH}
    yield from (Note("estimate", "", text) for event, text in _OF_EVENTS.items() if event in events)
