"""``watch``: logs each member's norms at the optimizer's step, and names the first to break."""

from __future__ import annotations

import cmath
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._base.pickles import public
from vmapinfo._base.words import listed
from vmapinfo._compat.dispatch import ReadOnlyHook
from vmapinfo._compat.switches import is_capturing_graph, is_inside_another_step
from vmapinfo._health.loggers import Log, as_function
from vmapinfo._health.optimizers import Idleness, Nest, StepPatch, nests_of, uncompiled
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

    A member that has a target also gets its distance to that, as ``target_distance``.
    Warns once, with a RuntimeWarning, at the first member that is not finite, and once if
    training goes on without the optimizer. Training is bit for bit the same as without. Use the
    result in a ``with`` block, or call its ``remove()``.

    Args:
        model: the loss or the model that is trained.
        optimizer: its optimizer, or a list or dict of several, each of which counts its own steps.
            A member is logged once all that hold its weights have stepped. An optimizer may be
            wrapped, as by accelerate, Fabric, Lightning, Lookahead or SAM: give the outermost.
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

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> optimizer, logged = torch.optim.SGD(net.parameters(), lr=0.1), {}
        >>> with watch(net, optimizer, log=lambda scalars, step: logged.update(scalars)):
        ...     net(torch.randn(4, 3, 6)).sum().backward()
        ...     optimizer.step()
        >>> logged["agent_networks/agent_1/grad_norm"] > 0
        True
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
    return Watch(find, nests_of(optimizers), as_function(log), int(every))


def _held_by(nests: list[Nest]) -> set[int]:
    return {weight for nest in nests for weight in nest.held()}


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
        find: Callable[[set[int]], list[WatchedTeam] | None],
        nests: list[Nest],
        log: Log,
        every: int,
    ) -> None:
        self._find, self._nests, self._log, self._every = find, nests, log, every
        self._teams: list[WatchedTeam] | None = None
        self._handles: list[RemovableHandle | StepPatch] = []
        self._has_warned = self._is_abandoned = False
        self._nan_hooks: list[GradientNanHook] = []
        self._before: dict[WatchedTeam, dict[Slot, Tensor | None]] = {}
        self._broken_gradients: dict[WatchedTeam, list[int]] = {}
        self._attach()
        for nest in nests:
            self._hook(nest)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def remove(self) -> None:
        """Stops watching, and leaves no hook behind."""
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, nest: Nest) -> None:
        def hook(method: Callable[..., Any]) -> Callable[..., Any]:
            return uncompiled(partial(method, nest))

        for layer in nest.layers:
            if layer not in nest.hooked:
                self._handles.append(StepPatch(layer, hook(self._enter), hook(self._leave)))
                continue
            self._handles += [
                layer.register_step_pre_hook(hook(self._before_step)),
                layer.register_step_post_hook(hook(self._after_step)),
            ]
            with suppress(AttributeError):  # a wrapper may have set up only the hooks of its step
                self._handles.append(layer.register_load_state_dict_post_hook(hook(self._resume)))

    def _resume(self, nest: Nest, optimizer: Optimizer) -> None:
        nest.steps = nest.steps_taken() or nest.steps

    def _attach(self) -> None:
        held = _held_by(self._nests)
        self._teams = self._find(held)
        if self._teams is None:
            return
        if not any(team.slots_in(held) for team in self._teams):
            raise InvalidInputError(
                "the optimizer holds none of the model's weights. Watch the module whose "
                "parameters() it was given; in TorchRL that is the loss"
            )
        for team in self._teams:
            self._nan_hooks.append(GradientNanHook(team))
            self._handles += self._nan_hooks[-1].handles
        for nest in self._nests:
            held = nest.held()
            for team in self._teams:
                for slot in [slot for slot in team.slots_in(held) if _is_trained(slot)][:1]:
                    check = ReadOnlyHook(uncompiled(self._check_use), Idleness(nest, self._nests))
                    weight = trained_tensor(slot)
                    self._handles.append(weight.register_post_accumulate_grad_hook(check))

    def _check_use(self, idleness: Idleness, weight: Tensor) -> None:
        if not (self._is_abandoned or is_capturing_graph()) and idleness.is_abandoned(weight):
            self._is_abandoned = True
            message = (
                "gradients keep arriving, but a watched optimizer does not step, so its members "
                "are not logged. If it was replaced, call watch again with the new one."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _enter(self, nest: Nest) -> bool:
        """Before the step of a wrapper that runs no hooks. Returns whether it is the outermost."""
        if nest.is_in_wrapper or nest.depth:
            return False
        self._begin(nest)
        nest.is_in_wrapper, nest.has_stepped = True, False
        return True

    def _leave(self, nest: Nest, has_returned: bool) -> None:
        nest.is_in_wrapper, nest.depth = False, 0
        if has_returned and nest.has_stepped:
            self._finish(nest)
        self._before = {}

    def _begin(self, nest: Nest) -> None:
        if self._teams is None:  # a lazy model has run by now
            self._attach()
        self._before, self._broken_gradients = {}, {}
        if is_capturing_graph():
            message = "steps that a CUDA graph replays run no hooks, so they are not watched"
            warnings.warn(message, stacklevel=5)
        elif not nest.steps % self._every:
            held = nest.held()
            for team in self._teams or ():
                if slots := team.slots_in(held):
                    self._before[team] = {slot: _copy_if_trained(slot) for slot in slots}

    def _before_step(self, nest: Nest, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        # The depth also stays above zero when the previous step raised.
        if nest.depth and is_inside_another_step():
            nest.depth += 1
            return None
        nest.depth = 1
        if not nest.is_in_wrapper:
            self._begin(nest)
        if not self._before or self._broken_gradients:
            return None
        # Lightning and L-BFGS compute the gradients inside the step. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._reading_after(kwargs["closure"], optimizer)}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._reading_after(args[1], optimizer), *args[2:]), kwargs
        self._read_gradients(optimizer)
        return None

    def _reading_after(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        read = uncompiled(self._read_gradients)

        def evaluate() -> Any:
            loss = closure()
            if not self._broken_gradients:  # which has an entry for each team, once read
                read(optimizer)
            return loss

        return uncompiled(evaluate, recursive=False)  # the user's closure stays compiled

    def _read_gradients(self, optimizer: Optimizer) -> None:
        """Runs before the update, because some optimizers overwrite the gradients."""
        scale = float(getattr(optimizer, "grad_scale", None) or 1)  # a fused one unscales by itself
        for team, slots in self._before.items():
            is_finite = team.measure("grad_norm", {s: gradient_of(s) for s in slots}, scale)
            self._broken_gradients[team] = [] if is_finite else _broken(team.weights, gradient_of)

    def _after_step(self, nest: Nest, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        nest.depth -= 1
        if nest.depth:
            return
        nest.has_stepped, nest.was_skipped = True, bool(vars(optimizer).get("found_inf"))
        if not nest.is_in_wrapper:
            self._finish(nest)

    def _finish(self, nest: Nest) -> None:
        step, was_skipped = nest.steps, nest.was_skipped
        nest.steps += 1
        for hook in self._nan_hooks:
            if hook.broken and not was_skipped:
                self._warn(hook.team, "gradient", step, sorted(hook.broken))
        scalars: dict[str, float] = {}
        for team, before in self._before.items():
            is_finite = team.measure_weights()
            updates = {
                slot: None if old is None else old.sub_(slot.tensor.detach())
                for slot, old in before.items()
            }
            team.measure("update_norm", updates)
            if not was_skipped:
                self._warn(team, "gradient", step, self._broken_gradients.get(team, []))
            suspects = team.buffers if is_finite else team.buffers + team.weights
            self._warn(team, "weights", step, _broken(suspects, lambda slot: slot.tensor))
            scalars |= team.take_complete(_held_by(self._awaited(nest)))
        self._before = {}
        if scalars:
            self._log(scalars, step)

    def _awaited(self, nest: Nest) -> list[Nest]:
        """An optimizer that has not begun, as in a warm-up, soon stops holding up the others."""
        is_early = nest.steps - nest.first_step <= _PATIENCE
        return [each for each in self._nests if is_early or each.steps != each.first_step]

    def _warn(self, team: WatchedTeam, what: str, step: int, broken: list[int]) -> None:
        if broken and not self._has_warned:
            self._has_warned = True
            names = listed([member_name(team.stacks, member) for member in broken])
            message = non_finite_text(what, " of ".join(filter(None, (names, team.name))))
            cure = "compare_members(model, batch) finds the layer where they begin."
            warnings.warn(f"step {step}: {message} {cure}", RuntimeWarning, stacklevel=6)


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
                ReadOnlyHook(uncompiled(self._check), slot, first)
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
