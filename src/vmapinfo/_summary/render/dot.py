"""The model as a Graphviz graph: traced data flow, or without a trace the containment tree."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import graphviz

from vmapinfo._base.words import plural, printable, shape_text
from vmapinfo._summary.layer import CENTRALIZED, DECENTRALIZED, NOT_RUN, Layer, Stack
from vmapinfo._summary.member_names import stacks_text
from vmapinfo._summary.render.columns import SIZE
from vmapinfo._summary.render.fold import OverviewRows
from vmapinfo._summary.render.grid import short_path
from vmapinfo._summary.render.labels import essential_config, shorten_config
from vmapinfo._summary.render.rows import Row, check_depth
from vmapinfo._summary.report import Edge, Flow, Report

_FONT = "Helvetica"
_CONFIG_WIDTH = 28
_LINE_WIDTH = 120  # Graphviz refuses a node of some thousand letters
_NAME_WIDTH = 36
_MOST_ROWS = 30  # a row is about three times as tall here as in text
_LABELS_PER_EDGE = 4
_LONGEST_OPENED = 10
_WORDS_PER_LINE, _MOST_WORDS = 4, 8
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
        picture = _FlowPicture(report, report.flow)
        picture.dissolve_lists(top, may_open=depth is None)
        picture.draw(graph, top)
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


def _words(words: list[str]) -> list[str]:
    """The lines of an oval. Of a long chain, it has the beginning and the end."""
    words = list(dict.fromkeys(word for text in words for word in text.split(", ")))
    if len(words) > _MOST_WORDS:
        words[_WORDS_PER_LINE : 1 - _WORDS_PER_LINE] = ["…"]
    starts = range(0, len(words), _WORDS_PER_LINE)
    return [", ".join(words[at : at + _WORDS_PER_LINE]) for at in starts]


class _FlowPicture:
    """Draws each call of the overview's rows as a node, in nested boxes, and tensors as arrows."""

    def __init__(self, report: Report, flow: Flow) -> None:
        self.report, self.vertices, self.edges = report, flow.vertices, flow.edges
        self.layers = {layer.path: layer for layer in report.root.walk()}
        self.names: dict[int, str] = {}  # the graph node that each vertex is drawn as
        self.entrances: dict[str, tuple[str, set[str]]] = {}  # a box's first node → box, nodes
        self.may_recur: set[str] = set()  # graph nodes that may have an arrow to themselves
        self.drawn = 0
        self.at_path: dict[str, list[int]] = defaultdict(list)
        for position, vertex in enumerate(flow.vertices):
            if vertex.kind in ("layer", "op"):
                self.at_path[vertex.path].append(position)
        self.targets: dict[int, set[int]] = defaultdict(set)
        self.sources: dict[int, set[int]] = defaultdict(set)
        for edge in flow.edges:
            self.targets[edge.source].add(edge.target)
            self.sources[edge.target].add(edge.source)
        self.guests: dict[int, int] = {}  # vertices that are drawn in the node of an earlier one

    def dissolve_lists(self, row: Row, may_open: bool) -> None:
        """A list whose layers take turns with others gets no box, or arrows would lead back."""
        children = []
        for child in row.visible_children:
            self.dissolve_lists(child, may_open)
            is_short = may_open and len(child.children) <= _LONGEST_OPENED
            is_list = child.children and not (child.calls or child.stacks or child.stacks_inside)
            if is_list and not child.alike and (is_short or not child.is_closed):
                inside = self._vertices_in(child)
                if child.layer and inside and inside[-1] - inside[0] >= len(inside):
                    for part in child.children:
                        name = f"{child.name}.{part.name}".strip(".")
                        is_closed = child.is_closed or part.is_closed
                        children.append(replace(part, name=name, is_closed=is_closed))
                    continue
            children.append(child)
        row.children = children or row.children

    def draw(self, graph: Any, top: Row) -> None:
        ends = defaultdict(list)  # those of one name, such as a cache's entries, share a node
        for position, vertex in enumerate(self.vertices):
            if vertex.kind in ("input", "output"):
                ends[vertex.kind, vertex.label].append(position)
        for (_, name), positions in ends.items():
            label = _counted(name, sum(self.vertices[at].turns for at in positions))
            self._node(graph, positions, label, shape="oval", fillcolor="#fef9c3", color="#a16207")
        for row in top.flat():
            if row.visible_children:
                self._find_guests(*row.alike)
            elif row.alike or row.layer is None:
                self._find_guests(row, *row.alike)
        self._row(graph, top, is_top=True)
        self._arrows(graph)

    def _find_guests(self, *rows: Row) -> None:
        """A node for several layers also stands for the weightless steps between them."""
        for call in self._calls(self._vertices_in(*rows)):
            hosts = {at: at for at in call}
            for at in range(call[0], call[-1]):
                vertex, inside = self.vertices[at], self.sources[at] & hosts.keys()
                is_step = vertex.kind == "op" or not self.layers[vertex.path].totals.params
                if at not in hosts and inside and is_step:
                    self.guests[at] = hosts[at] = hosts[max(inside)]

    def _arrows(self, graph: Any) -> None:
        labels: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for edge in self.edges:
            source, target = self.names.get(edge.source), self.names.get(edge.target)
            if source and target and (source != target or self._goes_round(edge)):
                said = (self.vertices[end].label for end in (edge.source, edge.target))
                key = f" {edge.key}" if edge.key and edge.key not in said else ""
                labels[source, target][f"{key} {shape_text(edge.shape)}"] = None
        for (source, target), texts in labels.items():
            more = [" …"] if len(texts) > _LABELS_PER_EDGE else []
            # An arrow into a stack or a chain stops at its box, instead of crossing the title.
            box, inside = self.entrances.get(target, ("", {source}))
            head = {} if source in inside else {"lhead": box, "minlen": "2"}
            graph.edge(source, target, _label(*list(texts)[:_LABELS_PER_EDGE], *more), **head)

    def _goes_round(self, edge: Edge) -> bool:
        """Whether it leads to its node's next call, and is not a part of one call."""
        return edge.source >= edge.target and self.names[edge.source] in self.may_recur

    def _name(self) -> str:
        self.drawn += 1
        return f"n{self.drawn}"

    def _node(self, graph: Any, vertices: list[int], label: Any, **style: str) -> None:
        name = self._name()
        graph.node(name, label, **style)
        self.names.update(dict.fromkeys(vertices, name))
        if len(vertices) == 1 or all(self.vertices[at].turns > 1 for at in vertices):
            self.may_recur.add(name)

    def _vertices_in(self, *rows: Row) -> list[int]:
        """Those that are not drawn yet, in the order of the run."""
        layers = (layer for row in rows for layer in _layers_in(row))
        found = {at for layer in layers for at in self.at_path.get(layer.path, ())}
        return sorted(at for at in found if at not in self.names and at not in self.guests)

    def _calls(self, inside: list[int]) -> list[list[int]]:
        """Splits a row's vertices where the run comes back to one of its layers from outside."""
        calls: list[list[int]] = []
        paths = {self.vertices[at].path for at in inside}
        is_leaf = len(paths) == 1 and all(self.vertices[at].kind == "layer" for at in inside)
        seen: set[str] = set()
        for at in inside:
            path = self.vertices[at].path
            if not calls or (path in seen and (is_leaf or calls[-1][-1] != at - 1)):
                calls.append([])
                seen.clear()
            calls[-1].append(at)
            seen.add(path)
        return calls

    def _word(self, at: int) -> str:
        return self.vertices[at].label or self.layers[self.vertices[at].path].type

    def _closed(self, graph: Any, inside: list[int], lines: list[str], **style: str) -> None:
        """A node for each call. Only the first has all the lines, so no params are seen twice."""
        calls = self._calls(inside) or [[]]
        for number, call in enumerate(calls):
            hosts = set(call)
            guests = sorted(at for at, host in self.guests.items() if host in hosts)
            between = [f"with {line}" for line in _words(list(map(self._word, guests)))[:1]]
            turns = min((self.vertices[at].turns for at in call), default=1)
            count = plural(turns, "calls") if turns > 1 else ""
            which = f"call {number + 1} of {len(calls)}" if len(calls) > 1 else ""
            label = _label(*lines[: 1 if number else None], *between, count or which)
            self._node(graph, call + guests, label, **style)

    def _row(self, graph: Any, row: Row, is_top: bool = False) -> None:
        own = self.at_path.get(row.layer.path, []) if row.layer else []
        children = [child for child in row.visible_children if child.layer or child.children]
        # A layer that called none of its children, such as attention, is one step of the flow.
        if not children or any(self.vertices[at].kind == "layer" for at in own):
            inside = self._vertices_in(row, *row.alike)
            if inside or row.totals.params or row.totals.targets or is_top:
                tags = tuple(tag for tag in row.tags if tag != plural(row.calls, "calls"))
                closed = replace(row, is_closed=True, tags=tags)
                lines = _caption(closed, self.report, with_keys=False)
                tooltip = _label((row.layer and row.layer.path) or lines[0])
                self._closed(graph, inside, lines, tooltip=tooltip, **_style(closed))
            return
        if is_top and not row.stacks:
            self._contents(graph, row, children)
            return
        title, *details = _caption(row, self.report, with_keys=False)
        cluster, first = f"cluster_{self._name()}", self.drawn + 1
        with graph.subgraph(name=cluster) as box:
            style = _style(row) or {"style": "rounded", "color": "#d1d5db", "penwidth": "1"}
            box.attr(label=_label(title, ", ".join(filter(None, details))), **style)
            self._contents(box, row, children)
            if row.alike:  # the first of a run is drawn open, and the others as one node
                lines = [f"{row.run - 1:,} more, alike"]
                self._closed(box, self._vertices_in(*row.alike), lines, style="rounded,dashed")
        if (row.stacks or row.type == "Sequential") and row.calls <= 1 and self.drawn >= first:
            nodes = {f"n{at}" for at in range(first, self.drawn + 1)}
            self.entrances[f"n{first}"] = (cluster, nodes)

    def _contents(self, graph: Any, row: Row, children: list[Row]) -> None:
        """The children, and then as small ovals the functions, and the layers that have no row."""
        for child in children:
            self._row(graph, child)
        chains: dict[int, list[int]] = {}  # by their last vertex
        for at in self._vertices_in(row):
            source = min(self.sources[at], default=at)
            goes_on = self.sources[at] == {source} and self.targets[source] == {at}
            chains[at] = [*(chains.pop(source, []) if goes_on else []), at]
        for chain in chains.values():
            lines = _words(list(map(self._word, chain)))
            if (turns := self.vertices[chain[0]].turns) > 1:
                lines[0] = f"{turns:,} × {lines[0]}"
            style = {"shape": "oval", "fontsize": "9", "height": "0.25", "width": "0.4"}
            self._node(graph, chain, _label(*lines), margin="0.03", **style)
