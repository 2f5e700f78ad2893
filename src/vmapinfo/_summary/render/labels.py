"""Words a row's label. One that lacks room gives up details, and then takes more lines."""

from __future__ import annotations

import functools
import re

from vmapinfo._base.words import arguments, keys_text, plural, printable
from vmapinfo._summary.member_names import stacks_text
from vmapinfo._summary.render.grid import GAP, Line, clip, short_path, width_of, wrap
from vmapinfo._summary.render.rows import SAME_AS, TIED_TO, Row

# Its lines, each with its width.
Label = list[tuple[Line, int]]

SHORTEST_LINE, _DEEP_ROOM = 20, 14
GUIDE = "│ "  # before the later lines of a row that has children
_LONGEST_WORD, _LONGEST_USUAL_WORD, _ROOM_FOR_KEYS = 80, 50, 48
_UNLIMITED = 10**9
_TYPES_LISTED, _MOST_KEYS = 4, 20
_KEY_GROUP = re.compile(r"[^ ]*\.")

_OBVIOUS_NAME = re.compile(r"^(?:in[12]?|out)_(?:features|channels)=")
_SQUARE = re.compile(r"=\((\d+)(?:, \1)*,?\)$")
_KERNEL = re.compile(r"kernel_size=\((\d+(?:, \d+)+)\)")
_DEFAULTS = {
    "": "bias=True inplace=False padding=0 dilation=1 ceil_mode=False approximate='none'",
    "Conv": "stride=1",
    "Norm": "eps=1e-05 momentum=0.1 elementwise_affine=True",
    "BatchNorm": "affine=True track_running_stats=True",
    "GroupNorm": "affine=True",
    "InstanceNorm": "affine=False track_running_stats=False",
    "ELU": "alpha=1.0",
    "LeakyReLU": "negative_slope=0.01",
    "Flatten": "start_dim=1 end_dim=-1",
}
_SIZE = re.compile(
    r"[^=]*$|\w*(?:size|features|channels|dim|layers|heads|embeddings|groups)=|n[fx]="
)
_DETAIL = re.compile(r"(?:bias|eps|inplace|momentum|padding)=")
_LONE_SIZE = re.compile(r"^\((\d+),\)")
_MOST_ARGUMENTS = 40
_MOST_FUNCTIONS = 6
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg", "cat", "stack", "to", "linear"})


class _Flow:
    """Sets the parts of a label one after another. One that does not fit starts a new line."""

    def __init__(self, room: int) -> None:
        self.lines: list[Line] = [[]]
        self.widths = [0]
        self.left = max(room, _DEEP_ROOM)
        self.span = self.left - len(GUIDE)  # the room of each later line

    def room_after(self, joint: str) -> int:
        return self.left - len(joint) if self.lines[-1] else self.left

    def add(self, joint: str, text: str, style: str) -> None:
        if not text:
            return
        joined = joint + text if self.lines[-1] else text
        if width_of(joined) <= self.left:
            self.put(joined, style)
            return
        for part in wrap(text, self.span, len(text)):
            if self.lines[-1]:
                self.lines.append([])
                self.widths.append(0)
                self.left = self.span
            self.put(part, style)

    def add_config(self, row: Row, config: str) -> None:
        """Options give way. The sizes are worth a line."""
        if not config:
            return
        if not row.type:  # a file's weights, the largest first
            joint, short = " × " if row.what else " ", shorten_config("", config, self.span)
            self.add(joint, shorten_config("", config, self.room_after(joint)) or short, "config")
            return
        short = shorten_config(row.type, config, self.left - 2, keep_sizes=True)
        if width_of(short) + 2 > self.left:
            short = shorten_config(row.type, config, self.span - 2)
        self.add("", short and f"({short})", "config")

    def add_keys(self, row: Row, joint: str) -> None:
        """What a network reads is worth another line. The last of a loss's results are not."""
        line = max(self.span, _ROOM_FOR_KEYS)
        keys = _fewer_keys(row, line if row.in_keys else self.left - 1)
        if width_of(keys) > line:
            keys = clip(_KEY_GROUP.sub("", keys), _LONGEST_WORD)
        self.add(joint, keys, "keys")

    def put(self, text: str, style: str) -> None:
        self.lines[-1].append((text, style))
        width = width_of(text)
        self.left -= width
        self.widths[-1] += width

    def label(self) -> Label:
        return list(zip(self.lines, self.widths, strict=True))


def full_label(row: Row, room: int) -> Label:
    """The lines of a label in the full table."""
    flow = _Flow(room)
    if row.name:  # never broken, since it is part of a path
        flow.put(_name(row.name, bool(row.what or row.config)), "name")
    flow.add(" ", row.what, "stack" if row.stacks else "type")
    if row.config and not row.type:
        flow.add(" × " if row.what else " ", row.config, "config")
    elif not (row.stacks and row.stacks[-1].shared_by):
        flow.add_config(row, row.config)
    flow.add(" ", f"({', '.join(row.tags)})" if row.tags else "", "tag")
    flow.add(GAP, row.keys, "keys")
    if row.functions:
        flow.add(" ", functions_text(row, flow.span), "config")
    return flow.label()


def functions_text(row: Row, room: int = _UNLIMITED) -> str:
    """As many of its functions as fit. Arithmetic goes first: an activation tells more."""
    names = row.functions
    kept: list[str] = []
    text = ""
    for name in sorted(names, key=_ARITHMETIC.__contains__):
        listed = [other for other in names if other == name or other in kept]
        longer = f"with {', '.join(listed)}{', …' if len(listed) < len(names) else ''}"
        if width_of(longer) <= room and len(listed) <= _MOST_FUNCTIONS:
            kept, text = listed, longer
    return text


def with_functions(label: Label, row: Row, room: int) -> Label:
    """In the overview, functions get only the room that the label's last line has left."""
    line, used = label[-1]
    left = room - used - (len(GUIDE) if len(label) > 1 else 0)
    if text := functions_text(row, left - 1):
        return [*label[:-1], ([*line, (f" {text}", "config")], used + 1 + width_of(text))]
    return label


def _name(name: str, has_more: bool) -> str:
    return f"{name}:" if name and has_more else name


def one_line_label(row: Row) -> tuple[Line, int]:
    """A row's label in the overview where there is room for all of it, and its width."""
    has_more = row.in_keys or row.out_keys or row.distribution or row.stacks_inside
    if has_more or (row.stacks and row.config) or not 0 < len(row.type) <= _LONGEST_WORD:
        return _overview_flow(row, _UNLIMITED).label()[0]
    style = "stack" if row.stacks else "type"
    return _usual_label(row.name, row.what, style, row.type, row.config, row.tags)


@functools.lru_cache(maxsize=1024)
def _usual_label(
    name: str, what: str, style: str, type_name: str, config: str, tags: tuple[str, ...]
) -> tuple[Line, int]:
    """Most rows are just this, and so are quick."""
    config = essential_config(type_name, config)
    line = [(name and f"{name}: ", "name"), (what, style), (config and f"({config})", "config")]
    line += [(f", {tag.removesuffix('.weight')}", "tag") for tag in tags]
    return line, width_of("".join([text for text, _ in line]))


def overview_label(row: Row, room: int) -> Label:
    """Its name, type, sizes and stacks wrap, and are not cut. A closed row says what it holds."""
    flow = _overview_flow(row, room)
    if row.is_closed and not row.stacks_inside:
        fitting = (text for text in _contents(row) if width_of(text) <= flow.room_after(", "))
        flow.add(", ", next(fitting, ""), "config")
    return flow.label()


def needed_room(row: Row) -> int:
    """The room for its name, type, sizes and first keys on one line."""
    config = shorten_config(row.type, essential_config(row.type, row.config), 0, keep_sizes=True)
    parts = [_name(row.name, True), _what(row) + row.bracketed(config), _fewer_keys(row, 0)]
    return width_of(" ".join(filter(None, parts)))


def least_room(row: Row) -> int:
    """The room in which neither its name nor its type is broken; 0 for absurdly long ones."""
    words = [*f"{row.name}:".split(), *(_what(row) and row.type).split()]
    least = len(GUIDE) + max(map(width_of, words))
    return least if least <= _LONGEST_USUAL_WORD else 0


def _what(row: Row) -> str:
    if row.keys_replace_type:
        return ""
    if len(row.type) > _LONGEST_WORD:
        return " ".join(clip(word, _LONGEST_WORD) for word in row.what.split(" "))
    return row.what


def _overview_flow(row: Row, room: int) -> _Flow:
    flow, what, config = _Flow(room), _what(row), essential_config(row.type, row.config)
    name = " … ".join([short_path(end, _LONGEST_WORD) for end in row.name.split(" … ")])
    flow.add("", _name(name, bool(what or config or row.keys)), "name")
    own, shared, sharers = what.partition(" shared by ") if row.stacks else (what, "", "")
    flow.add(" ", own, "stack" if row.stacks else "type")
    flow.add_config(row, config)
    flow.add(" ", shared.lstrip() + sharers, "stack")
    if row.in_keys and what:
        flow.add_keys(row, GAP if row.name else ": ")
    elif row.in_keys or row.out_keys:
        flow.add_keys(row, " ")
    if row.distribution:
        flow.add(" ", f"({clip(row.distribution, _LONGEST_WORD)})", "type")
    if row.stacks_inside:
        flow.add(", ", f"with {stacks_text(row.stacks_inside)}", "stack")
    for tag in row.tags:
        flow.add(", ", _short_tag(tag.removesuffix(".weight")), "tag")
    return flow


def _fewer_keys(row: Row, room: int) -> str:
    """Leaves out the last keys until the rest fit, or one of each side is left."""
    text, ins, outs = row.keys, list(row.in_keys[:_MOST_KEYS]), list(row.out_keys[:_MOST_KEYS])
    while width_of(text) > room and (len(ins) > 1 or len(outs) > 1):
        (ins if len(ins) >= len(outs) else outs).pop()
        text = keys_text(
            [*ins, "…"] if len(ins) < len(row.in_keys) else ins,
            [*outs, "…"] if len(outs) < len(row.out_keys) else outs,
        )
    return text


def _short_tag(tag: str) -> str:
    for start in (SAME_AS, TIED_TO):
        if tag.startswith(start):
            return start + short_path(tag.removeprefix(start), _LONGEST_WORD)
    return clip(tag, _LONGEST_WORD)


def _contents(row: Row) -> list[str]:
    """Ways to say what a closed row holds, the fullest first."""
    if row.layer is None or not row.layer.children:
        return []
    children = row.layer.children
    count = plural(sum(1 for _ in row.layer.walk()) - 1, "layers")
    if row.type == "Sequential" and len(children) <= _TYPES_LISTED:
        return [printable(" + ".join(child.type for child in children)), count, "…"]
    return [count, "…"]


@functools.lru_cache(maxsize=1024)
def essential_config(type_name: str, config: str) -> str:
    """The overview's config: brief, and without options that the figures imply or ignore."""
    kept = [part for part in arguments(_brief_config(type_name, config)) if not _DETAIL.match(part)]
    return _LONE_SIZE.sub(r"\1", ", ".join(kept))


@functools.lru_cache(maxsize=1024)
def shorten_config(type_name: str, config: str, room: int, keep_sizes: bool = False) -> str:
    """Drops defaults, then options from the end, and then sizes, until the rest fits."""
    if width_of(config) <= room:
        return config
    text = _brief_config(type_name, config)
    kept = arguments(text)[:_MOST_ARGUMENTS]
    while kept and width_of(text) > room:
        options = [at for at, argument in enumerate(kept) if not _SIZE.match(argument)]
        if keep_sizes and not options and len(kept) <= 4:
            break
        # Stride changes the output's size, so it is the last option to go.
        del kept[max(options, key=lambda at: ("stride" not in kept[at], at), default=-1)]
        text = ", ".join([*kept, "…"])
    return text if kept else ""


@functools.lru_cache(maxsize=1024)
def _brief_config(type_name: str, config: str) -> str:
    """The same facts in fewer letters: ``64, 128, 3×3, stride=2``."""
    defaults = " ".join(text for kind, text in _DEFAULTS.items() if kind in type_name).split()
    kept = []
    for argument in arguments(config[: 50 * _MOST_ARGUMENTS]):
        kernel = _KERNEL.fullmatch(argument)
        short = kernel[1].replace(", ", "×") if kernel else _SQUARE.sub(r"=\1", argument)
        if short not in defaults:
            kept.append(_OBVIOUS_NAME.sub("", short))
    return ", ".join(kept)
