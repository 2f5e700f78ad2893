"""Says what the counts alone do not, above all why they differ from ``model.parameters()``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod

import torch
from torch import Tensor, nn

from vmapinfo._compat.tensors import is_blank, is_dense, is_lazy, view_base
from vmapinfo._resolve.attributes import Attribute
from vmapinfo._resolve.tree import Node, SettledGuesses, Slot, TemplateGuess, is_trained_kind
from vmapinfo._summary.layer import RAW_WEIGHTS, UNREGISTERED, Note

_NOT_SEEN = "are unregistered, so the optimizer, state_dict() and .to() will not see them"
_CURES = {
    "list": "Keep layers in an nn.ModuleList, and tensors in an nn.ParameterList.",
    "dict": "Keep layers in an nn.ModuleDict, and tensors in an nn.ParameterDict.",
    "stack": "Keep them in a TensorDictParams or an nn.ParameterDict.",
    "tensor": "Wrap each in nn.Parameter and assign it as an attribute of the module.",
    "module": "Assign the layer as an attribute, or keep it in an nn.ModuleList or nn.ModuleDict.",
}


def counting_notes(
    nodes: list[Node],
    slots: list[Slot],
    registered: dict[int, Tensor],
    template_weights: list[tuple[Node, Tensor]],
) -> list[Note]:
    """The notes on a resolved tree. ``registered`` is what ``parameters()`` lists, by id."""
    # Most notes can only be about unusual slots, and most models have none.
    unusual = [slot for slot in slots if not _is_ordinary(slot, registered)]
    reasons = [
        *lazy_notes(unusual),
        *_missed_by_parameters(unusual, registered),
        *_templates(template_weights, registered),
        *tie_notes(nodes),
        *_registered_non_params(unusual, registered),
        *_packed(unusual),
    ]
    ours = sum(slot.count for slot in slots if slot.role == "param")
    theirs = sum(tensor.numel() for tensor in registered.values() if not is_lazy(tensor))
    if ours != theirs and not reasons:
        message = f"parameters() lists {theirs:,} elements; {ours:,} are stored and computed with."
        reasons.append(Note("count-differs", "", message))
    return [*reasons, *_unknown_classes(unusual), *_raw_stores(nodes), *_frozen_scripts(nodes)]


def _is_ordinary(slot: Slot, registered: dict[int, Tensor]) -> bool:
    tensor = slot.tensor
    is_plain = type(tensor) in (nn.Parameter, Tensor) and tensor.layout is torch.strided
    is_listed = slot.role == "buffer" or (slot.role == "param" and id(tensor) in registered)
    return is_plain and is_listed and not slot.encoding


def _by_node(slots: Iterator[Slot]) -> dict[Node, list[Slot]]:
    grouped = defaultdict(list)
    for slot in slots:
        grouped[slot.node].append(slot)
    return grouped


def lazy_notes(slots: list[Slot]) -> Iterator[Note]:
    for node in _by_node(slot for slot in slots if is_lazy(slot.tensor) and not slot.tied_to):
        yield Note(
            "lazy",
            node.path,
            "its weights have no shape yet, so totals are lower bounds. An input resolves it: "
            "pass one, or input_size=.",
        )


def _hiding_place(slot: Slot) -> tuple[Node, str]:
    """The outermost node that hides a weight from parameters(), and its key in ``_CURES``."""
    found = (slot.node, "tensor")
    for node in (slot.node, *slot.node.ancestors()):
        if UNREGISTERED in node.tags:
            kind = node.container.lower()
            is_list = any(word in kind for word in ("list", "tuple", "deque"))
            found = (node, "dict" if "dict" in kind else "list" if is_list else "module")
        elif node.binding and slot.key is not None:
            found = (node, "stack")
    return found


def _missed_by_parameters(slots: list[Slot], registered: dict[int, Tensor]) -> Iterator[Note]:
    missed: dict[tuple[Node, str], int] = defaultdict(int)
    for slot in slots:
        if slot.role != "param" or not slot.count or id(slot.tensor) in registered:
            continue
        if id(view_base(slot.tensor)) in registered and slot.tensor.requires_grad:
            continue
        if slot.packed:
            missed[slot.node, "packed"] += slot.count
        elif slot.key is not None and not is_trained_kind(slot.tensor):
            missed[_hiding_place(slot)[0], "frozen"] += slot.count
        else:
            missed[_hiding_place(slot)] += slot.count
    for (node, way), count in missed.items():
        if way == "packed":
            message = f"{count:,} packed weights count as frozen params; parameters() omits them."
            yield Note("quantized", node.path, message)
        elif way == "frozen":
            message = (
                f"{count:,} weights are kept as plain tensors or buffers. They count as frozen "
                f"params, but parameters() and the optimizer do not see them. {_CURES['stack']}"
            )
            yield Note("unregistered", node.path, message)
        else:
            yield Note("unregistered", node.path, f"{count:,} params {_NOT_SEEN}. {_CURES[way]}")


def _templates(
    template_weights: list[tuple[Node, Tensor]], registered: dict[int, Tensor]
) -> Iterator[Note]:
    listed: dict[Node, int] = defaultdict(int)
    stale: dict[Node, int] = defaultdict(int)
    for node, tensor in template_weights:
        if id(tensor) in registered:
            listed[node] += 0 if is_lazy(tensor) else tensor.numel()
        elif is_trained_kind(tensor) and not (is_blank(tensor) or is_lazy(tensor)) and node.stack:
            stale[node] += tensor.numel()
    for node, count in listed.items():
        message = f"parameters() also lists {count:,} weights of a template. They are not counted"
        store = node.binding and node.binding.store_name
        message += f", and never train: training updates {store}." if store else "."
        yield Note("unused-template", node.path, message)
    for node, count in stale.items():
        store = node.binding.store_name if node.binding else node.name
        yield Note(
            "unused-template",
            node.path,
            f"the module that this stack was built from is only a template: its own {count:,} "
            f"weights are stale, never train and are not counted. Training updates {store}.",
        )


def tie_notes(nodes: list[Node]) -> Iterator[Note]:
    has_params: dict[Node, bool] = {}
    for node in nodes:
        if node.first is not None:
            if node.first not in has_params:
                has_params[node.first] = any(s.role == "param" for s in node.first.all_slots())
            if has_params[node.first]:
                first = node.first.path or "the model itself"
                yield Note("tied", node.path, f"the same module as {first}, and counted there.")
            continue
        if not node.slots:
            continue
        weights = [slot for slot in node.slots if slot.role != "buffer"]
        if tied := [f"{s.name} with {s.tied_to.path}" for s in weights if s.tied_to]:
            yield Note("tied", node.path, f"shares {' and '.join(tied)}; counted once, there.")
        if expanded := [s.name for s in weights if not s.tied_to and _repeats_elements(s)]:
            names = " and ".join(expanded)
            yield Note("tied", node.path, f"{names}: one stored copy serves several; counted once.")


def _repeats_elements(slot: Slot) -> bool:
    tensor = slot.tensor
    if not slot.count or (slot.count == tensor.numel() and all(slot.axes)):
        return False
    if tensor.layout is not torch.strided:
        return False
    copies = prod(stack.size for stack in slot.node.stacks)
    return slot.count < copies * prod(slot.shape or ())


def _registered_non_params(slots: list[Slot], registered: dict[int, Tensor]) -> Iterator[Note]:
    targets = [slot for slot in slots if slot.role == "target" and id(slot.tensor) in registered]
    if targets:
        count = sum(slot.count for slot in targets)
        message = f"parameters() also lists {count:,} target weights, which count as target_params."
        yield Note("target", _hiding_place(targets[0])[0].path, message)
    sparse = (s for s in slots if s.role == "param" and "sparse" in str(s.tensor.layout))
    for node in _by_node(sparse):
        yield Note("sparse", node.path, "only the stored values of a sparse weight are counted.")


def _packed(slots: list[Slot]) -> Iterator[Note]:
    packed = [s for s in slots if s.encoding and s.count and s.encoding.shape != s.tensor.shape]
    if packed:
        count, elements = sum(s.count for s in packed), sum(s.tensor.numel() for s in packed)
        message = (
            f"{count:,} weights are packed into {elements:,} elements, as parameters() counts."
        )
        yield Note("quantized", packed[0].node.path if len(packed) == 1 else "", message)


def _unknown_classes(slots: list[Slot]) -> Iterator[Note]:
    by_class: dict[type, list[Slot]] = defaultdict(list)
    for slot in slots:
        kind = type(slot.tensor)
        if kind is Tensor or kind is nn.Parameter or slot.encoding or is_lazy(slot.tensor):
            continue
        if not (kind.__module__.startswith(("torch.", "tensordict.")) and is_dense(slot.tensor)):
            by_class[kind].append(slot)
    for kind, found in by_class.items():
        yield Note(
            "tensor-subclass",
            found[0].node.path,
            f"{sum(slot.count for slot in found):,} weights are of the tensor subclass "
            f"{kind.__name__}, which vmapinfo does not know. Their count, dtype and bytes are "
            "those that it reports, and may not be those that it stores.",
        )


def _frozen_scripts(nodes: list[Node]) -> Iterator[Note]:
    for node in nodes:
        if isinstance(node.module, torch.jit.ScriptModule) and not hasattr(node.module, "training"):
            message = "freezing turned its weights into constants, which are not counted."
            yield Note("uncounted-weights", node.path, message)


def left_out_notes(left_out: list[tuple[Node, Attribute]]) -> Iterator[Note]:
    for node, item in left_out:
        if any(part.is_unsearched for part in item.walk()):
            why = "is too large to search, so any layers in it are"
        else:
            why = "leads back to the model or is nested deeply, so its other layers are"
        cure = "Register those that belong to the model as child modules."
        yield Note("uncounted-weights", node.path, f"{item.names[-1]} {why} not counted. {cure}")


def _raw_stores(nodes: list[Node]) -> Iterator[Note]:
    for node in nodes:
        if RAW_WEIGHTS in node.tags and any(slot.role == "param" for slot in node.slots):
            yield Note(
                "unmatched-store",
                node.path,
                "no template fits these weights, so they are counted as they are. If they are a "
                "stack, use summarize(template, params=...) or register_resolver.",
            )


def guess_notes(guesses: Iterable[TemplateGuess], settled: SettledGuesses | None) -> Iterator[Note]:
    """Says what was guessed and is still open. ``settled`` is None if there was no run."""
    cure = "An input settles it." if settled is None else "This input did not settle it."
    for guess in {guess.path: guess for guess in guesses}.values():
        if not guess.is_noted or (settled and guess.path in settled):
            continue
        count = sum(tensor.numel() for tensor in guess.own if not is_lazy(tensor))
        if guess.is_template:
            said = f"presumed to be only a template, so its own {count:,} weights are not counted."
        else:
            said = (
                "stacked weights beside it fit it, but it was rejected as their template, as no "
                f"code was seen to swap them in. Its own {count:,} weights are counted."
            )
        yield Note("ambiguous-stack", guess.path, f"{said} {cure}")
