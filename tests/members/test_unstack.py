import copy
import pickle

import pytest
import torch
from hypothesis import given
from nets import (
    CustomTeam,
    Functional,
    as_child,
    ensemble,
    mlp,
    normed,
    observations,
    policy,
    team,
    team_sac,
    team_specs,
    transitions,
)
from oracles import snapshot
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.testing import assert_close
from zoo import ZOO

from vmapinfo import VmapinfoError, extract, unstack


@given(team_specs)
def test_it_computes_and_prints_as_the_twin(spec):
    net, x = spec.build(), spec.input()
    unstacked = unstack(net)
    assert_close(unstacked(x), net(x))
    assert repr(unstacked) == repr(spec.twin())
    assert list(unstacked.state_dict()) == list(spec.twin().state_dict())


@pytest.mark.parametrize("share", [False, True])
def test_hooks_see_plain_tensors(share):
    unstacked, seen = unstack(team(share=share)), []
    unstacked.agent_networks[0][0].register_forward_hook(
        lambda _m, _i, out: seen.append(out.detach().numpy().shape)
    )
    unstacked(torch.randn(4, 3, 6))
    assert seen == [(4, 8)] * (3 if share else 1)


def test_the_users_own_hooks_keep_their_records():
    net, seen = team(), []
    net.register_forward_hook(lambda *_: seen.append(1))
    unstack(net)(torch.randn(4, 3, 6))
    assert seen == [1]


def test_weights_follow_optimizer_steps_but_gradients_stay_apart():
    net, x = team(), torch.randn(4, 3, 6)
    unstacked = unstack(net)
    unstacked(x).sum().backward()
    assert all(p.grad is None for p in net.parameters())
    net(x).sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    assert_close(unstacked(x), net(x))
    unstacked.double()
    assert all(p.dtype is torch.float32 for p in net.parameters())


@pytest.mark.parametrize("share", [False, True])
def test_a_training_forward_leaves_the_originals_statistics(share):
    net = CustomTeam(
        lambda: nn.Sequential(nn.BatchNorm1d(3), nn.Linear(6, 2)) if share else normed(),
        share=share,
    )
    x = torch.randn(5, 3, 6)
    before = snapshot(net)
    out = unstack(net)(x)
    assert snapshot(net) == before
    assert_close(out, net(x))


def test_a_subclass_keeps_its_own_forward():
    class Doubling(CustomTeam):
        def forward(self, x):
            return 2 * super().forward(x)

    net, x = Doubling(lambda: mlp(6, 2)), torch.randn(4, 3, 6)
    assert_close(unstack(net)(x), net(x))


@pytest.mark.parametrize(
    ("build", "batch", "key"),
    [
        (lambda: policy(team(6, 4)), (5, 3), "action"),
        (ensemble, (5,), "out"),
        (lambda: ensemble(expand_input=False), (4, 5), "out"),
        (lambda: ensemble(team()), (5, 3), "out"),
    ],
)
def test_tensordict_models(build, batch, key):
    model, data = build(), observations(*batch)
    with set_interaction_type(InteractionType.DETERMINISTIC):
        ours, theirs = unstack(model)(data.clone()), model(data.clone())
    assert ours.batch_size == theirs.batch_size
    assert_close(ours[key], theirs[key])


@pytest.mark.parametrize(
    "name", [name for name in ("tdmpc2_q_ensemble", "vmap_module") if name in ZOO]
)
def test_other_torchrl_ensembles(name):
    case = ZOO[name](3)
    key = case.model.out_keys[0]
    assert_close(
        unstack(case.model)(case.inputs[0].clone())[key], case.model(case.inputs[0].clone())[key]
    )


def test_an_unknown_convention_keeps_its_members_and_says_why_it_cannot_run():
    model, x = Functional(as_child), torch.randn(3, 6)
    unstacked = unstack(model)
    assert_close(torch.stack([member(x) for member in unstacked.base]), model(x))
    with pytest.raises(VmapinfoError, match="calling convention"):
        unstacked(x)
    with pytest.raises(VmapinfoError, match="SACLoss cannot run"):
        unstack(team_sac())(transitions(2, 3))


def test_it_can_be_copied_and_pickled():
    net, x = team(), torch.randn(4, 3, 6)
    for duplicate in (copy.deepcopy(unstack(net)), pickle.loads(pickle.dumps(unstack(net)))):
        assert_close(duplicate(x), net(x))


def shifted(model):
    return {key: value + 1 for key, value in model.state_dict().items()}


@pytest.mark.parametrize("share", [False, True])
def test_loading_writes_running_statistics_through(share):
    net = nn.Sequential(CustomTeam(normed, share=share), nn.BatchNorm1d(3, affine=False)).eval()
    unstacked = unstack(net)
    unstacked.load_state_dict(state := shifted(unstacked))
    assert_close(unstack(net).state_dict(), state)


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="this torch cannot script a model")
def test_a_scripted_layer_writes_through_too():
    net = nn.Sequential(torch.jit.script(nn.BatchNorm1d(2)))
    unstack(net).load_state_dict(state := shifted(net))
    assert_close(net.state_dict(), state)


def test_only_what_is_loaded_is_written_through():
    net = CustomTeam(normed)
    unstacked, right = unstack(net), copy.deepcopy(unstack(net).state_dict())
    unstacked(torch.randn(5, 3, 6))  # moves its own statistics
    state = {
        key: value for key, value in shifted(unstacked.agent_networks[1]).items() if "var" in key
    }
    unstacked.agent_networks[1].load_state_dict(state, strict=False)
    right |= {f"agent_networks.1.{key}": value for key, value in state.items()}
    assert state
    assert_close(unstack(net).state_dict(), right)


@pytest.mark.parametrize(
    "part",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double().float(),
        lambda model: extract(model, 1),
        lambda model: (model.load_state_dict(shifted(model), assign=True), model)[1],
    ],
)
def test_statistics_part_from_the_original_when_the_weights_do(part):
    net = CustomTeam(normed)
    before, other = snapshot(net), part(unstack(net))
    other.load_state_dict(shifted(other))
    assert snapshot(net) == before


def test_the_hook_that_writes_through_has_a_public_name():
    data = pickle.dumps(unstack(nn.BatchNorm1d(2)))
    assert b"WriteThrough" in data and b"vmapinfo._" not in data
