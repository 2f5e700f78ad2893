"""What the overview promises of any model."""

import functools
import re

import pytest
from random_summaries import RandomModel
from rich.cells import cell_len, set_cell_size

from vmapinfo._summary.render.fold import OverviewRows
from vmapinfo._summary.render.table import Overview

SEEDS = range(50)
every_seed = pytest.mark.parametrize("seed", SEEDS)


@functools.cache
def summary_of(seed):
    return RandomModel(seed).summary()


def stacks_of(summary):
    layers = summary.layers()
    batched = {weight.batched for layer in layers for weight in layer.weights}
    return ({layer.stack for layer in layers} | batched) - {None}


def top_of(summary, depth=None):
    overview = Overview(summary, depth, None, 100)
    return overview.table(overview.row_lines, "").top


@every_seed
def test_at_most_60_lines_of_100_columns(seed):
    lines = str(summary_of(seed)).split("\n")
    assert len(lines) <= 60
    assert max(map(cell_len, lines)) <= 100


@every_seed
@pytest.mark.parametrize("depth", [None, 1])
def test_children_add_up_to_their_parent_and_keep_its_stacks(seed, depth):
    summary = summary_of(seed)
    rows = top_of(summary, depth).flat()
    assert rows[0].totals == summary.root.totals
    # A layer's own weight has no row.
    for row in (row for row in rows if row.children and not (row.layer and row.layer.weights)):
        for figure in ("params", "trainable", "macs", "backward_macs", "saved_bytes"):
            parts = [getattr(child.totals, figure) for child in row.children]
            assert sum(parts) == getattr(row.totals, figure)
    shown = {one for row in rows for stacks in (row.stacks, *row.stacks_inside) for one in stacks}
    assert shown == stacks_of(summary)


@every_seed
def test_each_row_is_its_members_and_repeats_times_one_size(seed):
    for row in top_of(summary_of(seed)).flat():
        assert row.count * row.each == row.totals.params


@every_seed
def test_labels_keep_to_their_column_and_name_every_stack(seed):
    summary = summary_of(seed)
    header, body, _ = re.split(r"\n─+\n", str(summary))
    start = re.search(r"(?<=  )\S", header).start() if "Output" in header else None
    for line in body.split("\n") if start else ():
        assert set_cell_size(line, start).endswith("  "), line
    words = re.sub(r"[│\s]+", " ", body)
    for noun in {stack.noun for stack in stacks_of(summary)}:
        assert noun in words or "stacks" in words


@every_seed
def test_fitting_closes_rows_and_removes_none(seed):
    def leaves(row):
        return [leaf for child in row.children for leaf in leaves(child)] or [row]

    rows = OverviewRows(summary_of(seed), None, ["params"])
    top, _ = rows.within(5)
    assert len(top.flat()) <= 5
    assert not any(row.is_closed for row in leaves(top))
    unfitted, _ = rows.within(10**6)
    assert [row.totals for row in leaves(top)] == [row.totals for row in leaves(unfitted)]


@every_seed
def test_a_tree_that_just_fits_keeps_its_weightless_layers(seed):
    for depth in (None, 4):
        whole, hidden = OverviewRows(summary_of(seed), depth, ["params"]).within(10**6)
        rows = len(whole.flat())
        top, also_hidden = OverviewRows(summary_of(seed), depth, ["params"]).within(rows)
        assert (len(top.flat()), also_hidden) == (rows, hidden)


def test_the_seeds_reach_every_way_of_folding():
    texts = [str(summary_of(seed)) for seed in SEEDS]
    clues = ["smaller layers", "deeper layers", " others", "stacks of", "more weights", "[…]"]
    assert [clue for clue in clues if not any(clue in text for text in texts)] == []
