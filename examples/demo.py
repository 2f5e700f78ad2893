"""Summaries of real multi-agent nets."""

from tensordict.nn import TensorDictModule
from torchrl.data import Bounded
from torchrl.modules import MultiAgentConvNet, MultiAgentMLP, ValueOperator
from torchrl.objectives import TD3Loss

from vmapinfo import summarize


def team(n_in, n_out, centralized):
    return MultiAgentMLP(
        n_in, n_out, 3, centralized=centralized, share_params=False, depth=1, num_cells=64
    )


print("A shared net whose first layer is still lazy:\n")
summarize(MultiAgentConvNet(2, centralized=True, share_params=True)).show()

print("\nSeparate agents, traced on a batch of 8:\n")
net = MultiAgentConvNet(3, centralized=False, share_params=False)
summarize(net, input_size=(8, 3, 4, 84, 84)).show()

print("\nA loss, which stacks the critics again and keeps targets:\n")
actor = TensorDictModule(team(18, 2, centralized=False), ["observation"], ["action"])
critic = ValueOperator(team(20, 1, centralized=True), ["observation", "action"])
summarize(TD3Loss(actor, critic, action_spec=Bounded(-1, 1, (2,)))).show()
