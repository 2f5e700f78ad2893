"""Finds the members whose values changed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from vmapinfo.compare.result import Change
from vmapinfo.layer import Layer
from vmapinfo.paths import member_path
from vmapinfo.render.standouts import sizes_of


def value_changes(old: Layer, new: Layer) -> Iterator[Change]:
    before = {(w.name, w.shape, w.dtype): w.stats for w in old.weights}
    changed = defaultdict(list)
    for weight in new.weights if sizes_of(old) == sizes_of(new) else ():
        if weight.stats and (earlier := before.get((weight.name, weight.shape, weight.dtype))):
            for position, checksum in enumerate(weight.stats.checksum):
                if checksum != earlier.checksum[position]:
                    changed[position].append(weight.name)
    for position in sorted(changed):
        path = member_path(new.path, sizes_of(new), position)
        yield Change(path, "changed", (("values", f"of {', '.join(changed[position])}"),))
