"""The result of ``compare_members`` as HTML: its rows, and heat maps of distances and layers."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from vmapinfo._base.words import index_text, printable
from vmapinfo._summary.comparison import Matrix, TeamComparison
from vmapinfo._summary.layer import Note
from vmapinfo._summary.render.footer import note_lines
from vmapinfo._summary.render.html import template
from vmapinfo._summary.render.teams import (
    HEADERS,
    MORE_NOTES,
    SHARES,
    columns_of,
    figure_text,
    footer,
    heading,
    member_rows,
    name_of,
)

T = TypeVar("T")

_MAX_CELLS_ACROSS = 12  # beyond this, a map is a picture without numbers
_MAX_PIXELS_ACROSS = 400
_MOST, _HEADROOM = 0.95, 2
# Translucent, so that the page's own text colour stays legible on any theme. A cell's shade is its
# position here; the last two mark a cell that a note is about, and a value that is not finite.
_STEPS = 32
_WARNING, _BROKEN = _STEPS + 1, _STEPS + 2
_PALETTE = [
    *((66, 133, 244, 12 + 160 * step // _STEPS) for step in range(_STEPS + 1)),
    (245, 158, 11, 160),
    (239, 68, 68, 170),
]


class HeatMap(NamedTuple):
    """Values with a column for each member, and the shade of each."""

    title: str
    scale: str
    figure: str
    rows: Sequence[str]
    values: Matrix
    shades: list[bytearray]
    is_square: bool

    @property
    def has_cells(self) -> bool:
        return len(self.values[0]) <= _MAX_CELLS_ACROSS

    def cells(self, row: int) -> Iterator[tuple[str, str]]:
        """Each cell's colour and text."""
        for shade, value in zip(self.shades[row], self.values[row], strict=True):
            yield _colour(shade), figure_text(self.figure, value)

    def picture(self) -> str:
        """Where members must share a pixel, it takes their strongest shade, so no mark is lost."""
        each = math.ceil(len(self.shades[0]) / _MAX_PIXELS_ACROSS)
        rows = [bytes(map(max, _runs(row, each))) for row in self.shades]
        if self.is_square:
            rows = [bytes(map(max, zip(*run, strict=True))) for run in _runs(rows, each)]
        return f"data:image/png;base64,{base64.b64encode(_png(rows)).decode()}"


def _runs(values: Sequence[T], length: int) -> Iterator[Sequence[T]]:
    return (values[at : at + length] for at in range(0, len(values), length))


def _colour(shade: int) -> str:
    red, green, blue, alpha = _PALETTE[shade]
    return f"rgba({red}, {green}, {blue}, {alpha / 255:.2f})"


def _png(rows: list[bytes]) -> bytes:
    """An 8-bit palette image. It takes less code than an imaging library would take to install."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes(value for colour in _PALETTE for value in colour[:3]),
        b"tRNS": bytes(colour[3] for colour in _PALETTE),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks.items()
    )


def _full_scale(rows: Matrix) -> float:
    """The largest value. A picture caps it, so that an outlier shows but pales no others."""
    values = sorted(value for row in rows for value in row if math.isfinite(value)) or [0.0]
    is_picture = len(rows[0]) > _MAX_CELLS_ACROSS
    cap = _HEADROOM * values[int(_MOST * len(values))]
    return min(cap, values[-1]) if is_picture and cap else values[-1]


def _shades(values: Sequence[float], full: float) -> bytearray:
    scale = _STEPS / full if full else 0
    return bytearray(round(min(v, full) * scale) if math.isfinite(v) else _BROKEN for v in values)


def _distance_maps(team: TeamComparison, labels: list[str]) -> Iterator[HeatMap]:
    for what, matrix in (("behaviour", team.output_distance), ("weights", team.weight_distance)):
        if matrix and team.size > 1:
            full = _full_scale(matrix)
            shades = [_shades(row, full) for row in matrix]
            for group in team.collapsed:
                for row in group:
                    for column in group:
                        shades[row][column] = _WARNING if row != column else 0
            scale = f"0 to {figure_text('', full)}"
            if team.size > _MAX_CELLS_ACROSS:
                scale += " or more"
            yield HeatMap(f"Distance in {what}", scale, "", labels, matrix, shades, True)


def _layer_maps(team: TeamComparison) -> Iterator[HeatMap]:
    for name, _ in team.figures.columns():
        layers = {path: column for path, f in team.layers if (column := getattr(f, name))}
        labels, shades = [], []
        for path, column in layers.items():
            label = printable(path.removeprefix(team.path).lstrip(".*"))
            labels.append(f"layer {label}".strip() if label.isdecimal() or not label else label)
            full = 1.0 if name in SHARES else _full_scale((column,))
            row = _shades(column, full)
            if name == "grad_norm" and full:
                row = bytearray(s if v else _WARNING for s, v in zip(row, column, strict=True))
            shades.append(row)
        scale = "0 to 100%" if name in SHARES else "from 0, by each layer's own scale"
        title = f"{HEADERS[name]} by layer"
        yield HeatMap(title, scale, name, labels, tuple(layers.values()), shades, False)


def to_html(teams: Sequence[TeamComparison], notes: Sequence[Note], page: bool = False) -> str:
    sections = []
    for team in teams:
        sizes = [stack.size for stack in team.stacks]
        labels = [index_text(sizes, at) for at in range(team.size)]
        sections.append(
            {
                "heading": heading(team),
                "grid": member_rows(team),
                "figures": len(columns_of(team)),
                "flagged": {name_of(team, at) for at in team.flagged},
                "footer": list(footer(team)),
                "noun": team.stacks[-1].noun.removesuffix("s"),
                "labels": labels,
                "maps": [list(_distance_maps(team, labels)), list(_layer_maps(team))],
            }
        )
    colours = [_colour(shade) for shade in (0, _STEPS, _WARNING, _BROKEN)]
    lines = list(note_lines(notes, MORE_NOTES))
    return template("teams.html").render(
        page=page, title="Members", sections=sections, notes=lines, colours=colours
    )
