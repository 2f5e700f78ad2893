"""Saves a report or a comparison of members, in the format that the file's extension asks for."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection, Sequence

from vmapinfo._base.errors import InvalidInputError, MissingExtraError, VmapinfoError
from vmapinfo._base.files import writable_path, write_whole
from vmapinfo._summary import serialize
from vmapinfo._summary.comparison import TeamComparison
from vmapinfo._summary.layer import Note
from vmapinfo._summary.render import markdown, records, text
from vmapinfo._summary.report import Report

EXTENSIONS = {
    ".txt": "table",
    ".md": "markdown",
    ".csv": "csv",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
    ".dot": "dot",
    ".gv": "dot",
    ".svg": "svg",
    ".png": "png",
}
_TEAM_FORMATS = ("table", "html", "csv", "json")


def format_of(file: str | os.PathLike[str], formats: Collection[str] | None = None) -> str:
    """The format that the extension stands for, which must be among any given ``formats``."""
    known = {end: kind for end, kind in EXTENSIONS.items() if formats is None or kind in formats}
    extension = os.path.splitext(file)[1].lower()
    if extension not in known:
        raise InvalidInputError(
            f"cannot tell a format from the name {os.fspath(file)!r}; "
            f"end it in one of {', '.join(known)}"
        )
    return known[extension]


def save(
    report: Report,
    file: str | os.PathLike[str],
    depth: int | None,
    columns: Sequence[str] | None,
    expand: bool,
) -> None:
    path = writable_path(file)
    write_whole(path, render(report, format_of(path), depth, columns, expand))


def save_teams(
    teams: Sequence[TeamComparison], notes: Sequence[Note], file: str | os.PathLike[str]
) -> None:
    from vmapinfo._summary.render.teams import to_csv, to_json, to_text

    path = writable_path(file)
    kind = format_of(path, _TEAM_FORMATS)
    if kind == "html":
        from vmapinfo._summary.render.teams_html import to_html

        content = to_html(teams, notes, page=True)
    elif kind == "table":
        content = f"{to_text(teams, notes, expand=False)}\n"
    else:
        content = to_csv(teams) if kind == "csv" else to_json(teams, notes)
    write_whole(path, content.encode())


def render(
    report: Report, kind: str, depth: int | None, columns: Sequence[str] | None, expand: bool
) -> bytes:
    """JSON and CSV hold every layer, whatever the depth and columns."""
    if kind in ("dot", "svg", "png"):
        from vmapinfo._summary.render.dot import to_dot

        source = to_dot(report, depth)
        return source.encode() if kind == "dot" else _draw(source, kind)
    if kind == "html":
        from vmapinfo._summary.render.html import to_page

        return to_page(report, depth, columns, expand).encode()
    if kind == "markdown":
        return markdown.to_markdown(report, depth, columns, expand).encode()
    if kind == "table":
        return f"{text.to_text(report, depth, columns, expand, compact=False)}\n".encode()
    return (serialize.dumps(report) if kind == "json" else records.to_csv(report)).encode()


def _draw(source: str, kind: str) -> bytes:
    if shutil.which("dot"):
        import graphviz

        try:
            return bytes(graphviz.pipe("dot", kind, source.encode(), quiet=True))
        except graphviz.CalledProcessError as error:
            reason = error.stderr.decode(errors="replace").strip()
            raise VmapinfoError(f"Graphviz failed: {reason}. Try a smaller depth.") from error
    try:
        import pygraphviz
    except ImportError:
        need = "Drawing needs Graphviz: either its dot program on the PATH, or pygraphviz"
        raise MissingExtraError.naming("graph", need) from None
    return bytes(pygraphviz.AGraph(string=source).draw(format=kind, prog="dot"))
