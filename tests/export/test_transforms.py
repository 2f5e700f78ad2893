"""The transforms that a policy was trained behind go into its file, or are named."""

import pytest
import torch
from exported import act, program_of
from nets import team
from oracles import snapshot
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import envs

from vmapinfo import VmapinfoError, export_torch

pytest.importorskip("vmas")

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNorm")

SEEN, ACTION = ("agents", "observation"), ("agents", "action")
POLICY = TensorDictModule(team(18), [SEEN], [ACTION])


def behind(*transforms):
    """An environment that also keeps the raw observation, and counts what the policy ignores."""
    env = envs.TransformedEnv(envs.VmasEnv("navigation", num_envs=4, n_agents=3, seed=0))
    raw = envs.RenameTransform([SEEN], [("agents", "raw")], create_copy=True)
    for transform in (raw, envs.StepCounter(), *transforms):
        env.append_transform(transform)
    env.rollout(5)
    return env


def norm():
    return envs.ObservationNorm(torch.randn(3, 18), torch.rand(3, 18) + 1, in_keys=[SEEN])


@pytest.mark.parametrize(
    "build",
    [
        lambda: [norm(), envs.ClipTransform([SEEN], low=-1, high=1)],
        lambda: [envs.VecNorm([SEEN])],
        lambda: [envs.VecNormV2([SEEN], reduce_batch_dims=True)],
    ],
)
def test_the_file_takes_raw_observations(build):
    env = behind(*build())
    before = snapshot(env.transform)
    file = program_of(POLICY, env=env, agent=1, transforms=True)
    assert snapshot(env.transform) == before
    assert not getattr(env.transform[-1], "frozen", False)
    getattr(env.transform[-1], "freeze", list)()
    data = env.reset()
    got = file({"agents.observation": data["agents", "raw"][:, 1]})
    assert_close(got["agents.action"], act(POLICY, data)[ACTION][:, 1], atol=1e-4, rtol=1e-3)


def test_transforms_that_are_left_out_are_named(recwarn):
    env = behind(norm())
    with pytest.warns(UserWarning, match="inputs with ObservationNorm, which the file leaves out"):
        program_of(POLICY, env=env)
    recwarn.clear()
    program_of(POLICY, env=env, transforms=False)
    assert not recwarn


def test_a_policy_that_taps_its_gradients_behind_an_unbatched_environment():
    net = torch.nn.Sequential(torch.nn.Flatten(1), torch.nn.Linear(1, 1))
    net.register_forward_hook(lambda _, __, out: out.retain_grad())
    widen = envs.UnsqueezeTransform(-1, in_keys=["th"], out_keys=["seen"])
    env = envs.PendulumEnv().append_transform(widen)
    file = program_of(TensorDictModule(net, ["seen"], ["action"]), env=env, transforms=True)
    assert_close(file({"th": (x := torch.rand(4))})["action"], net(x[:, None]))


def test_transforms_in_workers_are_named_too(tmp_path):
    env = envs.SerialEnv(1, lambda: envs.TransformedEnv(envs.PendulumEnv(), in_worker()))
    policy = TensorDictModule(torch.tanh, ["th"], ["action"])
    with pytest.warns(UserWarning, match="ObservationNorm"):
        export_torch(policy, env=env, to=tmp_path / "a.pt2")
    with pytest.raises(VmapinfoError, match="in its workers"):
        export_torch(policy, env=env, transforms=True, to=tmp_path / "a.pt2")


def in_worker():
    return envs.ObservationNorm(1.0, 2.0, in_keys=["th"])


def test_statistics_that_do_not_exist_yet_are_refused(tmp_path):
    env = behind().append_transform(envs.VecNormV2([SEEN], reduce_batch_dims=True))
    with pytest.raises(VmapinfoError, match="has no statistics"):
        export_torch(POLICY, env=env, transforms=True, to=tmp_path / "a.pt2")


def test_a_transform_with_a_memory_is_refused(tmp_path):
    env = behind(envs.CatFrames(1, dim=-1, in_keys=[SEEN]))
    with pytest.raises(VmapinfoError, match="CatFrames remembers"):
        export_torch(POLICY, env=env, transforms=True, to=tmp_path / "a.pt2")
