"""Builds a report's tree of rows, and decides what of it fits.

There are two stages. ``wrappers`` and ``repeats`` simplify the tree, whatever the room. ``budget``
then marks rows as closed, and removes none, so text and HTML draw the same tree.
"""

from __future__ import annotations

from collections.abc import Sequence

from vmapinfo._base.words import plural
from vmapinfo._summary.render.columns import MEASURED_KEYS
from vmapinfo._summary.render.fold import budget, wrappers
from vmapinfo._summary.render.fold.repeats import Repeats, outline
from vmapinfo._summary.render.rows import Row, build_rows
from vmapinfo._summary.report import Report

_DEEPEST = 12
_FEW_ROWS = 20  # so small a tree keeps its weightless layers


def full_rows(report: Report, depth: int | None, keys: Sequence[str], expand: bool = False) -> Row:
    """Every layer down to a depth. Siblings that read the same in these columns share a row."""
    top = build_rows(report, depth, expand, buffers="buffers" in keys)
    if not expand:
        Repeats(keys, cycles=False).fold(top)
    _tag_calls(top)
    return top


class OverviewRows:
    """Builds the rows once, and fits them to each budget that is tried."""

    def __init__(self, report: Report, depth: int | None, keys: Sequence[str]) -> None:
        self._levels = _DEEPEST if depth is None else min(depth, _DEEPEST)
        # What all blocks save, such as a position embedding, counts at the first. It should fold.
        # No two blocks return the same, so their row gives the range.
        compared = [key for key in keys if key not in ("saved_bytes", *MEASURED_KEYS)]
        self._repeats = Repeats(compared, cycles=True)
        self._buffers = "buffers" in keys
        self._pruned = {wrappers.WRAPPERS: 0, wrappers.WEIGHTLESS: 0}
        self._source = top = build_rows(report, None, expand=False, buffers=self._buffers)
        wrappers.show_keys_once(top)  # before the steps that it reads are pruned
        wrappers.prune(top, self._pruned, False, self._buffers)
        wrappers.sort_by_run(top)  # only layers that run one after another are repeats
        self._may_prune = len(top.flat()) > _FEW_ROWS
        self._length = 0  # until it is simplified
        if not self._may_prune:
            self._simplify(top)

    def within(self, most_rows: int) -> tuple[Row, dict[str, int]]:
        """A tree with at most that many visible rows, and how many layers of each kind it hides.

        Weightless layers are the first to go, and stay gone in later calls. Then rows are closed.
        """
        # A cycle and a stack's members may each put a level of their own above a row.
        if not self._length and _fewest_rows(self._source, self._levels // 3) <= most_rows:
            self._simplify(_copy_tree(self._source))
        if self._may_prune and not 0 < self._length <= most_rows:
            self._may_prune = False
            wrappers.prune(self._source, self._pruned, True, self._buffers)
            self._simplify(self._source)
        if self._length <= most_rows:
            return self._top, self._hidden
        top, closed = budget.fit(self._top, most_rows)
        return top, {**self._hidden, "smaller layers": closed}

    def _simplify(self, top: Row) -> None:
        self._top, self._hidden = top, dict(self._pruned)
        self._repeats.fold(top)  # before merging changes the numbered names
        wrappers.merge_wrappers(top, self._hidden)
        top.is_wrapper = False  # the model's type is always shown
        wrappers.absorb_own_weights(top)  # merging needs children that add up to their parent
        _tag_calls(top)
        self._length, self._hidden["deeper layers"] = budget.close_at(top, self._levels)


def _copy_tree(source: Row) -> Row:
    row = source.copy()
    row.children = [_copy_tree(child) for child in row.children] if row.children else []
    return row


def _fewest_rows(row: Row, levels: int) -> int:
    """So many rows stay however they are folded: layers with params, and forks between them."""
    children = row.children if levels else ()
    unlike = {outline(child): child for child in children if child.each and child.layer}
    below = [_fewest_rows(child, levels - 1) if child.children else 1 for child in unlike.values()]
    return sum(below) + (len(below) != 1)


def _tag_calls(row: Row, outer_calls: int = 1) -> None:
    """Says how often a layer ran, where that is not simply as often as its parent."""
    calls = row.calls or outer_calls
    if calls != outer_calls:
        row.tags += (plural(calls, "calls"),)
    for child in row.children:
        if child.children or child.calls != calls:
            _tag_calls(child, calls)
