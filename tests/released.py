"""The models that tests/data/released was stored from.

Names that end in "_v3" are by the release at commit 7152121, those in "_v2" by that at 18708e6, and
the others by that at 8d9b3c5.
"""

import torch
from nets import BatchedLinear, ensemble, observations, policy, team, team_sac, transitions


def _filled(model):
    """Weights that do not depend on a generator, which may change between torch releases."""
    for weight in (*model.parameters(), *model.buffers()):
        steps = torch.arange(weight.numel(), dtype=weight.dtype)
        weight.data.copy_((steps % 17 - 8).view_as(weight) / 16)
    return model


class Doubling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = team()

    def twice(self, x):
        return 2 * self.net(x)


TRACED = {
    "policy": lambda: (_filled(policy(team(6, 4))), observations(4, 3)),
    "loss": lambda: (_filled(team_sac()), transitions(4, 3)),
    "step_v2": lambda: (_filled(team_sac()), transitions(4, 3)),
    "step_v3": lambda: (_filled(team_sac()), transitions(4, 3)),
    "batched_v3": lambda: (
        {"agents": _filled(team()), "q": _filled(BatchedLinear(6, 2, 4))},
        {"agents": torch.randn(5, 3, 6), "q": torch.randn(4, 5, 6)},
    ),
}
OPTIONS = {
    name: {"backward": True, "optimizer": torch.optim.Adam} for name in ("step_v2", "step_v3")
}
UNSTACKED = {
    "team": lambda: (_filled(team()), torch.randn(4, 3, 6)),
    "shared_team": lambda: (_filled(team(share=True)), torch.randn(4, 3, 6)),
    "ensemble": lambda: (_filled(ensemble()), observations(4)),
}
UNSTACKED |= {f"{name}_{v}": build for name, build in UNSTACKED.items() for v in ("v2", "v3")}
UNSTACKED["list_v2"] = UNSTACKED["list_v3"] = lambda: ([_filled(team())], torch.randn(4, 3, 6))
UNSTACKED["method_v3"] = lambda: (_filled(Doubling()).twice, torch.randn(4, 3, 6))
