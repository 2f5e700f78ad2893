import csv
import io
import re

import pytest
import torch
from markdown_it import MarkdownIt
from nets import Holder, ensemble, mlp, policy, team
from torch import nn
from torchrl.modules import MultiAgentConvNet
from zoo import ZOO

from vmapinfo import summarize

ALL_COLUMNS = (
    "input output params_each params share trainable targets buffers dtype bytes kernel_size macs"
).split()


def row(text, clue):
    return re.split(r"\s{2,}", next(line for line in text.splitlines() if clue in line).strip())


def test_every_column():
    summary = summarize(
        MultiAgentConvNet(3, False, False, in_features=4), input_size=(8, 3, 4, 84, 84)
    )
    assert row(summary.table(columns=ALL_COLUMNS), "─ 0:")[1:] == [
        "[8, 4, 84, 84]",
        "[8, 32, 40, 40]",
        "3,232",
        "9,696",
        "5.9%",
        "9,696",
        "float32",
        "38.8 kB",
        "[5, 5]",
        "122.9 M",
    ]
    assert "163,488 = 3 agents × 54,496, all trainable, 654.0 kB" in str(summary)
    assert str(summary) == repr(summary) == summary.table(compact=True)


def test_columns_that_say_nothing_are_left_out():
    assert row(str(summarize(mlp(2, 3))), "Layer") == ["Layer", "Params"]


@pytest.mark.parametrize("name", ZOO)
def test_the_table_fits_100_columns(name):
    case = ZOO[name](4)
    assert max(map(len, str(summarize(case.model, *case.inputs)).splitlines())) <= 100


def test_runs_of_identical_siblings_fold():
    summary = summarize(nn.Sequential(*(mlp(4, 4) for _ in range(6)), mlp(4, 2)))
    assert row(summary.table(), "0-5") == ["├─ 0-5: 6 × Sequential", "20", "120"]
    assert summary.table(expand=True).count("Linear") == 7


def test_depth_and_expand():
    summary = summarize(team())
    assert [summary.table(depth).count("─ ") for depth in (0, 1, 2)] == [0, 1, 4]
    assert summary.table(expand=True).count("Tanh") == 3
    assert "Linear" not in summary.tree(depth=2)


def test_tensordict_modules_show_their_keys():
    assert "observation → loc, scale" in summarize(policy(team(6, 4))).table()
    assert "observation → out" in str(summarize(ensemble()))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"depth": -1}, ValueError),
        ({"depth": "2"}, TypeError),
        ({"columns": ["flops"]}, ValueError),
        ({"columns": "params"}, TypeError),
    ],
)
def test_bad_table_options(options, error):
    with pytest.raises(error):
        summarize(team()).table(**options)


def test_the_bare_tree_of_a_plain_model_is_its_repr():
    block = mlp(4, 4, 4)
    odd = Holder(
        again=nn.ModuleList([block, block, nn.ReLU()]),
        bare=nn.ParameterList([torch.zeros(2)]),
        by_name=nn.ModuleDict({"a": nn.GRU(2, 3)}),
        empty=nn.ModuleList(),
    )
    odd.add_module("absent", None)
    for model in (odd, nn.Transformer(8, 2, 2, 2, 16), ZOO["parametrized_and_pruned"](1).model):
        assert summarize(model).tree(counts=False) == repr(model)


def test_show_is_coloured_and_fits_the_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("COLUMNS", "60")
    summarize(nn.ModuleDict({"[bold]x": team()})).show()
    printed = capsys.readouterr().out
    plain = re.sub(r"\x1b\[[\d;]*m", "", printed)
    assert plain != printed
    assert "[bold]x" in plain
    assert max(map(len, plain.splitlines())) <= 60


def test_a_narrow_terminal_gets_fewer_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    summarize(MultiAgentConvNet(3, False, False), input_size=(8, 3, 4, 84, 84)).show()
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= 60
    assert "MACs all" in printed


def test_control_characters_are_spelled_out():
    summary = summarize(nn.ModuleDict({"a\x1b[2J\nb": nn.ReLU()}))
    assert all(r"a\x1b[2J\nb" in text for text in (str(summary), summary.tree(), summary.to_csv()))


def test_records_are_ready_for_pandas():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(summarize(team(), input_size=(2, 3, 6)).to_records()).set_index("path")
    assert (frame.own_params.sum(), frame.own_macs.sum()) == (222, 6 * 64)
    assert frame.loc["agent_networks.*.0", "params_each"] == 56


@pytest.mark.parametrize("name", ["=1+1", "@x", "-2", "+3", " =4"])
def test_a_name_in_csv_is_never_a_formula(name):
    records = list(
        csv.DictReader(io.StringIO(summarize(nn.ModuleDict({name: mlp(2, 2)})).to_csv()))
    )
    assert (records[1]["path"], records[1]["params"]) == (f"'{name}", "6")


def test_a_name_in_markdown_stays_text():
    name = "a|b *c* _d_ <i>e</i> [f](g) `h` &amp;"
    tokens = (
        MarkdownIt()
        .enable("table")
        .parse(summarize(nn.ModuleDict({name: nn.ReLU()})).to_markdown())
    )
    (cell,) = (token for token in tokens if "ReLU" in token.content)
    assert [(part.type, part.content.replace("\xa0", " ")) for part in cell.children] == [
        ("text", f"└─ {name}: ReLU")
    ]
