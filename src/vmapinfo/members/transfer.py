"""One member out of a stack, and one member's weights back in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo.compat.tensors import is_lazy
from vmapinfo.errors import UnfitError
from vmapinfo.integrations import require_model
from vmapinfo.layer import join_path
from vmapinfo.members.building import MemberBuilder
from vmapinfo.members.choosing import Member, choose
from vmapinfo.resolve import resolve
from vmapinfo.resolve.node import Node, Slot
from vmapinfo.resolve.template import find_tensor

Index = int | str | tuple[int | str, ...]
_BOOKKEEPING = ("__batch_size", "__device", "_extra_state")


def extract(
    model: nn.Module, index: int | tuple[int, ...], *, path: str | None = None
) -> nn.Module:
    """Member ``index`` as an independent module, with copies of its weights and of no others.

    ``path`` picks among several stacks, and a tuple indexes nested ones.
    """
    node, picks, _ = choose(resolve(require_model(model)).root, index, path)
    numbers = tuple(pick for pick in picks if pick is not None)
    if len(numbers) < len(picks):
        raise UnfitError("extract returns one member, so give its number; unstack returns them all")
    with torch.inference_mode(False):
        member: nn.Module = _build(MemberBuilder(independent=True), node, numbers)
    return member


def _build(builder: MemberBuilder, node: Node, index: tuple[int, ...]) -> Any:
    """Stacks inside the member stay stacks, so that it runs without vmapinfo."""
    for child in node.children:
        if not child.binding:
            _build(builder, child, index)
    return None if node.module is None else builder.layer(node, index)


def _direct_slots(node: Node, prefix: str) -> Iterator[tuple[str, Slot]]:
    """A member's weights by name, apart from those in stacks of its own."""
    yield from ((join_path(prefix, slot.name), slot) for slot in node.slots)
    for child in node.children:
        if not child.binding:
            yield from _direct_slots(child, join_path(prefix, child.name))


def _slots_by_name(node: Node) -> dict[str, Slot]:
    """Under the names that the extracted member's state_dict has."""
    named = dict(_direct_slots(node, ""))
    direct = set(named.values())
    inner = {id(slot.tensor): slot for slot in node.all_slots() if slot not in direct}
    assert node.scope is not None
    outer = node.scope.parent
    for key, tensor in node.scope.binding.weights.items():
        bound = outer and outer.lookup(tensor)
        if slot := inner.get(id(bound.tensor if bound else tensor)):
            named[key] = slot
    return named


def assign(model: nn.Module, index: Index, weights: Any, *, path: str | None = None) -> None:
    """Writes one member's weights in place, all of them or none.

    ``weights`` is a module, a state_dict, or a dict of NumPy arrays. ``"*"`` as the index writes
    every member, and is the only way to write a net that agents share.
    """
    member = choose(resolve(require_model(model)).root, index, path)
    if member.one_of_sharing:
        raise UnfitError(
            f"all {member.one_of_sharing} agents share this net (share_params=True), so one agent "
            'cannot differ. To set it for all of them, use assign(model, "*", weights).'
        )
    values = _named_values(weights)
    slots = _slots_by_name(member.node)
    _check_names(member.node, slots, values)
    writes = [
        write
        for name, slot in slots.items()
        if name in values and (write := _prepare(name, slot, values[name], member))
    ]
    with torch.no_grad():
        for target, value in writes:
            target.copy_(value)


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


def _check_names(node: Node, slots: dict[str, Slot], values: dict[str, Any]) -> None:
    assert node.module is not None
    # A state_dict repeats tied weights and reused layers, and leaves out non-persistent buffers.
    unknown = [name for name in values if name not in slots and not find_tensor(node.module, name)]
    missing = [
        name
        for name, slot in slots.items()
        if name not in values
        and slot.name not in getattr(slot.node.module, "_non_persistent_buffers_set", ())
        and not any(other.tensor is slot.tensor and key in values for key, other in slots.items())
    ]
    problems = [
        f"{what} {names[:5]}"
        for what, names in (("missing", missing), ("unexpected", unknown))
        if names
    ]
    if problems:
        raise UnfitError(
            f"the weights do not fit: {' and '.join(problems)}. Nothing was written. "
            "Use the names in extract(model, index).state_dict()."
        )


def _prepare(name: str, slot: Slot, value: Any, member: Member) -> tuple[Tensor, Tensor] | None:
    """Checks and converts one value, so that writing it cannot fail."""

    def refuse(problem: str) -> UnfitError:
        return UnfitError(f"{name!r} {problem}. Nothing was written.")

    picks = [slice(None) if pick is None else pick for pick in member.picks]
    target = slot.tensor.detach()[
        tuple(p for p, present in zip(picks, slot.axes, strict=False) if present)
    ]
    shape = slot.tensor.shape[sum(slot.axes[: len(picks)]) :]
    try:
        given = (
            value
            if isinstance(value, Tensor)
            else torch.as_tensor(value.copy() if hasattr(value, "copy") else value)
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise refuse(f"is not an array of numbers: {error}") from None
    if is_lazy(given) or given.is_meta or target.is_meta:
        raise refuse("has no values: it is lazy, or on the meta device")
    if given.shape != shape:
        raise refuse(f"has shape {list(given.shape)}, but the member's is {list(shape)}")
    if not torch.can_cast(given.dtype, target.dtype):
        raise refuse(f"is {given.dtype}, which does not fit into {target.dtype}")
    # A copy, since the value may be a view of a member that is about to be overwritten.
    finite = int(given.to_dense().isfinite().sum())
    given = given.detach().to_dense().to(target.device, target.dtype, copy=True)
    if int(given.isfinite().sum()) < finite:
        raise refuse(f"has values too large for {target.dtype}")
    sizes = [stack.size for stack in slot.node.stacks]
    shared = any(
        pick is not None and kept < size
        for pick, kept, size in zip(member.picks, slot.stored, sizes, strict=False)
    )
    if shared or slot.tensor.is_inference():
        if torch.equal(target, given.expand_as(target)):
            return None
        raise refuse(
            "is shared by all members, so one cannot differ"
            if shared
            else "is an inference tensor, which cannot be written"
        )
    once = tuple(
        slice(None) if stride or size == 1 else slice(1)
        for stride, size in zip(target.stride(), target.shape, strict=True)
    )
    given = given.expand_as(target)
    if target[once].shape != target.shape and not torch.equal(given[once].expand_as(given), given):
        raise refuse("is one stored copy that several members share, so they cannot differ")
    return target[once], given[once]
