"""Compares two models layer by layer."""

from __future__ import annotations

from collections.abc import Iterator

from vmapinfo.compare.align import pair_up
from vmapinfo.compare.aspects import Aspect, dependent_aspects, differing, is_repeat, layer_aspects
from vmapinfo.compare.result import Change
from vmapinfo.compare.values import value_changes
from vmapinfo.layer import Layer
from vmapinfo.render.rows import innermost
from vmapinfo.render.words import count_text, stack_text


class LayerComparison:
    """Walks two trees side by side. Layers of one kind, which look alike, share a number."""

    def __init__(self) -> None:
        self._kinds: dict[object, int] = {}
        self._kind_of: dict[int, int] = {}

    def _kind(self, layer: Layer) -> int:
        if id(layer) not in self._kind_of:
            weights = tuple((w.name, w.shape) for w in layer.weights)
            key = (
                layer.type,
                layer.config,
                layer.in_keys,
                weights,
                tuple(map(self._kind, layer.children)),
            )
            self._kind_of[id(layer)] = self._kinds.setdefault(key, len(self._kinds))
        return self._kind_of[id(layer)]

    def changes(self, old: Layer, new: Layer) -> list[Change]:
        found = list(self._changes(old, new, closely=False))
        # One structural change moves later paths and shapes, so those are compared only without.
        structural = any(aspect != "values" for change in found for aspect, _ in change.details)
        return found if structural else list(self._changes(old, new, closely=True))

    def _changes(self, old: Layer, new: Layer, closely: bool) -> Iterator[Change]:
        aspects = [*layer_aspects(old, new), *(dependent_aspects(old, new) if closely else ())]
        skips_children = is_repeat(old) != is_repeat(new) and bool(old.children or new.children)
        if skips_children:
            was, now = ("a repeat" if is_repeat(side) else "separate" for side in (old, new))
            aspects.append(Aspect("sharing", was, now))
        if details := differing(aspects):
            yield Change(new.path, "changed", details)
        yield from value_changes(old, new)
        for one, other in () if skips_children else pair_up(old.children, new.children, self._kind):
            if one and other:
                yield from self._changes(one, other, closely)
            elif layer := one or other:
                yield Change(
                    layer.path, "removed" if one else "added", (("layer", _describe(layer)),)
                )


def _describe(layer: Layer) -> str:
    shown = innermost(layer)
    text = stack_text(shown.stacks, shown.type) if layer.stack else f"{layer.type}({layer.config})"
    count = count_text(layer.params, layer.lazy)
    return f"{text}, {count} params" if count else text
