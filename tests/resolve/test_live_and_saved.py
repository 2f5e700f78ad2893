"""A model and its state dict are read by one set of rules, and must give the same figures."""

import inspect

import pytest
import torch
from nets import Holder, policy, q_value, team
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import OneHot
from zoo import ACTIONS, ZOO, actor, critic, plain_actor, value

from vmapinfo import summarize, summarize_checkpoint

# The other stacks of the zoo keep their weights where state_dict() does not look.
STACKS = (
    "team_with_buffers team_in_a_policy team_that_has_run team_deep_copied ensemble_module "
    "vmap_module tdmpc2_q_ensemble online_detached_and_target_twins store_without_template "
    "functional_list_item_and_mangled_names functional_closure_and_parameter_list "
    "functional_hidden_template_and_own_parameters agent_that_keeps_its_critic_beside_the_loss "
    "working_layer_beside_look_alike_weights working_layer_under_vmapped_heads "
    "spectral_norm_in_training"
).split()
TIED = [name for name in ZOO if name.endswith(("_trunk", "_twins", "_beside_the_loss"))]


def action_values():
    return modules.QValueActor(nn.Linear(6, 2), in_keys=["observation"], spec=OneHot(2))


def distributional():
    support = torch.linspace(-1, 1, 5)
    return modules.DistributionalQValueActor(modules.MLP(6, (5, 2)), support, spec=OneHot(2))


def world_model():
    def step(key):
        return TensorDictModule(nn.Linear(6, 6), ["observation"], [key])

    return TensorDictSequential(TensorDictSequential(step("state")), step("reward"))


def flow_policy():
    return modules.FlowMatchingPolicy(modules.MLP(9, 2, num_cells=[8]), 2)


def one_step_policy():
    return modules.OneStepPolicy(modules.MLP(8, 2, num_cells=[8]), 2)


def latent_model():
    parts = {
        name: TensorDictModule(nn.Linear(6, 4), ["observation", "action"], [name])
        for name in ("encoder", "dynamics", "reward_head")
    }
    return Holder(**parts)


def policy_prior():
    return TensorDictModule(nn.Linear(4, 2), ["latent"], list("abcde"))


PARTS = {
    "actor_network": actor,
    "actor_model": actor,
    "flow_policy": plain_actor,
    "qvalue_network": critic,
    "critic_network": value,
    "value_network": value,
    "value_model": value,
    "discriminator_network": critic,
    "local_value_network": action_values,
    "mixer_network": value,
    "predictor_network": lambda: nn.Linear(6, 4),
    "target_network": lambda: nn.Linear(6, 4),
    "world_model": world_model,
    "model_based_env": lambda: None,
    "action_spec": lambda: ACTIONS,
}
DISCRETE = {"action_space": lambda: "one_hot", "num_actions": lambda: 2}
SPECIAL = {
    "DQNLoss": {"value_network": action_values},
    "DiscreteCQLLoss": {"value_network": action_values},
    "DistributionalDQNLoss": {"value_network": distributional, "gamma": lambda: 0.9},
    "OnlineDTLoss": {"target_entropy": lambda: -2.0},
    "DreamerV3Loss": {
        "model_loss": lambda: build("DreamerV3ModelLoss"),
        "actor_loss": lambda: build("DreamerV3ActorLoss"),
        "value_loss": lambda: build("DreamerV3ValueLoss"),
        "replay_value_loss_weight": lambda: 0.0,
    },
    "TdMpc2Loss": {
        "world_model": latent_model,
        "policy_prior": policy_prior,
        "q_ensemble": lambda: ZOO["tdmpc2_q_ensemble"](1).model,
    },
    "FQLLoss": {"flow_policy": flow_policy, "actor_network": one_step_policy},
}
LOSSES = [
    name
    for name, kind in vars(objectives).items()
    if inspect.isclass(kind) and issubclass(kind, objectives.LossModule)
    if name not in ("LossModule", "ExponentialQuadraticCost")  # no weights
]


def build(name):
    kind = getattr(objectives, name)
    takes = {arg for cls in kind.__mro__[:-1] for arg in inspect.signature(cls.__init__).parameters}
    parts = {**PARTS, **DISCRETE, **SPECIAL.get(name, {})}
    if name == "TQCLoss":  # it takes fewer arguments than its base class
        takes = inspect.signature(kind).parameters
    return kind(**{arg: part() for arg, part in parts.items() if arg in takes})


def figures(summary):
    """Dreamer's actor loss keeps its value model unregistered, and so out of its file."""
    unsaved = sum(layer.params for layer in summary.layers() if "unregistered" in layer.tags)
    return summary.params - unsaved, summary.target_params


def state_dicts_keep_ties():
    net = team(share=True)
    return net.state_dict()["params.0.bias"].data_ptr() == net.params["0", "bias"].data_ptr()


def assert_file_agrees(model, file):
    torch.save(model.state_dict(), file)
    assert figures(summarize_checkpoint(file)) == figures(summarize(model))


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_of_torchrl(name, tmp_path):
    assert_file_agrees(build(name), tmp_path / "loss.pt")


@pytest.mark.parametrize("name", [n for n in ZOO if n in STACKS or n.startswith("loss_")])
def test_the_stacks_of_the_zoo(name, tmp_path):
    if name in TIED and not state_dicts_keep_ties():
        pytest.skip("this tensordict saves a copy of each tied weight")
    case = ZOO[name](2)
    torch.save(case.model.state_dict(), tmp_path / "a.pt")
    assert figures(summarize_checkpoint(tmp_path / "a.pt")) == (case.params, case.targets)


def test_exploration_schedules_and_noise_are_not_params(tmp_path):
    noisy = TensorDictModule(modules.NoisyLinear(6, 2), ["observation"], ["action"])
    model = TensorDictSequential(noisy, modules.EGreedyModule(OneHot(2)))
    torch.save(model.state_dict(), tmp_path / "a.pt")
    assert summarize_checkpoint(tmp_path / "a.pt").params == 2 * 14


def test_a_loss_of_teams_with_bounds(tmp_path):
    loss = objectives.TD3Loss(policy(team(6, 4)), q_value(team(8, 1)), action_spec=ACTIONS)
    assert_file_agrees(loss, tmp_path / "loss.pt")
