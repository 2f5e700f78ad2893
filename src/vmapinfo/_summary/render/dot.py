"""The model as a Graphviz graph: traced data flow, or without a trace the containment tree."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import graphviz

from vmapinfo._base.words import printable, shape_text
from vmapinfo._summary.layer import CENTRALIZED, DECENTRALIZED, NOT_RUN, Layer, Stack
from vmapinfo._summary.member_names import stacks_text
from vmapinfo._summary.render.columns import SIZE
from vmapinfo._summary.render.fold import OverviewRows
from vmapinfo._summary.render.grid import short_path
from vmapinfo._summary.render.labels import essential_config, shorten_config
from vmapinfo._summary.render.rows import Row, check_depth
from vmapinfo._summary.report import Edge, Flow, Report, Vertex

_FONT = "Helvetica"
_CONFIG_WIDTH = 28
_LINE_WIDTH = 120  # Graphviz refuses a node of some thousand letters
_NAME_WIDTH = 36
_MOST_ROWS = 30  # a row is about three times as tall here as in text
_LABELS_PER_EDGE = 4
_SEPARATE = {"color": "#7e22ce", "fillcolor": "#f3e8ff"}
_SHARED = {"color": "#047857", "fillcolor": "#d1fae5"}
_INACTIVE = {"color": "#9ca3af", "fillcolor": "#f3f4f6"}
_LAYER = {"color": "#1d4ed8", "fillcolor": "#dbeafe"}


def _label(*lines: str) -> Any:
    """Graphviz reads backslashes, entities and <…> in a label, so all three are disarmed."""
    short = (short_path(printable(line), _LINE_WIDTH) for line in lines if line)
    safe = (line.replace("\\", "\\\\").replace("&", "&amp;") for line in short)
    return graphviz.nohtml("\\n".join(safe))


def _counted(name: str, count: int) -> Any:
    return _label(f"{count:,} × {name}" if count > 1 else name)


def to_dot(report: Report, depth: int | None) -> str:
    check_depth(depth)
    graph = graphviz.Digraph(
        graph_attr={
            "fontname": _FONT,
            "fontsize": "11",
            "ranksep": "0.25",
            "nodesep": "0.3",
            "labeljust": "l",
            "bgcolor": "white",
            "compound": "true",
        },
        node_attr={
            "fontname": _FONT,
            "fontsize": "11",
            "shape": "box",
            "style": "rounded,filled",
            "fillcolor": "white",
            "color": "#6b7280",
            "height": "0.3",
        },
        edge_attr={"fontname": _FONT, "fontsize": "9", "color": "#4b5563", "arrowsize": "0.7"},
    )
    keys = ["params"] if report.flow is None else ["output", "params", "macs"]
    rows = OverviewRows(report, depth, keys)
    top, _ = rows.within(_MOST_ROWS if depth is None else sys.maxsize)
    _copy_wiring_to_stacks(top)
    if report.flow is None:
        graph.attr(rankdir="LR", nodesep="0.12", ranksep="0.4")
        _containment(graph, report, top, "n")
    else:
        _FlowPicture(report, report.flow).draw(graph, top)
    return str(graph.source)


def _copy_wiring_to_stacks(top: Row) -> None:
    """A multi-agent net may get no box of its own, and its wiring decides its stack's border."""
    for row in top.flat():
        wiring = tuple(tag for tag in row.tags if tag in (CENTRALIZED, DECENTRALIZED))
        for child in row.children:
            if child.stacks and not row.stacks:
                child.tags = tuple(dict.fromkeys(wiring + child.tags))


def _caption(row: Row, report: Report, with_keys: bool) -> list[str]:
    """The row's title, its remarks and its size, each as a line."""
    what, keys = row.what, row.keys if with_keys else ""
    if row.name and row.keys_replace_type:
        what, keys = row.keys, ""
    title = ": ".join(filter(None, [short_path(row.name, _NAME_WIDTH), what]))
    if row.config and not row.stacks:
        config = essential_config(row.type, row.config)
        title += row.bracketed(shorten_config(row.type, config, _CONFIG_WIDTH))
    inside = f"with {stacks_text(row.stacks_inside)}" if row.stacks_inside else ""
    remarks = ", ".join(filter(None, [row.distribution, inside, *row.tags]))
    size = SIZE.cell(row, report)
    return [title, keys, remarks, size and f"{size} params"]


def _style(row: Row) -> dict[str, str]:
    """Empty for a row that is only a frame around others, or has no weights."""
    is_target = bool(row.totals.targets) and not row.totals.params
    if is_target or NOT_RUN in row.tags:
        return _INACTIVE
    if row.stacks:
        return _stack_style(row.stacks[-1], CENTRALIZED in row.tags)
    return _LAYER if row.totals.params and not row.visible_children else {}


def _stack_style(stack: Stack, is_centralized: bool) -> dict[str, str]:
    """Green and dashed is shared, purple is separate; a heavy border is centralized."""
    shared = stack.shared_by is not None
    return {
        **(_SHARED if shared else _SEPARATE),
        "style": "rounded,filled,dashed" if shared else "rounded,filled",
        "penwidth": "3.5" if is_centralized else "1.2",
    }


def _containment(graph: Any, report: Report, row: Row, name: str) -> None:
    graph.node(name, _label(*_caption(row, report, with_keys=True)), **_style(row))
    for position, child in enumerate(row.visible_children):
        _containment(graph, report, child, f"{name}_{position}")
        graph.edge(name, f"{name}_{position}", arrowhead="none", style="dotted")


def _layers_in(row: Row) -> Iterator[Layer]:
    """All that the row stands for, apart from its repeats."""
    if row.layer:
        yield from row.layer.walk()
    else:
        for child in row.children:
            for part in (child, *child.alike):
                yield from _layers_in(part)


class _FlowPicture:
    """Draws the overview's rows as nodes and nested boxes, and the traced tensors as arrows."""

    def __init__(self, report: Report, flow: Flow) -> None:
        self.report, self.flow = report, flow
        self.names: dict[int, str] = {}  # the graph node that each vertex is drawn as
        self.whole: set[str] = set()  # graph nodes that stand for one vertex alone
        self.entrances: dict[str, tuple[str, set[str]]] = {}  # a box's first node → box, nodes
        self.drawn = 0
        self.at_path: dict[str, list[int]] = defaultdict(list)
        for position, vertex in enumerate(flow.vertices):
            if vertex.kind in ("layer", "op"):
                self.at_path[vertex.path].append(position)
        self.leaving: dict[int, list[Edge]] = defaultdict(list)
        self.sources: dict[int, set[int]] = defaultdict(set)
        for edge in flow.edges:
            self.leaving[edge.source].append(edge)
            self.sources[edge.target].add(edge.source)

    def draw(self, graph: Any, top: Row) -> None:
        ends = defaultdict(list)  # those of one name, such as a cache's entries, share a node
        for position, vertex in enumerate(self.flow.vertices):
            if vertex.kind in ("input", "output"):
                ends[vertex.kind, vertex.label].append(position)
        for (_, name), positions in ends.items():
            label = _counted(name, len(positions))
            self._node(graph, positions, label, shape="oval", fillcolor="#fef9c3", color="#a16207")
        self._row(graph, top, is_top=True)
        labels: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for start in sorted(self.names):
            for edge in self._arrivals(start):
                source, target = self.names[start], self.names[edge.target]
                if source != target or source in self.whole:
                    said = (self.flow.vertices[end].label for end in (start, edge.target))
                    key = f" {edge.key}" if edge.key and edge.key not in said else ""
                    labels[source, target][f"{key} {shape_text(edge.shape)}"] = None
        for (source, target), texts in labels.items():
            more = [" …"] if len(texts) > _LABELS_PER_EDGE else []
            # An arrow into a stack or a chain stops at its box, instead of crossing the title.
            box, inside = self.entrances.get(target, ("", {source}))
            head = {} if source in inside else {"lhead": box, "minlen": "2"}
            graph.edge(source, target, _label(*list(texts)[:_LABELS_PER_EDGE], *more), **head)

    def _arrivals(self, start: int) -> Iterator[Edge]:
        """The edges by which a vertex's data reaches others, through layers that have no row."""
        passed, seen = [start], {start}
        for vertex in passed:
            for edge in self.leaving[vertex]:
                if edge.target in self.names:
                    yield edge
                elif edge.target not in seen:
                    seen.add(edge.target)
                    passed.append(edge.target)

    def _name(self) -> str:
        self.drawn += 1
        return f"n{self.drawn}"

    def _node(self, graph: Any, vertices: list[int], label: Any, **style: str) -> None:
        name = self._name()
        graph.node(name, label, **style)
        self.names.update(dict.fromkeys(vertices, name))
        if len(vertices) == 1:
            self.whole.add(name)

    def _vertices_in(self, *rows: Row) -> list[int]:
        layers = (layer for row in rows for layer in _layers_in(row))
        return [at for layer in layers for at in self.at_path.get(layer.path, ())]

    def _row(self, graph: Any, row: Row, is_top: bool = False) -> None:
        title, *details = _caption(row, self.report, with_keys=False)
        own = self.at_path.get(row.layer.path, []) if row.layer else []
        children = [child for child in row.visible_children if child.layer or child.children]
        # A layer that called none of its children, such as attention, is one step of the flow.
        if not children or any(self.flow.vertices[at].kind == "layer" for at in own):
            inside = self._vertices_in(row, *row.alike)
            if inside or row.totals.params or row.totals.targets or is_top:
                tooltip = _label((row.layer and row.layer.path) or title)
                style = _style(replace(row, is_closed=True))
                self._node(graph, inside, _label(title, *details), tooltip=tooltip, **style)
            return
        if is_top and not row.stacks:
            self._contents(graph, row, children)
            return
        cluster, first = f"cluster_{self._name()}", self.drawn + 1
        with graph.subgraph(name=cluster) as box:
            style = _style(row) or {"style": "rounded", "color": "#d1d5db", "penwidth": "1"}
            box.attr(label=_label(title, ", ".join(filter(None, details))), **style)
            self._contents(box, row, children)
            if row.alike:  # the first of a run is drawn open, and the others as one node
                others = self._vertices_in(*row.alike)
                label = _label(f"{row.run - 1:,} more, alike")
                self._node(box, others, label, style="rounded,dashed")
        if row.stacks or row.type == "Sequential":
            nodes = {f"n{at}" for at in range(first, self.drawn + 1)}
            self.entrances[f"n{first}"] = (cluster, nodes)

    def _contents(self, graph: Any, row: Row, children: list[Row]) -> None:
        """The children, and then as small ovals what joins paths between them."""
        for child in children:
            self._row(graph, child)
        vertices = self.flow.vertices
        operators: dict[tuple[str, frozenset[Vertex]], list[int]] = defaultdict(list)
        for layer in _layers_in(row):
            for at in self.at_path.get(layer.path, ()):
                is_operator = vertices[at].kind == "op"
                # A layer without a row is passed through, unless it joins paths as a sampler does.
                if at not in self.names and (is_operator or len(self.sources[at]) > 1):
                    name = vertices[at].label if is_operator else layer.type
                    targets = frozenset(vertices[edge.target] for edge in self.leaving[at])
                    operators[name, targets].append(at)  # the steps of a loop share a node
        for (name, _), positions in operators.items():
            style = {"shape": "oval", "fontsize": "9", "height": "0.25", "width": "0.4"}
            self._node(graph, positions, _counted(name, len(positions)), **style)
