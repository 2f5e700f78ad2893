"""``agents=`` for a file with a key for each agent."""

import pytest
import torch
from nets import mlp
from oracles import mlp_params
from torch import nn

from vmapinfo import extract, summarize_checkpoint
from vmapinfo._checkpoint.open import open_saved


def state(n_in=6):
    return mlp(n_in, 8, 2).state_dict()


def trained():
    net = mlp(6, 8, 2)
    net(torch.ones(6)).sum().backward()
    (optimizer := torch.optim.Adam(net.parameters())).step()
    return {"policy": net.state_dict(), "critic": state(7), "optimizer": optimizer.state_dict()}


def beside_a_chain(name):
    chain = nn.Sequential(*(nn.Linear(6, 6) for _ in range(3)))
    nets = nn.ModuleList(mlp(6, 8, 2) for _ in range(3))
    return nn.ModuleDict({"trunk": chain, name: nets}).state_dict()


def numbered(stem):
    return [f"{stem}{at}" for at in range(3)]


FILES = {
    "keys": (lambda: {key: {"policy": state()} for key in numbered("agent_")}, numbered("agent_")),
    "training": (lambda: {key: trained() for key in numbered("agent_")}, numbered("agent_")),
    "list": (lambda: [state() for _ in range(3)], numbered("")),
    "pair": (lambda: (state(), state()), ["0", "1"]),
    "names": (lambda: {"red": state(), "blue": state(), "step": 3}, ["red", "blue"]),
    "module list": (lambda: beside_a_chain("agents"), numbered("agents.")),
    "any name": (lambda: beside_a_chain("nets"), numbered("nets.")),
    "out of order": (
        lambda: {"a10": state(), "a9": state(), "a11": state()},
        ["a9", "a10", "a11"],
    ),
    "a list for each part": (
        lambda: {"actors": [state() for _ in range(3)], "critics": [state(7) for _ in range(3)]},
        numbered("actors.") + numbered("critics."),
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_the_agents_are_marked_and_keep_their_paths(name, tmp_path):
    build, paths = FILES[name]
    agents = min(len(paths), 3)
    torch.save(build(), file := tmp_path / "a.pt")
    nodes = open_saved(file, agents).root.walk()
    assert [c.path for node in nodes if node.listed_agents for c in node.children] == paths
    told, untold = summarize_checkpoint(file, agents=agents), summarize_checkpoint(file)
    assert {layer.path for layer in told.layers()} == {layer.path for layer in untold.layers()}
    assert told.params == untold.params >= agents * mlp_params(6, 8, 2)


def test_a_mixer_beside_the_agents_is_none_of_them(tmp_path):
    content = {key: state() for key in ("mixer", *numbered("agent_"))}
    torch.save(content, file := tmp_path / "a.pt")
    summary = summarize_checkpoint(file, agents=3)
    assert [(team.size, team.params_each) for team in summary.teams] == [(3, 74)]
    assert (summary.params, summary["mixer"].params) == (4 * 74, 74)
    torch.testing.assert_close(extract(file, 2, agents=3), dict(content["agent_2"]))


@pytest.mark.parametrize(
    "content",
    [
        lambda: [state() for _ in range(3)],
        lambda: {"agent_0": state(), "agent_1": state(7)},
        lambda: {"actor": state(), "target_actor": state()},
        lambda: mlp(6, 6, 6).state_dict(),
    ],
)
def test_what_is_not_that_many_alike_agents_is_refused(content, tmp_path):
    torch.save(content(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match="agents=2 fits nothing"):
        summarize_checkpoint(tmp_path / "a.pt", agents=2)
