import pytest
from made_up import routed_step
from nets import Holder, mlp, team, team_sac
from torch import nn

from vmapinfo import summarize


def test_a_member_has_its_share_of_the_step_and_its_own_experts():
    member = routed_step()["team.1"]
    assert (member.macs, member.backward_macs, member.saved_bytes) == (150, 300, 40)
    assert member.weights[0].batched_stats.norm == (4.0, 5.0, 6.0, 7.0)


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        ("**.agent_networks", "deep.0.agent_networks"),
        ("deep.**.0.agent_networks", "deep.0.agent_networks"),
        ("**.**.agent_networks.1.2", "deep.0.agent_networks.1.2"),
        ("**.*.2", "deep.0.agent_networks.*.2"),
        ("**.agent_networks.2.**.0", "deep.0.agent_networks.2.0"),
        ("**.head", "head"),
    ],
)
def test_two_stars_span_any_levels(pattern, path):
    summary = summarize(Holder(deep=nn.Sequential(team()), head=nn.Linear(2, 2)))
    assert summary[pattern] == summary[path]


def test_two_stars_list_their_matches_or_the_nearest_paths():
    summary = summarize(team_sac())
    with pytest.raises(KeyError, match=r"matches 3 layers.*'actor_network.*'qvalue_network\.\*"):
        summary["**.agent_networks"]
    with pytest.raises(KeyError, match="Nearest paths"):
        summary["**.agent_network"]
    with pytest.raises(KeyError, match="no layer"):
        summary["actor_network.**.agent_networks.3"]
    assert summary["qvalue_network.**.agent_networks"].copies == 6


def test_two_stars_take_a_shared_module_once_and_survive_cycles():
    shared = Holder(inner=mlp(2, 2))
    model = Holder(first=shared, second=shared)
    shared.owner = model
    summary = summarize(model)
    assert summary["**.inner"].path == "first.inner"
    assert summary["second.**.inner"].path == "second.inner"


def test_a_layer_that_is_called_two_stars_is_found_by_name():
    assert summarize(nn.ModuleDict({"**": nn.ReLU(), "b": nn.Tanh()}))["**"].type == "ReLU"
