"""``extract``: one member out of a model or a checkpoint."""

from __future__ import annotations

import os
import warnings
from typing import Any, overload

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import listed
from vmapinfo._checkpoint.open import Saved, open_saved
from vmapinfo._integrations import require_whole
from vmapinfo._members.choosing import Member, Wanted
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.unstack import MemberBuilder, fill
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import join_path
from vmapinfo._summary.report import Team
from vmapinfo._values.blocks import blocks, has_values

Index = int | str | tuple[int | str, ...]
File = str | os.PathLike[str]


@overload
def extract(
    model: nn.Module,
    index: Index,
    *,
    path: str | None = None,
    members: int | None = None,
    team: Team | str | None = None,
    params: Any = None,
) -> nn.Module: ...
@overload
def extract(
    model: File,
    index: Index,
    *,
    path: str | None = None,
    members: int | None = None,
    agents: int | None = None,
    team: Team | str | None = None,
) -> dict[str, Tensor]: ...
def extract(
    model: nn.Module | File,
    index: Index,
    *,
    path: str | None = None,
    members: int | None = None,
    agents: int | None = None,
    team: Team | str | None = None,
    params: Any = None,
) -> nn.Module | dict[str, Tensor]:
    """One member of a model or a checkpoint, with copies of its weights and of no others.

    Warns where it is only presumed which weights are the member's.

    Args:
        model: a module with members in it, or a checkpoint's path.
        index: the member's number or its name, or a tuple with one for each nested stack.
        path: picks among several stacks, or names a list of modules.
        members: says that weights with a first dimension of this size list members.
        agents: for a checkpoint, as in ``summarize_checkpoint``.
        team: one of ``Summary.teams``, or its name.
        params: stacked weights, as in ``summarize``; ``model`` is then their template.

    Returns:
        From a module, an independent module of the template's class. An agent with several parts,
        and a member that is only slices of weights, come as ModuleDicts that hold these under
        their names in the model. From a checkpoint, that module's state dict, as ``assign`` takes
        it; only the member's own bytes are read.

    Raises:
        IndexError: the stack has no such member.
        ValueError: there is no stack, or ``team``, ``path`` or ``members`` must choose one.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> list(extract(net, 1).state_dict())
        ['0.weight', '0.bias', '2.weight', '2.bias']
    """
    wanted = Wanted(index, path, members, team)
    extracted: nn.Module | dict[str, Tensor]
    if isinstance(model, (str, os.PathLike)):
        if params is not None:
            raise TypeError("params= is only for a template; a checkpoint has its weights")
        member = _member_in_file(saved := open_saved(model, agents), wanted)
        extracted = _read(saved, member)
    elif agents is not None:
        raise TypeError("agents= is only for a checkpoint; a model knows its agents")
    else:
        extracted = _build_member(member := wanted.in_model(require_whole(model, params)))
    if member.doubts:
        warnings.warn(
            f"it is only presumed whether a member has its own part of {listed(member.doubts, 3)}. "
            "To be sure, pass team= from summarize(model, inputs).teams",
            stacklevel=2,
        )
    return extracted


def _build_member(member: Member) -> nn.Module:
    builder, whole = MemberBuilder(independent=True), nn.ModuleDict()
    with torch.inference_mode(False):
        for part, numbers in zip(member.parts, member.numbers(), strict=True):
            if part.slices is not None:
                for name, slot in part.slices.items():
                    fill(*_holder(whole, name), builder.weight(slot, numbers))
            elif part.name:
                holder, name = _holder(whole, part.name)
                holder._modules[name] = _build(builder, part.node, numbers)
            else:
                whole = _build(builder, part.node, numbers)
        for module in whole.modules():
            if isinstance(module, nn.RNNBase):  # or cuDNN copies its weights at every call
                nn.RNNBase.flatten_parameters(module)
    return whole


def _build(builder: MemberBuilder, node: Node, index: tuple[int, ...]) -> Any:
    """Stacks inside the member stay stacks, so that it runs without vmapinfo."""
    for child in node.children:
        if not child.binding:
            _build(builder, child, index)
    return None if node.module is None else builder.layer(node, index)


def _holder(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that is to hold a path's last name, made if need be, and that name."""
    *steps, name = path.split(".")
    holder: Any = root
    for step in steps:
        holder = holder._modules.setdefault(step, nn.ModuleDict())
    return holder, name


def _member_in_file(saved: Saved, wanted: Wanted) -> Member:
    if not (wanted.members or wanted.team or wanted.path or find_teams(saved.root).teams):
        raise InvalidInputError(
            f"{saved.path} shows no stack of members. If its net has no biases or its agents "
            "share it, pass agents=; if it has weights [members, in, out], pass members=."
        )
    member = wanted.in_tree(saved.root)
    # Models that were saved side by side, as an actor and a critic, are no parts of one agent.
    keys = [f"{saved.keys[part.node]}." for part in member.parts if part.slices is None]
    models = [name for name in saved.state_dicts if any(k.startswith(f"{name}.") for k in keys)]
    if len(models) > 1:
        choices = ", ".join(map(repr, models))
        raise InvalidInputError(
            f"{saved.path} holds several models; choose one with path=: {choices}"
        )
    return member


def _read(saved: Saved, member: Member) -> dict[str, Tensor]:
    state = {}
    for part, numbers in zip(member.parts, member.numbers(), strict=True):
        prefix = saved.keys.get(part.node, "")
        names = {
            slot: name for name, slot in (part.slices or {}).items() if slot.member_dim is None
        }
        for slot in part.slots():
            if not has_values(slot):
                raise InvalidInputError(
                    f"{saved.path} has no values for {slot.path} that can be read"
                )
            name = names.get(slot) or (slot.key or "").removeprefix(prefix).removeprefix(".")
            values = slot.share(slot.tensor, numbers)
            state[join_path(part.name, name)] = _read_whole(values)
    return state


def _read_whole(tensor: Tensor) -> Tensor:
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    for _, start, block in blocks(tensor, 0):
        values.view(-1)[start : start + block.numel()] = block[0]
    return values
