"""Rows name the functions between their children, and keep the layers that change a shape."""

import pytest
import torch
from nets import Holder
from torch import nn
from torch.nn import functional

from vmapinfo import summarize


def block(function):
    return Holder(lambda m, x: m.b(function(m.a(x))) + x, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def test_every_table_names_the_functions():
    summary = summarize(block(functional.gelu), input_size=(2, 4))
    for text in (str(summary), summary.table(), summary.to_markdown(), summary.to_html()):
        assert "with gelu, add" in text


def test_a_wrapper_that_is_merged_with_its_child_keeps_its_functions():
    inner = Holder(lambda m, x: m.fc(x).relu(), fc=nn.Linear(4, 4))
    text = str(summarize(nn.Sequential(nn.Linear(4, 4), inner), input_size=(2, 4)))
    assert "1.fc: Linear(4, 4) with relu" in text


def test_layers_with_other_functions_do_not_fold():
    def table(*functions):
        return summarize(nn.Sequential(*map(block, functions)), input_size=(2, 4)).table()

    assert "2 × Holder" in table(torch.relu, torch.relu)
    assert "2 × Holder" not in table(torch.relu, torch.tanh)


@pytest.mark.parametrize("width", [80, 100])
def test_functions_take_no_line_and_arithmetic_gives_way(width, monkeypatch, capsys):
    def shown(function):
        model = nn.Sequential()
        model.add_module("n" * (width - 68), block(function))
        model.append(nn.Linear(4, 1))
        summarize(model, input_size=(2, 4)).show()
        return capsys.readouterr().out.splitlines()

    monkeypatch.setenv("COLUMNS", str(width))
    lines = shown(lambda x: ((x * 2 - 1) / 3).relu().sin().cos().exp().tanh())
    assert len(lines) == len(shown(lambda x: x))
    assert max(map(len, lines)) <= width
    assert "with relu" in "".join(lines)


@pytest.mark.parametrize("stages", [20, 90])
def test_a_layer_that_changes_the_shape_outlasts_those_that_do_not(stages):
    layers = [
        layer
        for n in range(stages)
        for layer in (nn.Conv2d(4, 4, 2 * n + 1, padding="same"), nn.BatchNorm2d(4), nn.ReLU())
    ]
    layers[9:9] = [nn.MaxPool2d(2), nn.AvgPool2d(1)]
    text = str(summarize(nn.Sequential(*layers), input_size=(2, 4, 8, 8)))
    assert "MaxPool2d" in text
    assert "AvgPool2d" not in text  # it keeps the shape
