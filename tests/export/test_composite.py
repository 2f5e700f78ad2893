"""One agent of a policy whose action has several parts."""

import pytest
import tensordict
import torch
from nets import team
from packaging.version import Version
from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    InteractionType,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torchrl.modules import ProbabilisticActor, TanhDelta

from vmapinfo import export_torch


@pytest.mark.parametrize("group", [(), ("agents",)])
@pytest.mark.parametrize("places", [((), ()), (("action",), ("action",)), (("legs",), ("arm",))])
def test_the_file_has_every_part_of_the_action_and_nothing_else(group, places, tmp_path):
    seen, params = (*group, "observation"), (*group, "params")
    keys = {"move": (*group, *places[0], "move"), "aim": (*group, *places[1], "aim")}
    parts = [(*params, "move", "logits"), (*params, "aim", "param")]
    net = TensorDictSequential(
        TensorDictModule(team(6, 6), [seen], [(*group, "hidden")]),
        TensorDictModule(lambda x: (x[..., :4], x[..., 4:]), [(*group, "hidden")], parts),
    )
    kinds = {"move": torch.distributions.Categorical, "aim": TanhDelta}
    actor = ProbabilisticActor(
        net,
        [params],
        list(keys.values()),
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": kinds, "name_map": keys},
        return_log_prob=Version(tensordict.__version__) >= Version("0.15"),  # 0.11 cannot trace it
    )
    clamp = TensorDictModule(lambda aim: aim.clamp(-0.1, 0.1), [keys["aim"]], [keys["aim"]])
    policy, x = TensorDictSequential(actor, clamp), torch.randn(4, 3, 6)
    data = TensorDict({seen: x}, [4])
    robot = torch.export.load(export_torch(policy, data, agent=1, to=tmp_path / "a.pt2")).module()
    with set_interaction_type(InteractionType.DETERMINISTIC):
        right = {".".join(key): policy(data.clone())[key][:, 1] for key in keys.values()}
    torch.testing.assert_close(robot({".".join(seen): x[:, 1]}), right)
