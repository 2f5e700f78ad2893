"""Layers that a model keeps in objects of the user's own classes."""

import logging

import pytest
import torch
from nets import Holder
from oracles import codes
from torch import nn

from vmapinfo import summarize
from vmapinfo._resolve.attributes import Search


class Box:
    def __init__(self, **parts):
        vars(self).update(parts)


class Slotted:
    __slots__ = ("net",)

    def __init__(self, net):
        self.net = net


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda net: Box(net=net), lambda box: box.net),
        (Slotted, lambda box: box.net),
        (lambda net: [Box(inner=Box(nets={"a": net}))], lambda box: box[0].inner.nets["a"]),
        (lambda net: {net}, lambda box: next(iter(box))),
        (lambda net: [*(Box(n=n) for n in range(5000)), Box(net=net)], lambda box: box[-1].net),
    ],
)
def test_a_layer_in_an_object_counts(wrap, unwrap):
    model = Holder(
        lambda m, x: unwrap(m.box)(m.fc(x)), fc=nn.Linear(6, 6), box=wrap(nn.Linear(6, 9))
    )
    for summary in (summarize(model), traced := summarize(model, torch.ones(6))):
        assert (summary.params, codes(summary)) == (42 + 63, ["unregistered"])
    assert traced["box"].macs == 54


def test_data_and_tools_add_nothing():
    model, other = nn.Linear(6, 6), nn.Linear(6, 9)
    model.optimizer = torch.optim.Adam([*model.parameters(), *other.parameters()])
    model.config = Box(log=logging.getLogger(), owner=model, weight=model.weight)
    model.replay = Box(steps=[Box(seen=torch.ones(1), n=n) for n in range(60_000)])
    cells = [Box() for _ in range(3000)]
    for at, cell in enumerate(cells):
        cell.neighbours = cells[at : at + 20]
    model.env = Box(cells=cells)
    summary = summarize(model)
    assert (summary.params, codes(summary)) == (42, [])


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_a_trainers_other_models_mark_the_total(wrap):
    model = nn.Sequential(nn.Linear(6, 6))
    model[0].trainer = Box(strategy=Box(model=wrap(model)), teacher=nn.Linear(6, 9))
    summary = summarize(model)
    assert (summary.params, codes(summary)) == (42, ["uncounted-weights"])


def test_what_is_too_deep_or_too_large_marks_the_total():
    deep = nn.Linear(2, 2)
    for _ in range(300):
        deep = Box(inner=deep)
    for box in (deep, Box(calls=[Box(call=lambda: 0) for _ in range(60_000)])):
        assert codes(summarize(Holder(box=box))) == ["uncounted-weights"]


def test_the_search_reads_a_trainer_as_its_modules():
    actor, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    trainer = Box(actor=actor, parts=Box(critic=critic), steps=3)
    trainer.parts.trainer = trainer
    assert Search(set()).object(trainer).leaves() == {"actor": actor, "parts.critic": critic}


@pytest.mark.parametrize("get_name", [lambda self, index: "a", lambda self: ["a"]])
def test_get_name_may_mean_something_else(get_name):
    model = type("Net", (nn.Linear,), {"_get_name": get_name})(2, 2)
    assert summarize(model, torch.ones(2)).root.type == "Net"
