"""What is printed can be read without the docs, on any console."""

import io
import re
import sys

import pytest
import torch
from torch import nn
from torchrl.modules import MultiAgentMLP

from vmapinfo import compare_members, diagnose, summarize
from vmapinfo._base.words import encodable
from vmapinfo._summary.render.grid import short_paths


def shown(summary, width, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    summary.show()
    return capsys.readouterr().out


def test_no_comma_joins_two_counts():
    net = nn.Sequential(nn.Linear(500, 500).requires_grad_(False), nn.Linear(500, 7))
    text = str(summarize(net, input_size=(2, 500)))
    assert f"{501 * 507:,}, of which {501 * 7:,} trainable" in text
    assert not re.search(r"\d,\d{3}, \d", text)


@pytest.mark.parametrize("width", [50, 70, 100])
def test_the_legend_explains_just_the_columns_that_show(width, capsys, monkeypatch):
    net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    text = shown(diagnose(net, torch.randn(16, 4)), width, capsys, monkeypatch)
    for word in ("Backward", "Saved", "Dormant", "RMS"):
        assert (word in text.splitlines()[0]) == (f"{word} =" in " ".join(text.split()))


def test_a_comparison_has_a_legend():
    team = MultiAgentMLP(4, 2, 3, centralized=False, share_params=False, num_cells=[8])
    text = " ".join(str(compare_members(team, torch.randn(20, 3, 4))).split())
    assert all(f"{word} = " in text for word in ("Dormant", "Saturated", "Output std"))


@pytest.mark.parametrize("backward", [False, True])
def test_lora_keeps_what_trains_in_80_columns(backward, capsys, monkeypatch):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=500, hidden_size=64, intermediate_size=128, num_hidden_layers=3,
        num_attention_heads=4,
    )  # fmt: skip
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(r=4))
    summary = summarize(model, torch.ones(2, 8, dtype=torch.long), backward=backward)
    text = shown(summary, 80, capsys, monkeypatch)
    assert "Trainable" in text.splitlines()[0]
    assert re.search(r"lora_A.* \d × 256 +(512|768)\n", text)  # 64 × 4 in each block
    assert max(map(len, text.splitlines())) <= 80


def test_what_did_not_run_gives_its_rows_to_what_did():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.idle = nn.Sequential(*[nn.Linear(200 + n, 201 + n) for n in range(60)])
            self.used = nn.Sequential(*[nn.Linear(2 + n, 3 + n) for n in range(40)])

        def forward(self, x):
            return self.used(x)

    text = str(summarize(Net(), input_size=(1, 2)))
    assert all(f"Linear({2 + n}, {3 + n})" in text for n in range(40))
    assert "idle" in text and len(text.splitlines()) <= 60


@pytest.mark.parametrize("room", [12, 30, 45])
def test_different_paths_get_different_names(room):
    paths = [
        f"model.{side}.layers.{n}.self_attention.{kind}_projection.lora_A.default.weight"
        for side in ("encoder", "decoder")
        for n in range(3)
        for kind in ("query", "value")
    ]
    names = short_paths(paths, room)
    assert len(set(names)) == len(paths) and max(map(len, names)) <= room


def test_the_statistics_name_each_weight_differently():
    def nested(name):
        inner = nn.ModuleDict({"a_very_long_name_" * 3: nn.ModuleDict({"out": nn.Linear(2, 2)})})
        return name, inner

    net = nn.ModuleDict({"top": nn.ModuleDict(dict(map(nested, ["left" * 6, "right" * 6])))})
    lines = str(summarize(net, stats=True)).split("\nWeight")[1].splitlines()[1:5]
    assert len({line.split("  ")[0] for line in lines}) == 4
    assert ["left" in line for line in lines] == [True, True, False, False]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
def test_symbols_stay_apart_on_any_console(encoding):
    texts = [encodable(f"1{symbol}2 │", encoding) for symbol in "≈≥…→×?层"]
    assert len(set(texts)) == len(texts)
    assert [b"?" in text.encode(encoding) for text in texts].count(True) == 1


def test_stand_ins_keep_the_columns():
    assert encodable("├ a → b    ≈ 3 µs  ≥ 10", "ascii") == "+ a -> b   ~ 3 us  >=10"
    assert encodable("a long na…", "ascii") == "a long n.."
    assert encodable("x  0.1…2   7", "ascii") == "x  0.1..2  7"


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_print_and_show_work_on_any_console(encoding, monkeypatch):
    team = MultiAgentMLP(4, 2, 3, centralized=False, share_params=False)
    summary, members = summarize(team, input_size=(2, 3, 4), time=True), compare_members(team)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), encoding))
    print(summary, members)
    summary.show()
    sys.stdout.flush()
    assert b"?" not in raw.getvalue() and len(re.findall(rb"Time +~ \d", raw.getvalue())) == 2
