"""The figures and notes of a diagnosis, in every format."""

import re
from dataclasses import replace
from math import inf, isnan, nan

import pytest
from nets import mlp, team
from torch import nn

from vmapinfo import Summary, diff, summarize
from vmapinfo._summary.layer import FAULTS, Note, OutputStats
from vmapinfo.testing._snapshots import write_snapshot

DASH = "\N{EN DASH}"
FIRST = "agent_networks.*.0"
OF_AGENTS = OutputStats((0.61, nan, 0.52), (2.0, nan, inf), (0.0, 0.25, 0.5), (2e-5, 3e-4, 1e-4))


def measured(summary, figures, notes=()):
    def with_figures(layer):
        children = tuple(map(with_figures, layer.children))
        return replace(layer, children=children, output_stats=figures.get(layer.path))

    return replace(summary, root=with_figures(summary.root), notes=tuple(notes))


def alone(rms):
    return OutputStats((rms,), (rms,), (0.0,), (rms,))


@pytest.fixture(scope="module")
def plain():
    return summarize(team(), input_size=(8, 3, 6), backward=True)


@pytest.mark.parametrize("write", [str, Summary.table, Summary.to_markdown, Summary.to_html])
def test_ranges_hide_no_nan(plain, write):
    text = write(measured(plain, {FIRST: OF_AGENTS}))
    for part in ("Output RMS", f"0.52{DASH}0.61, NaN", f"0{DASH}50%", f"2.0e-5{DASH}3.0e-4"):
        assert part in text
        assert part not in write(plain)


def test_records(plain):
    records = {r["path"]: r for r in measured(plain, {FIRST: OF_AGENTS}).to_records()}
    assert isnan(records[FIRST]["output_rms_min"])
    assert (records[FIRST]["dormant_min"], records[FIRST]["dormant_max"]) == (0, 0.5)
    assert records[""]["output_max"] is None
    assert "output_max" not in plain.to_csv()


def test_json_and_one_member(plain):
    text = measured(plain, {FIRST: OF_AGENTS}).to_json()
    restored = Summary.from_json(text)
    assert restored.to_json() == text
    assert isnan(restored[FIRST].output_stats.rms[1])
    assert restored["agent_networks.2.0"].output_stats == OutputStats(
        (0.52,), (inf,), (0.5,), (1e-4,)
    )
    with pytest.raises(ValueError, match="damaged"):
        Summary.from_json(text.replace("[0.61,", "["))


def test_figures_are_no_difference_and_stay_out_of_snapshots(plain, tmp_path):
    summary = measured(plain, {FIRST: OF_AGENTS})
    assert not diff(plain, summary)
    write_snapshot(summary, tmp_path / "net.json")
    assert "output_stats" not in (tmp_path / "net.json").read_text()


def test_a_folded_row_gives_the_range_of_its_layers():
    summary = summarize(nn.Sequential(*(mlp(4, 4, 4) for _ in range(30))), input_size=(8, 4))
    summary = measured(summary, {f"{at}.0": alone(at + 1.0) for at in range(30)})
    assert re.search(f"0: Linear.* 1{DASH}30 ", str(summary))
    assert DASH not in summary.table()


def test_a_layer_at_fault_keeps_its_row():
    model = nn.Sequential(*(mlp(4 + at, 200 - at, 5 + at) for at in range(80)))
    summary = summarize(model, input_size=(8, 4))
    assert "777" not in str(measured(summary, {"41.1": alone(777.0)}))
    text = str(measured(summary, {"41.1": alone(777.0)}, [Note("dead-layer", "41.1", "dead.")]))
    assert re.search("1: ReLU.* 777", text)
    assert len(text.splitlines()) <= 60


def test_a_note_on_one_member_keeps_the_row_of_all():
    summary = summarize(team(cells=[8] * 30), input_size=(8, 3, 6))
    note = Note("dead-layer", "agent_networks.1.21", "dead.")
    assert "21: Tanh" in str(measured(summary, {}, [note]))


@pytest.mark.parametrize("faults", [1, 3, 9])
def test_faults_come_first_with_their_cures_and_the_checks_last(plain, faults):
    notes = [Note("checked", "", "looked at " * 34 + "all.")]
    notes += [Note(f"other-{at}", "", "word " * 80) for at in range(14)]
    notes += [Note(code, FIRST, "cause " * 60 + "Cure it.") for code in sorted(FAULTS)[:faults]]
    summary = measured(plain, {FIRST: OF_AGENTS}, notes)
    lines = str(summary).splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 100
    for text in (str(summary), summary.table()):
        shown = [" ".join(part.split()) for part in text.split("\n[")[1:]]
        assert shown[0].startswith(min(FAULTS))
        assert all(part.endswith("Cure it.") for part in shown if part.split("]")[0] in FAULTS)
        assert shown[-1] == f"checked] {notes[0].message}"
