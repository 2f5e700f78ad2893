"""Turns the live nominal tree, and what a run recorded, into frozen layers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from vmapinfo.layer import NOT_RUN, Layer, Stats, Weight
from vmapinfo.resolve import describe
from vmapinfo.resolve.node import Node, Slot
from vmapinfo.trace.calls import Record

_NO_CALLS = Record()


def freeze(
    node: Node,
    records: Mapping[str, Record] | None,
    idle: Collection[str],
    stats: Mapping[str, Stats],
) -> Layer:
    children = tuple([freeze(child, records, idle, stats) for child in node.children])
    details: dict[str, Any] = {"type": node.container, "is_list": bool(node.stack)}
    if (module := node.module) is not None and not node.container:
        details = {
            "type": describe.type_name(module),
            "config": describe.config(module),
            "kernel_size": describe.kernel_size(module),
            "is_list": describe.prints_as_list(module),
        }
        if not details["config"]:
            details["settings"] = describe.settings(module)
        in_keys, out_keys = describe.tensordict_keys(module)
        if in_keys or out_keys:
            details["in_keys"] = tuple(map(describe.key_text, in_keys))
            details["out_keys"] = tuple(map(describe.key_text, out_keys))
        if module._modules:
            details["none_children"] = describe.none_children(module)
    if records is not None:
        record = records.get(node.path, _NO_CALLS)
        shown = children[0] if node.stack else record
        details["input_shapes"], details["output_shapes"] = shown.input_shapes, shown.output_shapes
        details["calls"] = shown.calls
        details["own_macs"], details["uncounted_ops"] = record.macs, record.uncounted
    return Layer(
        node.name,
        node.path,
        weights=tuple([_weight(slot, stats) for slot in node.slots]),
        children=children,
        stack=node.stack,
        stacks=node.stacks,
        tags=(*node.tags, NOT_RUN) if node.path in idle else node.tags,
        same_as=None if node.first is None else node.first.path,
        **details,
    )


def _weight(slot: Slot, stats: Mapping[str, Stats]) -> Weight:
    return Weight(
        slot.name,
        slot.shape,
        str(slot.tensor.dtype).removeprefix("torch."),
        slot.trainable,
        slot.role,
        slot.count,
        slot.nbytes,
        slot.stored,
        None if slot.tied_to is None else slot.tied_to.path,
        stats.get(slot.path) if stats else None,
    )
