"""``assign``: checks one member's new weights, and then writes all of them in place, or none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import listed
from vmapinfo._compat.modules import is_persistent
from vmapinfo._compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._integrations import require_whole
from vmapinfo._members.choosing import Part, Wanted
from vmapinfo._resolve.templates import find_tensor
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import join_path
from vmapinfo._summary.report import Team
from vmapinfo._trace.training import optimizers_in
from vmapinfo._values.blocks import share_of, trained_tensor

_BOOKKEEPING = ("__batch_size", "__device", "_extra_state")


def assign(
    model: nn.Module,
    index: int | str | tuple[int | str, ...],
    weights: Any,
    *,
    path: str | None = None,
    members: int | None = None,
    team: Team | str | None = None,
    params: Any = None,
    optimizer: Any = None,
) -> None:
    """Writes one member's weights in place: all of them or, even if interrupted, none.

    Args:
        model: the module to write to.
        index: as for ``extract``. ``"*"`` writes every member, and is the only way to write a net
            that agents share.
        weights: a module, a state_dict or a dict of NumPy arrays, with the names that the
            extracted member has.
        path: as for ``extract``.
        members: as for ``extract``.
        team: as for ``extract``.
        params: stacked weights to write to, of which ``model`` is the template.
        optimizer: one optimizer, or a list or dict of them, in whose moments this member's share
            is set to zero.

    Raises:
        IndexError: the stack has no such member.
        ValueError: the weights do not fit, or it is not sure which weights are the member's.

    Example:
        >>> from vmapinfo import extract
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assign(net, 2, extract(net, 0))
        >>> extract(net, 2)[0].weight.equal(extract(net, 0)[0].weight)
        True
    """
    parts, doubts = Wanted(index, path, members, team).in_model(require_whole(model, params))
    if all(part.one_of_sharing for part in parts):
        raise InvalidInputError(
            f"all {parts[0].one_of_sharing} agents share this net (share_params=True), so one "
            'agent cannot differ. To set it for all of them, use assign(model, "*", weights).'
        )
    if doubts:
        raise InvalidInputError(
            f"it is not known whether a member has its own part of {listed(doubts, 3)}. Nothing "
            "was written. Pass team= from summarize(model, inputs).teams, with inputs that use "
            "them; or members=, if they begin with the members; or the path= of a layer that has "
            "none of them."
        )
    values = _named_values(weights)
    slots = [
        {join_path(part.name, name): slot for name, slot in _slots_by_name(part).items()}
        for part in parts
    ]
    _check_names(parts, {name: slot for own in slots for name, slot in own.items()}, values)
    writes, written = [], []
    for part, own in zip(parts, slots, strict=True):
        for name, slot in own.items():
            if name in values and (prepared := _prepare(name, slot, values[name], part)):
                writes.append(prepared)
                written.append((slot, part))
    if optimizer is not None:
        writes += [(share, share.new_zeros(())) for share in _moments(optimizer, written)]
    before = [target.clone() for target, _ in writes]
    with torch.no_grad():
        try:
            for target, value in writes:
                target.copy_(value)
        except BaseException:  # Ctrl-C too
            for (target, _), old in zip(writes, before, strict=True):
                target.copy_(old)
            raise


def _moments(given: Any, written: list[tuple[Slot, Part]]) -> list[Tensor]:
    """The member's share of each tensor that the optimizers keep for these weights."""
    optimizers = list(optimizers_in(given))
    if not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(f"optimizer must be a torch Optimizer, not {type(given).__name__}")
    held = {
        id(weight): optimizer.state.get(weight, {})
        for optimizer in optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    shares, is_held = [], False
    for slot, part in written:
        trained = slot.tensor if id(slot.tensor) in held else trained_tensor(slot)
        is_held = is_held or id(trained) in held
        for name, moment in held.get(id(trained), {}).items():
            # A count of steps is all members'. Rprop's step size would never leave zero.
            if not torch.is_tensor(moment) or not moment.dim() or name == "step_size":
                continue
            like = moment if trained is slot.tensor else share_of(slot, moment)
            if like is None or not _has_the_stacks(like, slot):
                raise InvalidInputError(
                    f"the optimizer's {name!r} of {slot.path!r} has no share for each member. "
                    "Nothing was written. Leave optimizer out, and build a new one."
                )
            shares.append(slot.share(like, part.picks))
    if not is_held:
        raise InvalidInputError(
            "the optimizer holds none of this member's weights. Nothing was written."
        )
    return shares


def _has_the_stacks(moment: Tensor, slot: Slot) -> bool:
    """A factored moment has one entry in some of its weight's dimensions."""
    weight, dims = slot.tensor, list(range(sum(slot.axes)))
    if not dims:
        return True
    dims[-1] += slot.member_dim or 0
    return moment.dim() == weight.dim() and all(moment.shape[d] == weight.shape[d] for d in dims)


def _named_values(weights: Any) -> dict[str, Any]:
    if is_tensordict(weights):
        return dict(tensordict_leaves(weights))
    if isinstance(weights, nn.Module):
        weights = weights.state_dict(keep_vars=True)
    if not isinstance(weights, Mapping):
        raise TypeError(
            "weights must be a module, a state_dict or a dict of NumPy arrays, "
            f"not {type(weights).__name__}"
        )
    return {
        str(key): value for key, value in weights.items() if not str(key).endswith(_BOOKKEEPING)
    }


def _direct_slots(node: Node, prefix: str) -> Iterator[tuple[str, Slot]]:
    """A member's weights by name, apart from those in stacks of its own."""
    yield from ((join_path(prefix, slot.name), slot) for slot in node.slots)
    for child in node.children:
        if not child.binding:
            yield from _direct_slots(child, join_path(prefix, child.name))


def _slots_by_name(part: Part) -> dict[str, Slot]:
    """A part's weights, under the names that its state_dict has once extracted."""
    if part.slices is not None:
        return part.slices
    node = part.node
    named = dict(_direct_slots(node, ""))
    direct = set(named.values())
    inner = {id(slot.tensor): slot for slot in node.all_slots() if slot not in direct}
    if inner and node.scope:
        outer = node.scope.parent
        for key, tensor in node.scope.binding.weights.items():
            stored = outer and outer.lookup(tensor)
            if slot := inner.get(id(stored.tensor if stored else tensor)):
                named[key] = slot
    return named


def _is_alias(parts: list[Part], name: str) -> bool:
    """Whether this is a weight's second name, such as a state_dict gives to reused layers."""
    return any(
        find_tensor(part.node.module, name.removeprefix(part.name).removeprefix("."))
        for part in parts
        if part.slices is None and part.node.module is not None and name.startswith(part.name)
    )


def _check_names(parts: list[Part], slots: dict[str, Slot], values: dict[str, Any]) -> None:
    unknown = [name for name in values if name not in slots and not _is_alias(parts, name)]
    # A state_dict leaves out non-persistent buffers, and a tied weight is needed only once.
    missing = [
        name
        for name, slot in slots.items()
        if name not in values
        and is_persistent(slot.node.module, slot.name)
        and not any(other.tensor is slot.tensor and key in values for key, other in slots.items())
    ]
    problems = [
        f"{what} {names[:5]}"
        for what, names in (("missing", missing), ("unexpected", unknown))
        if names
    ]
    if problems:
        raise InvalidInputError(
            f"the weights do not fit: {' and '.join(problems)}. Nothing was written. "
            "Use the names in extract(model, index).state_dict()."
        )


def _prepare(name: str, slot: Slot, value: Any, part: Part) -> tuple[Tensor, Tensor] | None:
    """Checks and converts one value, so that writing it cannot fail."""

    def refuse(problem: str) -> InvalidInputError:
        return InvalidInputError(f"{name!r} {problem}. Nothing was written.")

    target = slot.share(slot.tensor, part.picks)
    shape = slot.share(slot.tensor).shape[sum(slot.axes[: len(part.picks)]) :]
    if not isinstance(value, Tensor):
        try:
            value = torch.as_tensor(value.copy() if hasattr(value, "copy") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise refuse(f"is not an array of numbers: {error}") from None
    if is_lazy(value) or value.is_meta or target.is_meta:
        raise refuse("has no values: it is lazy, or on the meta device")
    if value.shape != shape:
        raise refuse(f"has shape {list(value.shape)}, but the member's is {list(shape)}")
    if not torch.can_cast(value.dtype, target.dtype):
        raise refuse(f"is {value.dtype}, which does not fit into {target.dtype}")
    value = value.detach().to_dense()
    # A copy, since the value may be a view of a member that is about to be overwritten.
    given = value.to(target.device, target.dtype, copy=True)
    if int(given.isfinite().sum()) < int(value.isfinite().sum()):
        raise refuse(f"has values too large for {target.dtype}")
    given = given.expand_as(target)
    if (is_shared := _is_shared(slot, part)) or slot.tensor.is_inference():
        if torch.equal(target, given):
            return None
        if is_shared:
            raise refuse("is shared by all members, so one cannot differ")
        raise refuse("is an inference tensor, which cannot be written")
    # An expanded dimension (stride 0) is stored once, and so is written once.
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    once = given[distinct]
    if once.shape != given.shape and not torch.equal(once.expand_as(given), given):
        raise refuse("is one stored copy that several members share, so they cannot differ")
    return target[distinct], once


def _is_shared(slot: Slot, part: Part) -> bool:
    """Whether members that were not picked have this very weight."""
    levels = zip(part.picks, slot.stored, slot.node.stacks, strict=False)
    return (
        bool(part.one_of_sharing)
        or any(pick is not None and kept < stack.size for pick, kept, stack in levels)
        or any(other.tensor is slot.tensor for node in part.others for other in node.all_slots())
    )
