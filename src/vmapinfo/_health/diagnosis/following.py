"""Follows a real run from layer to layer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from vmapinfo._compat.dispatch import below_all_modes
from vmapinfo._compat.kernels import without_function_modes
from vmapinfo._compat.tensors import hidden_dims, is_dense, physical
from vmapinfo._health.running import Call, IsolatedRun
from vmapinfo._health.units import agent_axis
from vmapinfo._isolate.copier import Copier
from vmapinfo._resolve.describe import tensordict_keys
from vmapinfo._resolve.tree import Node, Resolved
from vmapinfo._summary.layer import Stack
from vmapinfo._trace import Trace
from vmapinfo._trace.training import Training, default_objective, run_backward
from vmapinfo._trace.values import Named, survey
from vmapinfo._trace.wiring.spelling import function_for
from vmapinfo._values.blocks import trained_tensor


class Subject(NamedTuple):
    """A model with real arguments, and what its trace has shown."""

    call: Call
    tree: Resolved
    trace: Trace

    def changed(self, change: Callable[[Tensor], Tensor]) -> Subject:
        """The same model, with each tensor of its arguments changed."""
        args, kwargs = Copier(change).copy((self.call.args, self.call.kwargs))
        return self._replace(call=self.call._replace(args=args, kwargs=kwargs))


class Follower(TorchFunctionMode):
    """Shows one run to a subclass: each layer's inputs and results, and each function."""

    sees_functions = True

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject, self.run = subject, IsolatedRun(subject.call)
        self.running: list[Node] = []
        self.results: Named = []  # what the model has made and returned
        self.gradients: dict[str, Tensor] = {}  # by the weight's path
        self._is_in_forward = True
        places = subject.trace.places_in_order(subject.tree)
        self._places = {key: deque(nodes) for key, nodes in places.items()}
        for node in {id(node.module): node for node in reversed(subject.tree.nodes)}.values():
            self.run.wrap_forward(node, partial(self._layer, node))

    def enter(self, node: Node, inputs: Named) -> None:
        """A layer is about to run. ``running`` still ends with its caller."""

    def leave(self, node: Node, inputs: Named, results: Named) -> None:
        """It has returned these, besides any inputs that it carries along."""

    def function(self, name: str, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        return call()

    def loss_of(self, objective: Callable[[Any], Tensor], result: Any) -> Tensor:
        return objective(result)

    def follow(self, training: Training | None = None) -> Exception | None:
        """Returns the error of the run, if it had one."""
        weights = {
            slot.path: self.run.copy(trained_tensor(slot))
            for slot in (self.subject.tree.slots if training else ())
            if slot.trainable
        }
        objective = training and self.run.copy(training.objective)

        def finish(result: Any) -> None:
            self._is_in_forward = False
            if not self.results:  # as of a scripted model, which cannot be followed
                self.results = _usable(survey(result)[1])
            if objective:
                loss = self.loss_of(objective, result)
                if objective is not default_objective:  # a mere sum may overflow
                    self.results = [*self.results, ("", loss)]
                leaves = [weight for weight in weights.values() if weight.is_leaf]
                run_backward(loss, leaves, self.subject.trace.takes_outside_gradients)
                self.gradients = {
                    path: weight.grad
                    for path, weight in weights.items()
                    if weight.is_leaf and weight.grad is not None
                }

        return self.run.forward(finish)

    def _layer(self, first: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._is_in_forward:  # a checkpoint runs it again
            return forward(*args, **kwargs)
        places = self._places.get(id(first.module))
        node = places.popleft() if places else first
        with unseen():
            module = self.run.module(node)
            in_keys, out_keys = ([], []) if module is None else tensordict_keys(module)
            inputs = _usable(survey((args, kwargs) if kwargs else args, in_keys)[1])
            self.enter(node, inputs)
        self.running.append(node)
        try:
            if self.sees_functions and len(self.running) == 1:
                with self:
                    result = forward(*args, **kwargs)
            else:
                result = forward(*args, **kwargs)
        finally:
            self.running.pop()
        with unseen():
            results = _usable(survey(result, out_keys)[1])
            if not (isinstance(result, Tensor) or out_keys):
                carried = {id(tensor) for _, tensor in inputs}
                results = [pair for pair in results if id(pair[1]) not in carried]
            self.leave(node, inputs, results)
        if not self.running:
            self.results = results
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        return self.function(function_for(func).name, call, (*args, *(kwargs or {}).values()))


@contextmanager
def unseen() -> Iterator[None]:
    """For our own work on the run's physical tensors."""
    with without_function_modes(), below_all_modes():
        yield


def _usable(named: Named) -> Named:
    return [(name, t) for name, t in named if is_dense(whole := physical(t)) and whole.numel()]


def has_matrix(node: Node) -> bool:
    return any(slot.role != "buffer" and len(slot.shape or ()) > 1 for slot in node.slots)


def agent_dim(tensor: Tensor, stack: Node) -> int | None:
    """Where the agents of a multi-agent net's stack lie in its input's physical tensor."""
    dim, agents = agent_axis(stack) or (tensor.dim(), 0)
    fits = -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == agents
    return own_dims(tensor)[dim] if fits else None


def batched_dims(tensor: Tensor, stack: Stack, unit_dim: int = -1) -> list[int]:
    """The physical dimension of a batched layer's members, if only one has their number."""
    whole, own = physical(tensor), own_dims(tensor)
    along = [dim for dim in own if dim != own[unit_dim] and whole.shape[dim] == stack.size]
    return along if len(along) == 1 else []


def member_dims(tensor: Tensor, stacks: Sequence[Stack]) -> list[int] | None:
    """The dimensions of the physical tensor that list the members; None if it lacks some."""
    whole, hidden, _ = hidden_dims(tensor)
    found: list[int] = []
    for stack in reversed([stack for stack in stacks if stack.size > 1]):
        while hidden and whole.shape[hidden[-1]] != stack.size:
            hidden.pop()
        if not hidden:
            return None
        found.insert(0, hidden.pop())
    return found


def own_dims(tensor: Tensor) -> list[int]:
    """Where each dimension that a layer sees lies in the physical tensor."""
    whole, hidden, _ = hidden_dims(tensor)
    return [dim for dim in range(whole.dim()) if dim not in hidden]


def members_first(whole: Tensor, dims: list[int], unit_dim: int | None = None) -> Tensor:
    """[members, 1, ..., units], mostly as a view."""
    order = [*dims, *(d for d in range(whole.dim()) if d not in dims and d != unit_dim)]
    values = whole.detach().permute(order if unit_dim is None else [*order, unit_dim])
    return (values.flatten(0, len(dims) - 1) if dims else values[None]).unsqueeze(1)
