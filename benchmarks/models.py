"""The models that are measured, each with the figures that a summary should give."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn


@dataclass
class Work:
    """``twin`` is the model as stock tools need it; None where there is no fair one."""

    model: nn.Module
    twin: nn.Module | None
    params: int
    macs: int | None
    size: tuple[int, ...] | None = None
    data: object = None


class Twin(nn.Module):
    """A multi-agent net written by hand, without vmap."""

    def __init__(self, members):
        super().__init__()
        self.agent_networks = nn.ModuleList(members)

    def forward(self, x):
        return torch.stack([net(x[:, at]) for at, net in enumerate(self.agent_networks)], 1)


def conv_team(agents, rows, with_twin=True):
    from torchrl.modules import ConvNet, MultiAgentConvNet

    net = MultiAgentConvNet(agents, False, False, in_features=4)
    members = (ConvNet(4, num_cells=[32] * 3, kernel_sizes=5, strides=2) for _ in range(agents))
    macs = rows and rows * agents * 32 * 25 * (4 * 40**2 + 32 * 18**2 + 32 * 7**2)
    size = rows and (rows, agents, 4, 84, 84)
    return Work(net, Twin(members) if with_twin else None, agents * 54_496, macs, size)


def _dense(*widths):
    """Params and MACs of one row."""
    macs = sum(a * b for a, b in pairwise(widths))
    return macs + sum(widths[1:]), macs


def _mlp_team(n_in, n_out, central=False):
    from torchrl.modules import MultiAgentMLP

    return MultiAgentMLP(
        n_in, n_out, 3, centralized=central, share_params=False, depth=2, num_cells=256
    )


def mlp_team(rows=1):
    from torchrl.modules import MLP

    params, macs = _dense(18, 256, 256, 4)
    twin = Twin(MLP(18, 4, depth=2, num_cells=256) for _ in range(3))
    return Work(_mlp_team(18, 4), twin, 3 * params, rows * 3 * macs, (rows, 3, 18))


def tiny_team(is_plain=False):
    from torchrl.modules import MLP, MultiAgentMLP

    params, macs = _dense(5, 16, 2)
    twin = Twin(MLP(5, 2, depth=1, num_cells=16) for _ in range(3))
    net = MultiAgentMLP(5, 2, 3, centralized=False, share_params=False, depth=1, num_cells=16)
    return Work(twin if is_plain else net, twin, 3 * params, 3 * macs, (1, 3, 5))


def _actor():
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.modules import ProbabilisticActor, TanhNormal

    net = nn.Sequential(_mlp_team(18, 4), NormalParamExtractor())
    head = TensorDictModule(net, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(
        head, ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )


def tanh_normal_policy(rows=16_384):
    params, macs = _dense(18, 256, 256, 4)
    return Work(_actor(), None, 3 * params, rows * 3 * macs, (rows, 3, 18))


def categorical_policy(rows=16_384, agents=8):
    from tensordict.nn import InteractionType, TensorDictModule
    from torchrl.modules import MultiAgentMLP, ProbabilisticActor

    net = MultiAgentMLP(
        18, 5, agents, centralized=False, share_params=False, depth=2, num_cells=256
    )
    actor = ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )
    params, macs = _dense(18, 256, 256, 5)
    return Work(actor, None, agents * params, rows * agents * macs, (rows, agents, 18))


def with_replay_list(entries):
    work = mlp_team()
    work.model.replay = [(torch.zeros(18), 1, 0.5, torch.zeros(18), False) for _ in range(entries)]
    return work


def sac_loss(rows=1024):
    from tensordict import TensorDict
    from torchrl.data import Bounded
    from torchrl.modules import ValueOperator
    from torchrl.objectives import SACLoss

    critic = ValueOperator(_mlp_team(20, 1, central=True), ["observation", "action"])
    loss = SACLoss(_actor(), critic, action_spec=Bounded(-1, 1, (2,)))
    loss.make_value_estimator(gamma=0.99)
    flag, observation = torch.zeros(rows, 3, 1, dtype=torch.bool), torch.randn(rows, 3, 18)
    after = {"observation": observation, "reward": flag.float(), "done": flag, "terminated": flag}
    data = TensorDict(
        {"observation": observation, "action": torch.zeros(rows, 3, 2), "next": after}, [rows, 3]
    )
    actor, critic = _dense(18, 256, 256, 4), _dense(60, 256, 256, 1)
    # The actor runs twice; each of two critics runs twice online and once as a target.
    return Work(
        loss,
        None,
        3 * actor[0] + 6 * critic[0] + 1,
        rows * 3 * (2 * actor[1] + 6 * critic[1]),
        data=data,
    )


def _conv_and_norm(n_in, n_out, kernel, stride=1):
    return [nn.Conv2d(n_in, n_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(n_out)]


class Bottleneck(nn.Module):
    def __init__(self, n_in, width, stride):
        super().__init__()
        self.conv1, self.bn1 = _conv_and_norm(n_in, width, 1)
        self.conv2, self.bn2 = _conv_and_norm(width, width, 3, stride)
        self.conv3, self.bn3 = _conv_and_norm(width, 4 * width, 1)
        self.relu = nn.ReLU(inplace=True)
        widens = n_in != 4 * width
        self.shortcut = (
            nn.Sequential(*_conv_and_norm(n_in, 4 * width, 1, stride)) if widens else None
        )

    def forward(self, x):
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn3(self.conv3(self.relu(self.bn2(self.conv2(out)))))
        out += x if self.shortcut is None else self.shortcut(x)
        return self.relu(out)


def resnet50(rows):
    layers, n_in = [*_conv_and_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        first = Bottleneck(n_in, width, 1 if width == 64 else 2)
        n_in = 4 * width
        layers.append(
            nn.Sequential(first, *(Bottleneck(n_in, width, 1) for _ in range(blocks - 1)))
        )
    net = nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000)
    ).eval()
    return Work(net, net, 25_557_032, rows * 4_089_184_256, (rows, 3, 224, 224))


class BasicBlock(nn.Module):
    def __init__(self, n_in, width):
        super().__init__()
        stride = width // n_in
        first, second = _conv_and_norm(n_in, width, 3, stride), _conv_and_norm(width, width, 3)
        self.body = nn.Sequential(*first, nn.ReLU(), *second)
        self.shortcut = nn.Sequential(*_conv_and_norm(n_in, width, 1, 2) if stride > 1 else ())

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet18():
    stem = *_conv_and_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = [BasicBlock(*pair) for pair in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))]
    return nn.Sequential(
        *stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    )


def gru(rows=32, steps=200):
    net, weights = nn.GRU(64, 256, batch_first=True), 3 * 256 * (64 + 256)
    return Work(net, net, weights + 6 * 256, rows * steps * weights, (rows, steps, 64))


def lstm(rows, steps):
    net, weights = nn.LSTM(64, 256, batch_first=True), 4 * 256 * (64 + 256)
    return Work(net, net, weights + 8 * 256, rows * steps * weights, (rows, steps, 64))


def transformer(rows=8, steps=128, width=512):
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    net = nn.TransformerEncoder(layer, 6).eval()
    macs = 6 * rows * steps * (12 * width**2 + 2 * steps * width)
    return Work(net, net, 6 * (12 * width**2 + 13 * width), macs, (rows, steps, width))


def long_chain(layers):
    net = nn.Sequential(*(nn.Linear(4, 4) if at % 2 else nn.ReLU() for at in range(layers)))
    return Work(net, None, 10 * layers, 8 * layers, (1, 4))
