"""watch's target_distance, against distances taken by hand."""

import copy

import pytest
import torch
from nets import BatchedLinear, Holder, mlp, q_value, ready, team, team_sac
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import DDPGLoss

from vmapinfo import watch


def distances(model, trained=None, meanwhile=lambda: None, **options):
    """Those that one step with random gradients logs."""
    weights = [p for p in (trained or model).parameters() if p.requires_grad]
    optimizer, logged = torch.optim.SGD(weights, 0.1), {}
    with watch(model, optimizer, log=lambda scalars, _: logged.update(scalars), **options):
        meanwhile()
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        optimizer.step()
    found = {key.rpartition("/"): value for key, value in logged.items()}
    return {key[0]: value for key, value in found.items() if key[2] == "target_distance"}


def apart(online, target, at=()):
    weights = [
        part.values(True, True) if hasattr(part, "batch_size") else part.parameters()
        for part in (online, target)
    ]
    gaps = [(a[at] - b[at]).flatten() for a, b in zip(*weights, strict=True)]
    return pytest.approx(torch.cat(gaps).norm().item(), rel=1e-5)


def test_critics_of_agents_in_a_loss():
    loss = team_sac()
    found = distances(loss)
    stores = loss.qvalue_network_params, loss.target_qvalue_network_params
    assert found == {
        f"qvalue_network/critic_{c}/agent_{a}": apart(*stores, (c, a))
        for c in range(2)
        for a in range(3)
    }


def test_networks_without_members_in_a_loss():
    actor = TensorDictModule(mlp(6, 8, 2), ["observation"], ["action"])
    loss = ready(DDPGLoss(actor, q_value(mlp(8, 8, 1)), delay_actor=True))
    assert distances(loss) == {
        name: apart(getattr(loss, f"{name}_params"), getattr(loss, f"target_{name}_params"))
        for name in ("actor_network", "value_network")
    }


def test_twin_critics_are_told_apart_by_name():
    names = ("q1", "q2", "q2_target", "q1_target", "target")
    model = Holder(**{name: mlp(6, 8, 1).requires_grad_("target" not in name) for name in names})
    assert distances(model) == {
        "q1": apart(model.q1, model.q1_target),
        "q2": apart(model.q2, model.q2_target),
    }


@pytest.mark.parametrize(
    ("build", "options"), [(team, {}), (lambda: BatchedLinear(6, 2, 3), {"members": 3})]
)
def test_members_of_a_hand_made_target(build, options):
    model = Holder(critic=build(), target_critic=build().requires_grad_(False))
    found = list(distances(model, **options).values())
    assert found == [apart(model.critic, model.target_critic, at) for at in range(3)]


def test_members_in_lists():
    online, target = (nn.ModuleList(mlp(6, 8, 1) for _ in range(2)) for _ in range(2))
    found = distances(Holder(critics=online, target_critics=target), online, members=2)
    assert list(found.values()) == list(map(apart, online, target))


def test_a_name_alone_makes_no_target_of_what_is_trained():
    model = Holder(policy_net=mlp(6, 8, 2), target_net=mlp(6, 8, 2))
    assert distances(model) == {}
    found = distances(model, model.policy_net)
    assert found == {"policy_net": apart(model.policy_net, model.target_net)}


def test_a_target_that_is_replaced_by_a_new_copy():
    model = Holder(q=mlp(6, 8, 2), q_target=mlp(6, 8, 2))
    found = distances(model, model.q, lambda: setattr(model, "q_target", copy.deepcopy(model.q)))
    assert found == {"q": apart(model.q, model.q_target)}
