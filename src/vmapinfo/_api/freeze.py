"""Turns the live nominal tree, and what a run recorded, into frozen layers."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from vmapinfo._resolve import describe
from vmapinfo._resolve.options import behaviour
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import NOT_RUN, Layer, Stack, Stats, Weight
from vmapinfo._trace import Trace
from vmapinfo._trace.records import Record

_NO_CALLS = Record()
# Repeated layers have equal weights, and a frozen dataclass is slow to make.
_shared_weight = lru_cache(maxsize=256)(Weight)


class Measurements(NamedTuple):
    """What is known beyond the tree. The mappings go by the path of a weight."""

    run: Trace | None = None
    stats: Mapping[str, Stats] = {}
    batched: Mapping[str, tuple[Stack, int]] = {}  # with the dimension that it lies along
    batched_stats: Mapping[str, Stats] = {}
    times: Mapping[str, int] | None = None  # in nanoseconds, and by the path of a layer
    backward_times: Mapping[str, int] | None = None


def freeze(node: Node, found: Measurements) -> Layer:
    """The layer for a node, with all below it."""
    run = found.run
    children = tuple([freeze(child, found) for child in node.children])
    details: dict[str, Any] = {"type": node.container, "is_list": bool(node.stack)}
    if (module := node.module) is not None and not node.container:
        details = {
            "type": describe.type_name(module),
            "config": (config := describe.config(module)),
            "behaviour": behaviour(module, config),
            "kernel_size": describe.kernel_size(module),
            "is_list": describe.prints_as_list(module),
        }
        if not config:
            details["settings"] = describe.settings(module)
        in_keys, out_keys = describe.tensordict_keys(module)
        if in_keys or out_keys:
            details["in_keys"] = tuple(map(describe.key_text, in_keys))
            details["out_keys"] = tuple(map(describe.key_text, out_keys))
        if module._modules:
            details["none_children"] = describe.none_children(module)
    if run is not None:
        record = run.records.get(node.path, _NO_CALLS)
        shown = children[0] if node.stack else record
        details["input_shapes"], details["output_shapes"] = shown.input_shapes, shown.output_shapes
        details["calls"], details["result_keys"] = shown.calls, record.result_keys
        details["own_macs"], details["uncounted_ops"] = record.macs, record.uncounted
        details["wiring"] = record.wiring
        details["order"] = record.order if record.calls else _first_order(children)
        if found.times is not None:
            details["own_nanoseconds"] = found.times.get(node.path, 0)
        if found.backward_times is not None:
            details["own_backward_nanoseconds"] = found.backward_times.get(node.path, 0)
        if run.is_training:
            details["own_backward_macs"] = record.backward_macs
            details["uncounted_backward_ops"] = record.uncounted_backward
            details["own_saved_bytes"] = record.saved_bytes
    return Layer(
        node.name,
        node.path,
        weights=tuple([_weight(slot, found) for slot in node.slots]),
        children=children,
        stack=node.stack,
        stacks=node.stacks,
        tags=(*node.tags, NOT_RUN) if run and node.path in run.idle else node.tags,
        same_as=None if node.first is None else node.first.path,
        **details,
    )


def _first_order(children: tuple[Layer, ...]) -> int | None:
    """A container is never called, and takes its turn with the first layer in it."""
    return min([child.order for child in children if child.order is not None], default=None)


def _weight(slot: Slot, found: Measurements) -> Weight:
    path = slot.path if found.stats or found.batched else ""
    batched, batched_dim = found.batched.get(path, (None, 0))
    return (Weight if found.stats else _shared_weight)(
        slot.name,
        slot.shape,
        slot.dtype,
        slot.trainable,
        slot.role,
        slot.count,
        slot.nbytes,
        slot.stored,
        None if slot.tied_to is None else slot.tied_to.path,
        found.stats.get(path),
        batched,
        found.batched_stats.get(path),
        batched_dim,
    )
