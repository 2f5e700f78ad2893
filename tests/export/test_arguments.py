"""The tensors among a forward's arguments are the file's inputs, and all else is constant."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from exported import OnnxFile, program_of
from nets import Holder, team
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.data import Composite, Unbounded
from torchrl.envs import PendulumEnv
from versions import skip_on_torch_2_7

from vmapinfo import VmapinfoError, export_onnx, export_torch

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Seen:
    arm: torch.Tensor
    gain: float


def loaded(tmp_path, *arguments, **options):
    return torch.export.load(export_torch(*arguments, to=tmp_path / "a.pt2", **options)).module()


def test_inputs_are_named_after_the_keys_that_lead_to_them(tmp_path):
    def forward(_, x, seen, flag, *, state, mode):
        assert (flag, mode, seen["none"], state["unit"]) == (True, "add", None, "m")
        parts = [x, seen["a"]["b"], *seen["list"], seen["pair"].right, state["h"]]
        total = sum(at * part for at, part in enumerate(parts, 1))
        return total + seen["own"].gain * seen["own"].arm

    x = torch.zeros(3, 2)  # one tensor in every place, which must not tie the inputs
    seen = {"a": {"b": x}, "list": [x, x], "pair": Pair(1, x), "own": Seen(x, 7.0), "none": None}
    keywords = {"state": TensorDict({"h": x, "unit": "m"}, [3]), "mode": "add"}
    file = loaded(tmp_path, Holder(forward), x, seen, True, input_kwargs=keywords)
    names = ["input", "a.b", "list.0", "list.1", "pair.right", "state.h", "own.arm"]
    feed = {name: torch.randn(4, 2) for name in [*names[:5], "own.arm", "state.h"]}
    assert_close(file(feed)["output"], sum(at * feed[name] for at, name in enumerate(names, 1)))
    assert seen["a"]["b"] is x


def test_an_input_may_have_its_batch_second_or_not_at_all(tmp_path):
    model = Holder(lambda _, x, state, mix, heat: (x @ mix + state.sum(0)) * heat)
    x, state, mix, heat = torch.rand(4, 6), torch.rand(2, 4, 6), torch.rand(6, 6), torch.tensor(2.0)
    file = loaded(tmp_path, model, x, state, input_kwargs={"mix": mix, "heat": heat})
    feed = {"input_0": x[:3], "input_1": state[:, :3], "mix": -mix, "heat": heat + 1}
    assert_close(file(feed)["output"], model(*feed.values()))


def test_sizes_by_keyword_reach_their_keywords(tmp_path):
    model = Holder(lambda _, a, b, scale: a - scale * b)
    file = loaded(tmp_path, model, input_size={"b": (2, 1), "a": (2, 3)}, input_kwargs={"scale": 2})
    a, b = torch.randn(4, 3), torch.randn(4, 1)
    assert_close(file({"input_0": b, "input_1": a})["output"], a - 2 * b)


def test_a_tensordict_module_takes_its_keys_as_keywords(tmp_path):
    model, x = TensorDictModule(torch.tanh, [("arm", "angle")], ["action"]), torch.randn(3, 2)
    file = loaded(tmp_path, model, input_kwargs={"arm_angle": x})
    assert_close(file({"arm.angle": x}), {"action": x.tanh()})


def test_an_agent_of_a_method_with_a_dict(tmp_path):
    skip_on_torch_2_7("fixes the batch of this graph")

    class Robots(nn.Module):
        def act(self, seen, gain):
            return self.net(seen["own"] + seen["wind"][:, None]) * gain

    model, seen = Robots(), {"own": torch.randn(4, 3, 6), "wind": torch.randn(4, 6)}
    model.net = team()
    agent = loaded(tmp_path, model.act, seen, 2.0, agent=1)
    assert_close(agent(seen | {"own": seen["own"][:, 1]})["output"], model.act(seen, 2.0)[:, 1])


def test_inputs_without_a_tensor_are_refused(tmp_path):
    with pytest.raises(ValueError, match="must hold a tensor"):
        loaded(tmp_path, Holder(lambda _, n: torch.ones(n)), 3)


def test_a_stable_baselines_policy(tmp_path):
    policies = pytest.importorskip("stable_baselines3.common.policies")
    spaces = pytest.importorskip("gymnasium.spaces")
    pytest.importorskip("onnxruntime")
    seen = spaces.Dict(arm=spaces.Box(-1, 1, (4,)), goal=spaces.Box(-1, 1, (2,)))
    policy = policies.MultiInputActorCriticPolicy(seen, seen["goal"], lambda _: 0.1, net_arch=[])
    seen, file = {"arm": torch.rand(3, 4), "goal": torch.rand(3, 2)}, tmp_path / "a.onnx"
    export_onnx(policy, seen, input_kwargs={"deterministic": True}, to=file)
    assert_close(tuple(OnnxFile(file)(seen).values()), policy(seen, deterministic=True))


def test_a_policy_that_samples_is_told_of_its_flag(tmp_path):
    class Sampling(nn.Module):
        def forward(self, x, deterministic=False):
            return x if deterministic else torch.rand_like(x)

    with pytest.raises(VmapinfoError, match=r"input_kwargs=\{'deterministic': True\}"):
        loaded(tmp_path, Sampling(), torch.ones(1, 2), batch=1)


@pytest.mark.parametrize("tap", [lambda y: y.retain_grad(), lambda y: y.register_hook(torch.neg)])
@pytest.mark.parametrize("agent", [None, 1])
def test_a_forward_that_taps_its_gradients(tmp_path, tap, agent):
    def run(self, x):
        tap(y := self.net(x))
        return y

    model, x = Holder(run, net=team()), torch.randn(4, 3, 6)
    own = slice(None) if agent is None else agent
    file = loaded(tmp_path, model, x, agent=agent)
    assert_close(file({"input": x[:, own]})["output"], model(x)[:, own])


def test_a_forward_that_differentiates_is_refused(tmp_path):
    def run(self, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(self.net(x).sum(), x)[0]

    with pytest.raises(VmapinfoError, match=r"computes gradients.*Export a layer"):
        loaded(tmp_path, Holder(run, net=nn.Linear(6, 1)), torch.randn(4, 6))


def test_a_key_may_lead_to_a_group_or_a_constant():
    def act(seen, mode):
        return seen["arm"] * seen["goal", "near"] * len(mode)

    policy = TensorDictModule(act, ["seen", "mode"], ["action"])
    arm, near = torch.randn(2, 4, 3)
    data = TensorDict({"seen": {"arm": arm, "goal": {"near": near}}, "mode": "fast"}, [4])
    file = program_of(policy, data)
    assert_close(file({"seen.arm": arm, "seen.goal.near": near}), {"action": 4 * arm * near})


@pytest.mark.parametrize(("name", "dtype"), [("pixels", torch.uint8), ("action_mask", torch.bool)])
def test_made_up_images_and_masks_vary_enough_to_show_a_fault(tmp_path, name, dtype):
    def act(x):
        return x.float().roll(1 if torch.compiler.is_compiling() else 0, -1)

    env = PendulumEnv()
    env.observation_spec = Composite({name: Unbounded((8,), dtype=dtype)})
    with pytest.raises(VmapinfoError, match="does not match"):
        loaded(tmp_path, TensorDictModule(act, [name], ["action"]), env=env)
