"""Compares stored tensors by name, which is all that a checkpoint allows."""

from __future__ import annotations

from collections.abc import Iterator

from vmapinfo.compare.aspects import Aspect, differing
from vmapinfo.compare.result import Change
from vmapinfo.layer import ALL_MEMBERS, Layer, Weight, join_path
from vmapinfo.render.words import shape_text
from vmapinfo.summary import Summary


def weight_changes(old: Summary, new: Summary) -> Iterator[Change]:
    """Stored tensors by name, whichever way a checkpoint's stacks were read."""
    before, after = _stored_tensors(old.root), _stored_tensors(new.root)
    for key in {**before, **after}:
        path, weight, shape = after.get(key) or before[key]
        if key in before and key in after:
            _, earlier, earlier_shape = before[key]
            aspects = [
                Aspect("shape", earlier_shape, shape),
                Aspect("dtype", earlier.dtype, weight.dtype),
            ]
            if details := differing(aspects):
                yield Change(path, "changed", details)
            continue
        # A file lacks non-persistent buffers, repeats ties, and has scalars that a run has added.
        in_a_file = (new if key in after else old).from_checkpoint
        if not weight.tied_to and (weight.role != "buffer" or (in_a_file and weight.shape)):
            details = (("weight", weight.dtype + shape),)
            yield Change(path, "added" if key in after else "removed", details)


def _stored_tensors(root: Layer) -> dict[str, tuple[str, Weight, str]]:
    found = {}
    for layer in root.walk():
        lead = [stack.size for stack in layer.stacks if stack.shared_by is None]
        for weight in layer.weights:
            path = join_path(layer.path, weight.name)
            names = [
                "agent_networks" if n == "params" else n
                for n in path.split(".")
                if n != ALL_MEMBERS
            ]
            shape = "?" if weight.shape is None else shape_text((*lead, *weight.shape))
            found[".".join(names)] = (path, weight, shape)
    return found
