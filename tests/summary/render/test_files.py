import json
import os
import pickle
from pathlib import Path

import pytest
from made_up import routed_step
from nets import team
from torch import nn

from vmapinfo import Summary, summarize
from vmapinfo._summary import report
from vmapinfo._summary import serialize as json_format

VERSION_1 = Path(__file__).parents[2] / "data" / "summary_v1.json"


def test_a_version_1_file_opens_whole():
    """It holds 3 agents of 6-8-2 with a NaN in agent 1, traced on 4 rows, with stats and Adam."""
    summary = Summary.from_json(VERSION_1.read_text())
    assert (summary.params, summary.macs, summary["agent_networks"].copies) == (222, 4 * 3 * 64, 3)
    assert [(note.code, note.path) for note in summary.notes] == [
        ("non-finite", "agent_networks.1.0")
    ]
    assert (summary.optimizer.type, len(summary.flow.edges)) == ("Adam", 4)
    assert (summary.memory, summary.backward_macs, summary.active_params) == (None, None, None)
    stored = json.loads(VERSION_1.read_text())
    stored["totals"] |= {"backward_macs": None, "active_params": None}
    rewritten = json.loads(summary.to_json(), parse_constant=pytest.fail)
    assert [(team["path"], team["params_each"]) for team in rewritten.pop("teams")] == [
        ("agent_networks", 74)
    ]
    assert rewritten == stored | {"version": 4}


def test_a_flow_is_folded_only_when_it_is_read(monkeypatch):
    folds = []
    fold = report.simplify
    monkeypatch.setattr(report, "simplify", lambda *raw: folds.append(raw) or fold(*raw))
    net = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
    first, second, third = (summarize(net, input_size=(2, 3)) for _ in range(3))
    assert "Linear" in str(first) + first.table()
    assert not folds
    assert [(e.source, e.target, e.shape) for e in first.flow.edges] == [
        (0, 1, (2, 3)),
        (1, 2, (2, 4)),
        (2, 3, (2, 4)),
    ]
    assert [vertex.kind for vertex in first.flow.vertices] == ["input", "layer", "layer", "output"]
    assert len(folds) == 1
    assert pickle.loads(pickle.dumps(second)) == first == Summary.from_json(third.to_json())


def test_version_2_keeps_every_new_field():
    summary = routed_step()
    assert Summary.from_json(summary.to_json()) == summary
    assert json.loads(summary.to_json())["totals"]["backward_macs"] == 600


@pytest.mark.parametrize(
    ("right", "wrong", "clue"),
    [
        ('"own_backward_macs":600', '"own_backward_macs":601', "totals"),
        ('"inactive_params":24', '"inactive_params":49', "inactive_params"),
        ('"active":2', '"active":5', "contradicts"),
        ('"size":4', '"size":3', "contradicts"),
        ('"peak":1000', '"peak":999', "memory"),
        ('"phase":"backward"', '"phase":"lunch"', "phase"),
    ],
)
def test_version_2_fields_are_checked(right, wrong, clue):
    with pytest.raises(ValueError, match=clue):
        Summary.from_json(routed_step().to_json().replace(right, wrong))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_byte_order_marks_and_crlf(encoding):
    text = json.dumps(json.loads(VERSION_1.read_text()), indent=2).replace("\n", "\r\n")
    expected = Summary.from_json(VERSION_1.read_text())
    assert (
        Summary.from_json(text.encode(encoding)) == Summary.from_json("\ufeff" + text) == expected
    )


@pytest.mark.parametrize(
    ("spoil", "clue"),
    [
        (lambda text: text[:200], "truncated"),
        (lambda _: "", "empty"),
        (lambda _: "summary.json", "not JSON"),
        (lambda _: b"\x80\x02\xff", "not Unicode"),
        (lambda _: '{"name": "x"}', "not a vmapinfo summary"),
        (lambda _: "[" * 100_000, "nested too deeply"),
        (lambda text: text.replace('"version":1', '"version":5'), "newer"),
        (lambda text: text.replace('"count":144', '"count":"many"'), "count is not a count"),
        (lambda text: text.replace('"count":144', '"count":145'), "totals"),
        (lambda text: text.replace('"size":3', '"size":4'), "contradicts"),
        (lambda text: text.replace('"NaN"', "NaN"), "strict"),
        (lambda text: text.replace('"source":0', '"source":99'), "flow"),
    ],
)
def test_bad_json_names_the_cause(spoil, clue):
    with pytest.raises(ValueError, match=clue):
        Summary.from_json(spoil(VERSION_1.read_text()))


def test_oversized_json():
    with pytest.raises(ValueError, match="too large"):
        Summary.from_json(bytes(json_format.MAX_BYTES + 1))


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("a.txt", "Layer"),
        ("a.md", "| Layer"),
        ("a.csv", "path,"),
        ("a.JSON", "{"),
        ("a.html", "<!DOCTYPE"),
        ("a.dot", "digraph"),
    ],
)
def test_save_picks_the_format(tmp_path, name, start):
    summarize(team()).save(tmp_path / name)
    assert (tmp_path / name).read_text("utf-8").startswith(start)


def test_save_never_leaves_half_a_file(tmp_path, monkeypatch):
    summary, file = summarize(team()), tmp_path / "a.json"
    file.write_text("earlier")
    with pytest.raises(ValueError, match=r"\.json"):
        summary.save(tmp_path / "a.xlsx")
    with pytest.raises(FileNotFoundError, match="create it"):
        summary.save(tmp_path / "nowhere" / "a.json")

    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(os, "replace", full_disk)
    with pytest.raises(OSError, match="no space"):
        summary.save(file)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "earlier")


def test_save_leaves_a_read_only_file_alone(tmp_path):
    file = tmp_path / "a.json"
    file.write_text("earlier")
    file.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*a\.json"):
        summarize(team()).save(file)
    assert file.read_text() == "earlier"


def test_an_error_names_the_users_file_and_not_the_draft(tmp_path):
    link = tmp_path / "a.json"
    link.symlink_to(tmp_path / "gone" / "b.json")
    with pytest.raises(FileNotFoundError) as caught:
        summarize(team()).save(link)
    assert caught.value.filename == str(link)


def test_records_of_a_step():
    root, _, members = routed_step().to_records()
    assert (root["backward_macs"], root["own_backward_macs"], root["saved_bytes"]) == (600, 0, 80)
    assert (members["own_saved_bytes"], members["backward_macs_exact"]) == (80, True)
