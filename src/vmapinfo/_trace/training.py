"""The rest of a training step, after the forward: the objective, the backward and the optimizer."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._compat.containers import contents, tensors_in
from vmapinfo._compat.dispatch import (
    below_all_modes,
    import_dynamo,
    nodes_behind,
    remove_step_hooks,
    replayed_views,
    saved_tensors,
)
from vmapinfo._compat.tensordicts import is_tensor_collection
from vmapinfo._compat.tensors import inner_tensors, physical
from vmapinfo._integrations.hooks import inner_optimizer
from vmapinfo._summary.report import OptimizerState
from vmapinfo._trace.copying import RunCopy
from vmapinfo._trace.gpu.autocast import forget_casts
from vmapinfo._trace.memory import Allocation, Kind, Steady, held_bytes
from vmapinfo._trace.mode import Tracer
from vmapinfo._trace.records import Stage
from vmapinfo._trace.values import survey

# These read scalars only to scale their update, so any value gives the same memory.
_SCALING_BY_SCALARS = ("Adafactor",)
_HOOKS = "the hooks on the weights' gradients were not run, and are taken to free them"


class NothingToTrain(InvalidInputError):
    """No output requires grad."""


def default_objective(output: Any) -> Tensor:
    """The sum of a TorchRL loss's ``loss*`` keys, the output's ``loss``, or all its floats."""
    parts = output if isinstance(output, (tuple, list)) else [output]
    named = survey([part for part in parts if is_tensor_collection(part)])[1]
    terms = [tensor for key, tensor in named if key.rpartition(".")[2].startswith("loss")]
    own = output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)
    terms = terms or ([own] if isinstance(own, Tensor) else [t for _, t in survey(output)[1]])
    terms = [term for term in map(physical, terms) if term.requires_grad]
    if not terms:
        raise NothingToTrain(
            "backward=True, but nothing that the model returns requires grad. Unfreeze some "
            "weights, or pass backward= a function from the output to a scalar"
        )
    sums = [
        torch.view_as_real(t).sum() if t.is_complex() else t.sum() if t.dim() else t for t in terms
    ]
    return sum(sums[1:], sums[0])


class Training(NamedTuple):
    """What the user asked a training step to be."""

    objective: Callable[[Any], Tensor] = default_objective
    optimizers: tuple[Any, ...] = ()  # instances, or functions of the parameters
    accumulates: bool = False  # whether the gradients of earlier batches are there from the start


@dataclass(eq=False, repr=False)
class StepCost:
    """The memory of a training step's parts, from which ``Findings`` makes its ``Memory``."""

    saved: int = 0
    gradients: int = 0
    optimizer: OptimizerState | None = None
    steady: Steady = field(default_factory=Steady)
    given_state: Counter[torch.device] = field(default_factory=Counter)  # what was there before
    lacks_outside_gradients: bool = False  # of weights that are the user's own
    unreached: frozenset[str] = frozenset()  # the trainable weights that got no gradient
    doubts: list[str] = field(default_factory=list)  # why the peak is a lower bound


def parse_training(
    backward: Any, optimizer: Any, accumulate: Any, has_inputs: bool
) -> Training | None:
    """Checks ``summarize``'s arguments of these names. None if no training step is asked for."""
    optimizers = () if optimizer is None else tuple(optimizers_in(optimizer))
    is_valid = all(isinstance(given, Optimizer) or callable(given) for given in optimizers)
    if (optimizer is not None and not (optimizers and is_valid)) or any(
        isinstance(o, nn.Module) for o in optimizers
    ):
        raise TypeError(
            "optimizer must be a torch Optimizer, its class, a function of the parameters, or a "
            f"list or dict of these, not {type(optimizer).__name__}"
        )
    if not (isinstance(backward, bool) or callable(backward)):
        raise TypeError(
            f"backward must be True, or a function from the output to a scalar, not {backward!r}"
        )
    accumulates = require_count("accumulate", accumulate) > 1
    if accumulates and backward is False:
        raise InvalidInputError("accumulate above 1 needs backward=True")
    if backward is False:
        if not all(isinstance(given, Optimizer) for given in optimizers):
            raise TypeError(
                "an optimizer that is not built yet has state only in a training step: pass "
                "backward=True and an input too, or give a torch Optimizer instance"
            )
        return None
    if not has_inputs:
        raise InvalidInputError("backward needs a batch to trace: pass inputs, input_size= or env=")
    return Training(default_objective if backward is True else backward, optimizers, accumulates)


def instances_in(optimizer: Any) -> list[Optimizer]:
    """The optimizers that the user has built, unless others are to hold the remaining weights."""
    given = list(optimizers_in(optimizer))
    return given if all(isinstance(one, Optimizer) for one in given) else []


def run_backward(loss: Tensor, leaves: list[Tensor], reaches_outside: bool) -> None:
    """In this thread. A weight outside the model is the user's own, and must get no gradient."""
    with torch.autograd.set_multithreading_enabled(False):
        loss.backward(inputs=leaves if reaches_outside else None)


class Step:
    """Runs the objective, the backward pass and the optimizers on the copy, under its tracer."""

    def __init__(self, training: Training, tracer: Tracer) -> None:
        self.training, self.tracer = training, tracer
        self.cost = StepCost()
        if training.optimizers:
            import_dynamo()  # every optimizer does, and should not while traced

    def loss_of(self, output: Any) -> Tensor:
        self.tracer.position.stage = Stage.OBJECTIVE
        loss = self._copy(self.training.objective)(output)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            what = type(loss).__name__
            if isinstance(loss, Tensor):
                what = f"shape {list(loss.shape)}" if loss.requires_grad else "one that does not"
            raise InvalidInputError(
                f"the backward= function must return a scalar that requires grad, not {what}"
            )
        return loss

    def finish(self, loss: Tensor, copy: RunCopy, inputs: list[Tensor]) -> None:
        copy.drop_lent_gradients()
        weights, hooked = copy.trainable(), set(map(id, copy.hooked()))
        if hooked:
            self.cost.doubts.append(_HOOKS)
        with ExitStack() as stack:
            # Training loops leave autocast before this point, which drops its cached casts.
            for device in {"cpu", loss.device.type} - {"meta"}:
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            forget_casts()
            # An optimizer may differentiate too.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for weight in weights:
                if id(weight) in hooked or self.training.accumulates:
                    hook = self._write_off if id(weight) in hooked else self._carry
                    stack.callback(weight.register_post_accumulate_grad_hook(hook).remove)
            self._backward(loss, weights + [t for t in inputs if t.requires_grad and t.is_leaf])
            self.cost.gradients += self._label_gradients(weights)
            if idle := {id(weight) for weight in weights if weight.grad is None}:
                slots = (s for s in copy.resolved.slots if id(copy.copy_of(s.tensor)) in idle)
                self.cost.unreached = frozenset(slot.path for slot in slots)
            if self.training.optimizers:
                self._optimize(loss, weights)

    def _carry(self, weight: Tensor) -> None:
        """A new gradient is added to the one of earlier batches, and is then freed."""
        storages, carried = self.tracer.storages, self.cost.steady.gradients
        for part in _parts([] if weight.grad is None else [weight.grad]):
            made = (storage := storages.of(part)).allocation
            if made and made.kind != "gradients":
                storages.allocate(storage, made.path)
                self._label([part], "gradients")
                carried += filter(None, [storage.allocation])

    def _write_off(self, weight: Tensor) -> None:
        """The user's hook may step an optimizer and free the gradient, so no more is certain."""
        self.cost.gradients += self._label_gradients([weight])
        for part in _parts([] if weight.grad is None else [weight.grad]):
            self.tracer.storages.write_off(self.tracer.storages.of(part))

    def _copy(self, given: Any) -> Any:
        """The user's function or optimizer, holding the copy's weights in place of the model's."""
        with below_all_modes():
            return self.tracer.isolation.copier.copy(given)

    def _label_gradients(self, weights: list[Tensor]) -> int:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        return self._label(gradients, "gradients")

    def _label(self, tensors: list[Tensor], kind: Kind) -> int:
        """Says what the run's memory under these tensors is for, and returns its bytes."""
        found = {self.tracer.storages.of(part).allocation for part in _parts(tensors)}
        allocations = [made for made in found if made]
        for made in allocations:
            made.kind = kind
        return sum(made.nbytes for made in allocations)

    def _backward(self, loss: Tensor, leaves: list[Tensor]) -> None:
        storages, position = self.tracer.storages, self.tracer.position
        savers: dict[Allocation | None, int] = {}  # the first autograd node that has saved each
        nodes = nodes_behind(loss)
        for number, made in [(n, storages.of(t).allocation) for n, t in saved_tensors(nodes)]:
            savers[made] = min(number, savers.get(made, number))
        for node in replayed_views(nodes) if self.tracer.skipper else ():
            node.register_hook(self._in_new_memory)
        held = storages.meter.alive()
        position.stage = Stage.BACKWARD
        self.cost.lacks_outside_gradients = self.tracer.outside.takes_gradients
        run_backward(loss, leaves, self.cost.lacks_outside_gradients)
        # Checkpoints and custom functions keep tensors out of sight, but let go of them now.
        for made in held:
            if made in savers or made.died is not None:
                path = position.owner_of(savers[made]) if made in savers else made.path
                made.kind = "saved"
                self.tracer.recorder.records.at(path).saved_bytes += made.nbytes
                self.cost.saved += made.nbytes

    def _in_new_memory(self, results: Any, given: Any) -> Any:
        """A real view that was written to passes its gradient on as a copy, and a placeholder's
        may pass on a view."""
        gradient, of = results[0], self.tracer.storages.of
        if gradient is None or of(gradient) not in map(of, tensors_in(given)):
            return None
        return (gradient.new_zeros(gradient.shape).copy_(gradient),)

    def _optimize(self, loss: Tensor, weights: list[Tensor]) -> None:
        """The first step makes the state. With torch's own optimizers it is like every later one in
        all else; any other optimizer takes a second step."""
        meter, cost = self.tracer.storages.meter, self.cost
        self.tracer.position.stage = Stage.OPTIMIZER
        start = meter.now
        optimizers = [
            made for given in self.training.optimizers for made in self._build(given, weights)
        ]
        cost.steady.first_step_only = range(start, meter.now)
        for optimizer in optimizers:
            self._step(optimizer, loss)
        self._label_gradients(weights)  # a step may replace them
        are_torchs = all(type(made).__module__.startswith("torch.optim.") for made in optimizers)
        state = [t for o in optimizers for s in o.state.values() for t in tensors_in(s.values())]
        self._label(state, "optimizer")
        kinds = ("optimizer",) if are_torchs else ("optimizer", "temporary")  # kept in attributes
        cost.steady.state = [m for m in meter.alive() if m.born >= start and m.kind in kinds]
        cost.optimizer = self._state_size(optimizers, state)
        del state  # the next step may replace it
        if not are_torchs:
            cost.steady.first_step_only = range(start, meter.now)
            for optimizer in optimizers:
                self._step(optimizer, loss)

    def _state_size(self, optimizers: list[Optimizer], state: list[Tensor]) -> OptimizerState:
        given = [t for t in _parts(state) if self.tracer.storages.of(t).allocation is None]
        self.cost.given_state = held_bytes(given)
        return OptimizerState(
            " + ".join(type(optimizer).__name__ for optimizer in optimizers),
            sum(tensor.numel() for tensor in state),
            sum(made.nbytes for made in self.cost.steady.state) + self.cost.given_state.total(),
        )

    def _build(self, given: Any, weights: list[Tensor]) -> list[Optimizer]:
        if isinstance(given, Optimizer):
            built = [self._copy(given)]
        else:
            built = list(optimizers_in(self._copy(given)(list(weights))))
            if not built or not all(isinstance(made, Optimizer) for made in built):
                raise InvalidInputError(
                    "the function given as optimizer= must return a torch Optimizer"
                )
        for optimizer in built:
            # Its hooks and its scheduler's wrapper belong to the user's training.
            vars(optimizer).pop("step", None)
            remove_step_hooks(optimizer)
            if self.tracer.plan:
                self.tracer.plan.prepare(optimizer)
            held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
            if not isinstance(given, Optimizer) and not set(map(id, held)) <= set(map(id, weights)):
                raise InvalidInputError(
                    "the function given as optimizer= must use the parameters that it is given"
                )
            if held and all(tensor.grad is None for tensor in held):
                self.cost.doubts.append(
                    f"no weight in the {type(optimizer).__name__} got a gradient"
                )
        return built

    def _step(self, optimizer: Optimizer, loss: Tensor) -> None:
        name, skipper = type(optimizer).__name__, self.tracer.skipper
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is None or closure.default is not closure.empty:
            may_guess = name in _SCALING_BY_SCALARS
            with skipper.guessing_scalars() if skipper and may_guess else nullcontext():
                optimizer.step()
            return
        self.cost.doubts.append(f"{name} runs the model again within its step, and keeps a history")
        optimizer.step(lambda: loss.detach())  # type: ignore[arg-type, return-value]


def _parts(tensors: list[Tensor]) -> list[Tensor]:
    return [part for tensor in tensors for part in inner_tensors(tensor) or [tensor]]


def optimizers_in(given: Any) -> Iterator[Any]:
    """One optimizer, or those in lists and dicts, without trainers' wrappers."""
    parts = contents(given) if isinstance(given, (dict, list, tuple)) else None
    if (inner := inner_optimizer(given)) is not None:
        yield from optimizers_in(inner)
    elif parts is None:
        yield given
    else:
        for _, part in parts:
            yield from optimizers_in(part)
