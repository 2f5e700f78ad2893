"""``watch``: logs each member's norms at the optimizer's step, and names the first to break."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._base.pickles import public
from vmapinfo._base.words import listed
from vmapinfo._compat.dispatch import ReadOnlyHook, runs_step_hooks
from vmapinfo._compat.switches import is_capturing_graph, is_inside_another_step
from vmapinfo._health.loggers import Log, as_function
from vmapinfo._health.watched import WatchedTeam, watched_teams
from vmapinfo._integrations import require_whole
from vmapinfo._members.health import broken_members, members_in, non_finite_text
from vmapinfo._members.team import Parts
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.member_names import member_name
from vmapinfo._summary.report import Team
from vmapinfo._values.blocks import gradient_of, trained_tensor

Optimizers = Optimizer | Iterable[Optimizer] | Mapping[Any, Optimizer]

_PATIENCE = 10  # steps

# In a compiled training step, dynamo would make a graph of every few lines of a hook.
_uncompiled: Callable[..., Callable[..., Any]] = torch.compiler.disable


def watch(
    model: nn.Module | Callable[..., Any],
    optimizer: Optimizers,
    *,
    log: Any,
    every: int = 100,
    members: int | None = None,
    team: Team | str | Sequence[Team | str] | None = None,
    params: Any = None,
) -> Watch:
    """Logs each member's weight norm, gradient norm and update size while the model trains.

    Warns once, with a RuntimeWarning, at the first member that is not finite. Training is bit for
    bit the same as without. Use the result in a ``with`` block, or call its ``remove()``.

    Args:
        model: the loss or the model that is trained.
        optimizer: its optimizer, or a list or dict of several, each of which counts its own steps.
            A member is logged once all that hold its weights have stepped. An optimizer may be
            wrapped, as by accelerate, Fabric or Lightning.
        log: a function of ``(scalars, step)``, a TorchRL logger or a TensorBoard writer. Keys
            look like ``agent_networks/agent_1/grad_norm``.
        every: logs at the steps 0, ``every``, 2 × ``every`` and so on. An optimizer whose state
            counts its steps, as Adam's does, goes on from there.
        members: how many members weights such as [E, in, out] have.
        team: one of ``Summary.teams`` or its name, or several; other teams are then left out.
            This is how to watch members that only a run shows.
        params: the stacked weights that are trained, with ``model`` as their template.

    Raises:
        ValueError: no optimizer holds a weight of the model, the model is sharded, or ``every``
            is below 1.
    """
    require_count("every", every)
    given: Any = optimizer.values() if isinstance(optimizer, Mapping) else optimizer
    optimizers = list(given) if isinstance(given, Iterable) else [given]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer, or a list or dict of them, "
            f"not {type(optimizer).__name__}"
        )
    find = partial(watched_teams, require_whole(model, params), members, team)
    return Watch(find, list(map(_stepping, optimizers)), as_function(log), int(every))


def _stepping(optimizer: Optimizer) -> Optimizer:
    """The optimizer whose step runs hooks: this one, or the one that it wraps."""
    if runs_step_hooks(optimizer):
        return optimizer
    inner = {value for value in vars(optimizer).values() if isinstance(value, Optimizer)}
    if len(inner) != 1:
        raise TypeError(
            f"the step of {type(optimizer).__name__} runs no hooks, since it has not called "
            "Optimizer.__init__. Pass the torch optimizers that it wraps."
        )
    return _stepping(inner.pop())


def _steps_taken(optimizer: Optimizer) -> int:
    """By the optimizer's own count, which a checkpoint restores. 0 if it keeps none, like SGD."""
    entries = (*optimizer.state.values(), *optimizer.param_groups)
    counts = (entry.get("step") for entry in entries if isinstance(entry, dict))
    numbers = (c.item() if isinstance(c, Tensor) and c.numel() == 1 else c for c in counts)
    return max((int(n) for n in numbers if isinstance(n, (int, float))), default=0)


def _held_by(*optimizers: Optimizer) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(weight) for group in groups for weight in group["params"]}


def _copy_if_trained(slot: Slot) -> Tensor | None:
    """The weight before the step, unless it cannot change: a frozen trunk may be very large."""
    weight = trained_tensor(slot)
    may_change = weight.requires_grad or weight.grad is not None
    return slot.tensor.detach().clone() if may_change else None


@public
class Watch:
    """The hooks that ``watch`` has set."""

    def __init__(
        self,
        find: Callable[[], list[WatchedTeam] | None],
        optimizers: list[Optimizer],
        log: Log,
        every: int,
    ) -> None:
        self._find, self._log, self._every = find, log, every
        self._steps = {optimizer: _steps_taken(optimizer) for optimizer in optimizers}
        self._first_steps = dict(self._steps)
        self._depths = dict.fromkeys(optimizers, 0)  # a subclass's step may call its parent's
        self._teams: list[WatchedTeam] | None = None
        self._handles: list[RemovableHandle] = []
        self._has_warned = False
        self._nan_hooks: list[GradientNanHook] = []
        self._before: dict[WatchedTeam, dict[Slot, Tensor | None]] = {}
        self._broken_gradients: dict[WatchedTeam, list[int]] = {}
        self._attach()
        for optimizer in self._steps:
            self._handles += [
                optimizer.register_step_pre_hook(_uncompiled(self._before_step)),
                optimizer.register_step_post_hook(_uncompiled(self._after_step)),
                optimizer.register_load_state_dict_post_hook(self._resume),
            ]

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Stops watching, and leaves no hook behind."""
        while self._handles:
            self._handles.pop().remove()

    def _resume(self, optimizer: Optimizer) -> None:
        self._steps[optimizer] = _steps_taken(optimizer) or self._steps[optimizer]

    def _attach(self) -> None:
        self._teams = self._find()
        if self._teams is None:
            return
        held = _held_by(*self._steps)
        if not any(team.slots_in(held) for team in self._teams):
            raise InvalidInputError(
                "the optimizer holds none of the model's weights. Watch the module whose "
                "parameters() it was given; in TorchRL that is the loss"
            )
        for team in self._teams:
            self._nan_hooks.append(GradientNanHook(team))
            self._handles += self._nan_hooks[-1].handles

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # The depth also stays above zero when the previous step raised.
        if self._depths[optimizer] and is_inside_another_step():
            self._depths[optimizer] += 1
            return None
        self._depths[optimizer] = 1
        if self._teams is None:  # a lazy model has run by now
            self._attach()
        self._before, self._broken_gradients = {}, {}
        if is_capturing_graph():
            message = "steps that a CUDA graph replays run no hooks, so they are not watched"
            warnings.warn(message, stacklevel=4)
            return None
        if self._steps[optimizer] % self._every:
            return None
        held = _held_by(optimizer)
        for team in self._teams or ():
            if slots := team.slots_in(held):
                self._before[team] = {slot: _copy_if_trained(slot) for slot in slots}
        # Lightning and L-BFGS compute the gradients inside the step. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._reading_after(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._reading_after(args[1], optimizer), *args[2:]), kwargs
        self._read_gradients(optimizer)
        return None

    def _reading_after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        read = _uncompiled(self._read_gradients)

        def evaluate() -> Any:
            loss = closure()
            if not self._broken_gradients:  # which has an entry for each team, once read
                read(optimizer)
            return loss

        return _uncompiled(evaluate, recursive=False)  # the user's closure stays compiled

    def _read_gradients(self, optimizer: Optimizer) -> None:
        """Runs before the update, because some optimizers overwrite the gradients."""
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused one unscales by itself
        for team, slots in self._before.items():
            is_finite = team.measure("grad_norm", {s: gradient_of(s) for s in slots}, scale)
            self._broken_gradients[team] = [] if is_finite else _broken(team.weights, gradient_of)

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._depths[optimizer] -= 1
        if self._depths[optimizer]:
            return
        step = self._steps[optimizer]
        self._steps[optimizer] += 1
        was_skipped = bool(vars(optimizer).get("found_inf"))  # by a GradScaler, which is routine
        for hook in self._nan_hooks:
            if hook.broken and not was_skipped:
                self._warn(hook.team, "gradient", step, sorted(hook.broken))
        scalars: dict[str, float] = {}
        for team, before in self._before.items():
            is_finite = team.measure("weight_norm", {slot: slot.tensor for slot in team.slots})
            updates = {
                slot: None if old is None else old.sub_(slot.tensor.detach())
                for slot, old in before.items()
            }
            team.measure("update_norm", updates)
            if not was_skipped:
                self._warn(team, "gradient", step, self._broken_gradients.get(team, []))
            suspects = team.buffers if is_finite else team.buffers + team.weights
            self._warn(team, "weights", step, _broken(suspects, lambda slot: slot.tensor))
            scalars |= team.take_complete(_held_by(*self._awaited(optimizer)))
        self._before = {}
        if scalars:
            self._log(scalars, step)

    def _awaited(self, optimizer: Optimizer) -> list[Optimizer]:
        """An optimizer that has not begun, as in a warm-up, soon stops holding up the others."""
        taken = {each: step - self._first_steps[each] for each, step in self._steps.items()}
        return [each for each, steps in taken.items() if steps or taken[optimizer] <= _PATIENCE]

    def _warn(self, team: WatchedTeam, what: str, step: int, broken: list[int]) -> None:
        if broken and not self._has_warned:
            self._has_warned = True
            names = listed([member_name(team.stacks, member) for member in broken])
            message = non_finite_text(what, " of ".join(filter(None, (names, team.name))))
            cure = "compare_members(model, batch) finds the layer where they begin."
            warnings.warn(f"step {step}: {message} {cure}", RuntimeWarning, stacklevel=5)


class GradientNanHook:
    """Checks one gradient of a team for NaN and infinity after each backward pass.

    By the optimizer's step, clipping has spread one member's NaN to all. The gradient is the first
    layer's, which the NaNs of all later ones flow to.
    """

    def __init__(self, team: WatchedTeam) -> None:
        self.team = team
        self.broken: set[int] = set()  # the members whose last gradient was not finite
        trained = (parts for parts in team.weights if all(map(_is_trained, parts)))
        self.handles = [
            trained_tensor(slot).register_post_accumulate_grad_hook(
                ReadOnlyHook(_uncompiled(self._check), slot, first)
            )
            for first, slot in enumerate(next(trained, ()))
        ]

    def _check(self, slot: Slot, first: int, weight: Tensor) -> None:
        """``first`` is the slot's first member. A healthy step costs one sum."""
        gradient = gradient_of(slot)
        if gradient is None or is_capturing_graph():
            return
        if self.broken or not cmath.isfinite(gradient.sum().item()):
            self.broken.difference_update(range(first, first + members_in(slot)))
            self.broken.update(first + member for member in broken_members(slot, gradient))


def _broken(weights: list[Parts], tensor_of: Callable[[Slot], Tensor | None]) -> list[int]:
    found: set[int] = set()
    for parts in weights:
        for first, slot in enumerate(parts):
            if (tensor := tensor_of(slot)) is not None:
                found.update(first + member for member in broken_members(slot, tensor))
    return sorted(found)


def _is_trained(slot: Slot) -> bool:
    weight = trained_tensor(slot)
    return weight.requires_grad and weight.is_leaf
