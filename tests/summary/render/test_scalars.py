import math

import pytest
import torch
from made_up import routed_step
from nets import Holder, team, team_sac
from tensordict import TensorDict
from torch import nn

from vmapinfo import summarize


def norm(tensors):
    return pytest.approx(torch.cat([t.detach().flatten() for t in tensors]).norm().item(), rel=1e-5)


def test_each_agent_has_its_weight_and_gradient_norm():
    net = team()
    net(torch.randn(4, 3, 6)).square().sum().backward()
    scalars = summarize(net, stats=True).scalars()
    weights = list(net.parameters())
    assert scalars["agent_networks/agent_1/weight_norm"] == norm(w[1] for w in weights)
    assert scalars["agent_networks/agent_2/grad_norm"] == norm(w.grad[2] for w in weights)
    assert (scalars["params"], scalars["weight_norm"]) == (222, norm(weights))
    assert {type(value) for value in scalars.values()} == {float}
    assert "macs" not in scalars


def test_nested_members_count_for_each_level_and_targets_for_none():
    loss = team_sac()
    scalars = summarize(loss, stats=True).scalars()
    critics = list(loss.qvalue_network_params.values(True, True))
    assert scalars["qvalue_network/critic_1/weight_norm"] == norm(w[1] for w in critics)
    key = "qvalue_network/critic_1/agent_2/weight_norm"
    assert scalars[key] == norm(w[1, 2] for w in critics)
    assert not [key for key in scalars if key.startswith("target_qvalue")]


def test_a_tied_weight_counts_once():
    model = Holder(a=nn.Linear(3, 3), b=nn.Linear(3, 3), net=team(share=True))
    model.b.weight = model.a.weight
    scalars = summarize(model, stats=True).scalars()
    assert scalars["weight_norm"] == norm(model.parameters())
    assert scalars["net/shared/weight_norm"] == norm(model.net.parameters())


def test_a_weight_that_members_share_counts_once_for_the_model():
    layer = nn.Linear(3, 3)
    scalars = summarize(layer, params=TensorDict.from_module(layer).expand(4), stats=True).scalars()
    assert scalars["weight_norm"] == norm(layer.parameters())
    assert scalars["member_3/weight_norm"] == norm(layer.parameters())


def test_a_step_and_experts():
    scalars = routed_step().scalars()
    assert (scalars["memory/peak"], scalars["backward_macs"]) == (1000, 600)
    assert scalars["team/agent_1/expert_2/weight_norm"] == 6
    assert scalars["weight_norm"] == pytest.approx(math.sqrt(1 + 4))
