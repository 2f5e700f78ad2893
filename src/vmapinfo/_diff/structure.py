"""Compares two models layer by layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest

from vmapinfo._base.words import count_text, keys_text, plural, shape_text
from vmapinfo._diff.changes import (
    Aspect,
    Change,
    PlacedWeight,
    WeightPair,
    differing,
    prefix_changes,
)
from vmapinfo._diff.options import option_aspects, order_aspects
from vmapinfo._diff.wiring import WiringComparison
from vmapinfo._summary.layer import (
    CENTRALIZED,
    DECENTRALIZED,
    TARGET,
    UNREGISTERED,
    Layer,
    Weight,
    innermost,
    sizes_of,
)
from vmapinfo._summary.member_names import stack_text

LayerPair = tuple[Layer | None, Layer | None]

_WRAPPERS = (
    "DataParallel",
    "DistributedDataParallel",
    "OptimizedModule",
    "FullyShardedDataParallel",
    "CheckpointWrapper",
)
_STRUCTURAL_TAGS = (CENTRALIZED, DECENTRALIZED, TARGET, UNREGISTERED)
_MAX_CELLS = 250_000  # of the edit-distance table; beyond that, children pair by position
_GAP, _SAME_TYPE, _OTHER_TYPE = 4, 3, 6  # the costs of adding or removing, and of changing, a layer


def compare_layers(
    old: Layer, new: Layer, wiring: WiringComparison
) -> tuple[list[Change], list[WeightPair]]:
    """The differences, and the weights that both sides have."""
    trees = _Alignment()
    trees.align(old, new)
    changes = [*prefix_changes(trees.prefixes), *_changes(trees.pairs, _layer_aspects)]
    changes += _wiring_changes(trees.pairs, changes, wiring)
    # One structural change shifts later paths and shapes, so they count only if there is none.
    changes = changes or list(_changes(trees.pairs, _dependent_aspects))
    return changes, list(_common_weights(trees.pairs))


class _Alignment:
    """Walks two trees side by side. It collects pairs of layers, and their wrappers' names."""

    def __init__(self) -> None:
        self.pairs: list[LayerPair] = []
        self.prefixes: list[tuple[list[str], list[str]]] = []
        self._kinds: dict[object, int] = {}
        self._kind_of: dict[int, int] = {}

    def align(self, old: Layer | None, new: Layer | None) -> None:
        if old and new and old.type != new.type:
            (old, was_in), (new, is_in) = _unwrapped(old), _unwrapped(new)
            self.prefixes.append((was_in, is_in))
        self.pairs.append((old, new))
        if old and new and _is_repeat(old) == _is_repeat(new):
            for one, other in _pair_up(old.children, new.children, self._kind):
                self.align(one, other)

    def _kind(self, layer: Layer) -> int:
        """A number that layers share if they, and all below them, look alike."""
        layer = _unwrapped(layer)[0]
        if id(layer) not in self._kind_of:
            weights = tuple((w.name, w.shape) for w in layer.weights)
            children = tuple(map(self._kind, layer.children))
            key = (layer.type, layer.config, layer.in_keys, weights, children)
            self._kind_of[id(layer)] = self._kinds.setdefault(key, len(self._kinds))
        return self._kind_of[id(layer)]


def _changes(
    pairs: list[LayerPair], aspects: Callable[[Layer, Layer], Iterator[Aspect]]
) -> Iterator[Change]:
    for old, new in pairs:
        if old and new:
            if details := differing(aspects(old, new)):
                yield Change(new.path, "changed", details)
        elif layer := old or new:
            yield Change(layer.path, "removed" if old else "added", (("layer", _describe(layer)),))


def _wiring_changes(
    pairs: list[LayerPair], changes: list[Change], wiring: WiringComparison
) -> list[Change]:
    """A layer that was added, removed or resized explains how the forwards around it differ."""
    explained: set[str] = set()
    for change in changes:
        if any(aspect in ("layer", "type", "shape", "copies") for aspect, _ in change.details):
            names = change.path.split(".")
            explained.update(".".join(names[:count]) for count in range(len(names) + 1))
    both = ((old, new) for old, new in pairs if old and new and new.path not in explained)
    found = ((new.path, wiring.change(old, new)) for old, new in both)
    return [Change(path, "changed", (("wiring", how),)) for path, how in found if how]


def _common_weights(pairs: list[LayerPair]) -> Iterator[WeightPair]:
    for old, new in pairs:
        if old and new and sizes_of(old) == sizes_of(new):
            before = {(w.name, w.shape): w for w in old.weights}
            for weight in new.weights:
                if earlier := before.get((weight.name, weight.shape)):
                    yield WeightPair(PlacedWeight(old, earlier), PlacedWeight(new, weight))


def _describe(layer: Layer) -> str:
    shown = innermost(layer)
    text = stack_text(shown.stacks, shown.type) if layer.stack else f"{layer.type}({layer.config})"
    count = count_text(layer.params, not layer.params_exact)
    return f"{text}, {count} params" if count else text


def _unwrapped(layer: Layer) -> tuple[Layer, list[str]]:
    """The layer inside any wrappers, and the names that they add to its paths."""
    names = []
    while layer.type in _WRAPPERS and len(layer.children) == 1:
        layer = layer.children[0]
        names.append(layer.name)
    return layer, names


def _pair_up(
    old: Sequence[Layer], new: Sequence[Layer], kind: Callable[[Layer], object]
) -> Iterator[LayerPair]:
    """Pairs two layers' children, so that one inserted layer is one difference.

    Named layers pair by name. Numbered ones pair by likeness, since their numbers shift.
    """
    if not all(layer.name.isdecimal() for layer in (*old, *new)):
        by_name = {layer.name: layer for layer in new}
        yield from ((layer, by_name.pop(layer.name, None)) for layer in old)
        yield from ((None, layer) for layer in by_name.values())
        return
    shortest = min(len(old), len(new))
    head = tail = 0
    while head < shortest and kind(old[head]) == kind(new[head]):
        head += 1
    while head + tail < shortest and kind(old[-1 - tail]) == kind(new[-1 - tail]):
        tail += 1
    yield from zip(old[:head], new[:head], strict=True)
    yield from _fewest_edits(old[head : len(old) - tail], new[head : len(new) - tail], kind)
    yield from zip(old[len(old) - tail :], new[len(new) - tail :], strict=True)


def _fewest_edits(
    old: Sequence[Layer], new: Sequence[Layer], kind: Callable[[Layer], object]
) -> Iterator[LayerPair]:
    """The pairing with the fewest edits. difflib prefers long matches, which can mean more."""
    if len(old) * len(new) > _MAX_CELLS:
        yield from zip_longest(old, new)
        return

    def paired(i: int, j: int) -> int:
        edit = _SAME_TYPE if old[i].type == new[j].type else _OTHER_TYPE
        return rest[i + 1][j + 1] + (0 if kind(old[i]) == kind(new[j]) else edit)

    # rest[i][j] is the cost of pairing old[i:] with new[j:].
    rest = [
        [_GAP * (len(old) - i + len(new) - j) for j in range(len(new) + 1)]
        for i in range(len(old) + 1)
    ]
    for i in reversed(range(len(old))):
        for j in reversed(range(len(new))):
            rest[i][j] = min(paired(i, j), _GAP + rest[i + 1][j], _GAP + rest[i][j + 1])
    i = j = 0
    while i < len(old) or j < len(new):
        if i < len(old) and j < len(new) and rest[i][j] == paired(i, j):
            yield old[i], new[j]
            i, j = i + 1, j + 1
        elif i < len(old) and rest[i][j] == _GAP + rest[i + 1][j]:
            yield old[i], None
            i += 1
        else:
            yield None, new[j]
            j += 1


def _layer_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    yield Aspect("type", old.type, new.type)
    yield Aspect("config", _tags(old), _tags(new))
    yield Aspect("keys", _keys(old), _keys(new))
    yield Aspect("copies", _copies(old), _copies(new))
    yield Aspect("sharing", _sharing(old), _sharing(new))
    if old.type == new.type:
        yield from _config_aspects(old, new)
        yield from _weight_aspects(old, new)
    if old.children or new.children:
        was, now = ("a repeat" if _is_repeat(side) else "separate" for side in (old, new))
        yield Aspect("sharing", was, now)


def _config_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    if not _only_one_prints_its_bias(old, new):
        yield Aspect("config", old.config, new.config, is_arguments=True)
    yield Aspect("config", ", ".join(old.settings), ", ".join(new.settings), is_arguments=True)
    yield from option_aspects(old, new)
    yield from order_aspects(old, new)


def _only_one_prints_its_bias(old: Layer, new: Layer) -> bool:
    """Newer versions of torch say in a norm's repr what its weights show anyway."""
    shorter, longer = sorted((old.config, new.config), key=len)
    if shorter == longer or [w.name for w in old.weights] != [w.name for w in new.weights]:
        return False
    has_bias = any(weight.name == "bias" for weight in new.weights)
    return "Norm" in new.type and longer.replace(f", bias={has_bias}", "") == shorter


def _weight_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    before, after = ({weight.name: weight for weight in side.weights} for side in (old, new))
    for name in before | after:
        one, other = before.get(name), after.get(name)
        yield Aspect("shape", _shape(one), _shape(other), name)
        if one and other:
            yield Aspect("dtype", one.dtype, other.dtype)
            yield Aspect("trainability", _trainability(one), _trainability(other), name)


def _dependent_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    """The aspects that a change elsewhere affects too: other layers' paths, and traced figures."""
    yield Aspect("sharing", _partners(old), _partners(new))
    if _is_repeat(old) and _is_repeat(new):
        yield Aspect("sharing", f"as {old.same_as}", f"as {new.same_as}")
    if old.macs is not None and new.macs is not None:
        yield Aspect("output", _outputs(old), _outputs(new))
        yield Aspect("macs", f"{old.own_macs:,}", f"{new.own_macs:,}")


def _is_repeat(layer: Layer) -> bool:
    return layer.same_as is not None and not layer.children


def _tags(layer: Layer) -> str:
    return ", ".join(tag for tag in layer.tags if tag in _STRUCTURAL_TAGS) or "plain"


def _keys(layer: Layer) -> str:
    return f"[{keys_text(layer.in_keys, layer.out_keys)}]"


def _copies(layer: Layer) -> str:
    return str(layer.stack.size if layer.stack else 1)


def _shape(weight: Weight | None) -> str:
    return "none" if weight is None else "?" if weight.shape is None else shape_text(weight.shape)


def _trainability(weight: Weight) -> str:
    return "trainable" if weight.trainable else "frozen" if weight.role == "param" else weight.role


def _outputs(layer: Layer) -> str:
    return ", ".join(map(shape_text, layer.output_shapes)) or "none"


def _sharing(layer: Layer) -> str:
    if layer.stack and layer.stack.shared_by:
        return f"shared by {plural(layer.stack.shared_by, layer.stack.noun)}"
    tied = [w.name for w in layer.weights if w.tied_to and w.role != "buffer"]
    tied += [
        w.name
        for w in layer.weights
        if any(n < s.size for n, s in zip(w.stored, layer.stacks, strict=True))
    ]
    return f"tied ({', '.join(tied)})" if tied else "separate"


def _partners(layer: Layer) -> str:
    tied = [w.tied_to for w in layer.weights if w.tied_to and w.role != "buffer"]
    return f"with {', '.join(tied)}"
