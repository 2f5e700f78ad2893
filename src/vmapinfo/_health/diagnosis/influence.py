"""Asks the probe whether an input, or a layer's mode, has any influence."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from vmapinfo._base.words import plural
from vmapinfo._compat.methods import method_of
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._compat.tensors import is_dense
from vmapinfo._health.diagnosis.following import Subject
from vmapinfo._health.diagnosis.probe import CannotProbe, Runs, other_values
from vmapinfo._health.running import IsolatedRun
from vmapinfo._members.health import nodes_in_targets
from vmapinfo._resolve.describe import tensordict_keys, type_name
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import Note
from vmapinfo._trace.values import Named, survey
from vmapinfo._trace.wiring.spelling import bound, forward_signature

UNUSED = "no output depends on {}. Use it in the forward, or stop passing it."


def unused_inputs(subject: Subject) -> Iterator[Note]:
    """Float arguments and declared keys that move no output. Raises CannotProbe."""
    suspects = _inputs(subject)
    # An input may be ignored only since some weights start at zero, or as a state is at a reset.
    noise, flipped = partial(_add_noise, subject), subject.changed(_flipped)
    for tried, prepare in ((subject, None), (subject, noise), (flipped, noise)):
        if not suspects:
            return
        if not (runs := Runs(tried, prepare, most_rounding=0)).baseline:
            raise CannotProbe("the forward returns no tensor")
        suspects = [(name, tensor) for name, tensor in suspects if not _moves(runs, tensor)]
    yield from (Note("unused-input", "", UNUSED.format(name)) for name, _ in suspects)


def _flipped(tensor: Tensor) -> Tensor:
    return ~tensor if tensor.dtype is torch.bool else tensor


def _inputs(subject: Subject) -> Named:
    model, args, kwargs, _ = subject.call
    if (keys := tensordict_keys(model)[0]) and not method_of(model):
        named = [(key, tensor) for key, tensor in survey(args, keys)[1] if key]
        named = [pair for pair in named if pair[1].is_floating_point()]
    else:
        given = bound(forward_signature(model.forward), args, kwargs)
        named = [
            (f"the argument {name or place}", value)
            for place, (name, *_), value in given
            if isinstance(value, Tensor) and value.is_floating_point()
        ]
        has_floats = any(tensor.is_floating_point() for _, tensor in survey((args, kwargs))[1])
        if has_floats and not named and not is_loss(model):  # whose networks declare their keys
            raise CannotProbe("a batch may hold more than the model needs")
    return [(name, tensor) for name, tensor in named if is_dense(tensor) and tensor.numel()]


def _moves(runs: Runs, tensor: Tensor) -> bool:
    values = tensor.detach().reshape(-1)
    # Its own values in another order are valid ones. Others may cross a threshold.
    for other in (other_values(values, 0), -3 * values - 1, 3 * values + 1):
        changed = other.view(tensor.shape)
        try:
            moved = runs.moved(lambda given, new=changed: new if given is tensor else given)  # type: ignore[misc]
        except CannotProbe:
            return True
        if len(moved) < len(runs.baseline) or any(bool(mask.any()) for mask in moved.values()):
            return True
    return False


def _add_noise(subject: Subject, run: IsolatedRun) -> None:
    generator = torch.Generator().manual_seed(0)
    for slot in subject.tree.slots:
        weight = run.weight(slot)
        if slot.role == "param" and weight is not None and is_dense(weight):
            if weight.is_floating_point():
                noise = torch.randn(weight.shape, generator=generator, device="cpu")
                weight.data = weight.detach() + (noise * (slot.shape or (1,))[-1] ** -0.5).to(
                    weight
                )


def mixed_modes(subject: Subject) -> Iterator[Note]:
    """The first layer that gives other results in the model's mode. Raises CannotProbe."""
    root = subject.tree.root
    targets = nodes_in_targets(root, subject.trace)
    trains = any(slot.trainable for slot in subject.tree.slots)
    odd = {
        node: mode
        for node in subject.tree.nodes
        if node.module is not None and node.module.training != (mode := _expected_mode(node))
        if node not in targets and not (trains and _is_frozen(node))
    }
    if not odd:
        return

    def align(run: IsolatedRun) -> None:
        for node, mode in odd.items():
            if (module := run.module(node)) is not None:
                module.training = mode

    moved = Runs(subject, watched=list(odd)).moved(prepare=align)
    makers = (point.maker for point, mask in moved.items() if bool(mask.any()))
    if (node := next(makers, None)) in odd and node and node.module is not None:
        its, others, cure = (
            ("eval", "training", "train") if odd[node] else ("training", "eval", "eval")
        )
        alike = sum(type(other.module) is type(node.module) for other in odd) - 1
        more = f", as are {plural(alike, 'more')}" if alike > 1 else ""
        message = f"this {type_name(node.module)} is in {its} mode{more}, and the model in {others}"
        yield Note("mixed-modes", node.path, f"{message} mode. Call {cure}() on the whole model.")


def _expected_mode(node: Node) -> bool:
    """That of the outermost module. A dict of models, or an object that holds some, has none."""
    around = [node, *node.ancestors()]
    if getattr(type(around[-1].module), "is_model_collection", False) and len(around) > 1:
        around.pop()
    return next(part.module.training for part in reversed(around) if part.module is not None)


def _is_frozen(node: Node) -> bool:
    """Whether the nearest layer that has params trains none of them."""
    for part in (node, *node.ancestors()):
        if params := [slot for slot in part.all_slots() if slot.role == "param"]:
            return not any(slot.trainable for slot in params)
    return False
