"""One seeded ensemble, written in many styles, with meaningless names and colliding sizes."""

import copy
import random
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from nets import Holder
from tensordict import from_modules
from torch import nn
from torch.nn.utils import parameters_to_vector

NAMES = "a bias weight pos value scale k head gamma embed q w9 table target_z".split()
MODULE_NAMES = "target expert agent critic net".split()
KEYS = "red green blue pink grey".split()


@dataclass
class Ensemble:
    """``model(x)`` has a row for each of ``members``, which follow ``trunk``."""

    model: nn.Module
    x: torch.Tensor
    trunk: nn.Module
    members: list

    @property
    def outputs(self):
        return torch.stack([member(self.trunk(self.x)) for member in self.members]).detach()

    @property
    def vectors(self):
        return torch.stack([parameters_to_vector(m.parameters()) for m in self.members]).detach()


def _matmul(h, w, b):
    return h @ w.mT + b[:, None]


def _baddbmm(h, w, b):
    return torch.baddbmm(b[:, None], h.expand(len(w), -1, -1), w.mT)


def _bmm(h, w, b):
    return torch.bmm(w, h.expand(len(w), -1, -1).mT).mT + b.unsqueeze(1)


def _einsum(h, w, b):
    source = "bi" if h.dim() == 2 else "ebi"
    return (torch.einsum(f"{source},eoi->beo", h, w) + b).transpose(0, 1)


def _vmap(h, w, b):
    return torch.vmap(F.linear, (None if h.dim() == 2 else 0, 0, 0))(h, w, b)


def _chunked(h, w, b):
    return torch.vmap(F.linear, (None if h.dim() == 2 else 0, 0, 0), chunk_size=2)(h, w, b)


def _slices(h, w, b):
    rows = [F.linear(h if h.dim() == 2 else h[e], w[e], b[e]) for e in range(len(w))]
    return torch.stack(rows)


def _grouped_conv(h, w, b):
    channels = h.expand(len(w), -1, -1).transpose(0, 1).flatten(1)[..., None]
    y = F.conv1d(channels, w.flatten(0, 1)[..., None], b.flatten(), groups=len(w))
    return y.view(len(y), len(w), -1).transpose(0, 1)


LAYERS = {
    "matmul": _matmul,
    "baddbmm": _baddbmm,
    "bmm": _bmm,
    "einsum": _einsum,
    "vmap": _vmap,
    "chunked": _chunked,
    "slices": _slices,
    "grouped conv": _grouped_conv,
}


def _raw(style, members, rng):
    """The stacked weights as parameters, each with its dimensions in any order."""
    stacked = list(torch.func.stack_module_state(members)[0].values())
    names, orders, stored = rng.sample(NAMES, len(stacked)), [], {}
    for name, tensor in zip(names, stacked, strict=True):
        orders.append(order := rng.sample(range(tensor.dim()), tensor.dim()))
        stored[name] = nn.Parameter(tensor.detach().permute(order).contiguous())
    size = len(members)
    layers = [LAYERS.get(style) or rng.choice(list(LAYERS.values())) for _ in stacked[::2]]

    def weights(self):
        found = [
            getattr(self, name).movedim(list(range(len(order))), order)
            for name, order in zip(names, orders, strict=True)
        ]
        return list(zip(found[::2], found[1::2], strict=True))

    def by_layer(self, h):
        for at, (layer, pair) in enumerate(zip(layers, weights(self), strict=True)):
            h = layer(h.tanh() if at else h, *pair)
        return h

    def by_member(self, x):
        rows = []
        for e in range(size):
            h = x
            for at, (w, b) in enumerate(weights(self)):
                h = (h.tanh() if at else h) @ w[e].T + b[e]
            rows.append(h)
        return torch.stack(rows)

    return Holder(by_member if style == "loop" else by_layer, **stored)


class _Template(nn.Module):
    def __init__(self, members):
        super().__init__()
        self.params = from_modules(*members, as_module=True)
        vars(self)["module"] = copy.deepcopy(members[0]).to("meta")

    def forward(self, x):
        def one(weights):
            with weights.to_module(self.module):
                return self.module(x)

        return torch.vmap(one)(self.params)


def _listed(members, rng):
    name, nets = rng.choice(["fcs", "layers", *MODULE_NAMES]), nn.ModuleList(copy.deepcopy(members))
    return Holder(lambda self, x: torch.stack([n(x) for n in getattr(self, name)]), **{name: nets})


def _one_by_one(h, layers):
    return torch.stack([layer(h if h.dim() == 2 else h[e]) for e, layer in enumerate(layers)])


def _stored(layers):
    """Each member's weight and bias, as new parameters."""
    return [
        [nn.Parameter(getattr(one, n).detach().clone()) for one in layers]
        for n in ("weight", "bias")
    ]


def _in_module_list(layers, rng):
    return Holder(lambda m, h: _one_by_one(h, m.own), own=nn.ModuleList(layers))


def _in_module_dict(layers, rng):
    """Its keys are in another order than the members."""
    keys = KEYS[: len(layers)]
    own = nn.ModuleDict(rng.sample(list(zip(keys, layers, strict=True)), len(keys)))
    return Holder(lambda m, h: _one_by_one(h, [m.own[key] for key in keys]), own=own)


def _in_attributes(layers, rng):
    names = rng.choice([KEYS, [f"head_{at}" for at in range(5)]])[: len(layers)]
    attributes = dict(zip(names, layers, strict=True))
    return Holder(lambda m, h: _one_by_one(h, [getattr(m, name) for name in names]), **attributes)


def _in_parameter_lists(layers, rng):
    def loop(m, h):
        return _slices(h, m.w, m.b)

    def stacked(m, h):
        return _matmul(h, torch.stack(list(m.w)), torch.stack(list(m.b)))

    w, b = map(nn.ParameterList, _stored(layers))
    return Holder(rng.choice([loop, stacked]), w=w, b=b)


def _in_parameter_dicts(layers, rng):
    keys = KEYS[: len(layers)]
    w, b = (nn.ParameterDict(dict(zip(keys, own, strict=True))) for own in _stored(layers))
    return Holder(lambda m, h: _slices(h, [m.w[k] for k in keys], [m.b[k] for k in keys]), w=w, b=b)


def _in_a_convolution(layers, rng):
    size, (n_out, n_in) = len(layers), layers[0].weight.shape
    conv = nn.Conv1d(size * n_in, size * n_out, 1, groups=size)
    conv.weight.data = torch.cat([layer.weight.detach() for layer in layers])[..., None]
    conv.bias.data = torch.cat([layer.bias.detach() for layer in layers])

    def run(m, h):
        channels = h.expand(size, -1, -1).transpose(0, 1).flatten(1)[..., None]
        return m.conv(channels).view(-1, size, n_out).transpose(0, 1)

    return Holder(run, conv=conv)


def _in_one_weight(layers, rng):
    w, b = (nn.Parameter(torch.stack(own).detach()) for own in _stored(layers))
    layer = rng.choice(list(LAYERS.values()))
    return Holder(lambda m, h: layer(h, m.w, m.b), w=w, b=b)


CONTAINERS = {
    "module lists": _in_module_list,
    "module dicts": _in_module_dict,
    "attributes": _in_attributes,
    "parameter lists": _in_parameter_lists,
    "parameter dicts": _in_parameter_dicts,
    "convolutions": _in_a_convolution,
    "batched layers": _in_one_weight,
}
STYLES = (*LAYERS, *CONTAINERS, "mixed", "mixed containers", "loop", "list", "template")


def _by_layer(style, members, rng):
    """A module for each layer of all members, under names that would mislead."""
    names = rng.sample(MODULE_NAMES, len(members[0][::2]))
    stages = {}
    for at, name in enumerate(names):
        keep = CONTAINERS.get(style) or rng.choice(list(CONTAINERS.values()))
        stages[name] = keep([copy.deepcopy(member[2 * at]) for member in members], rng)

    def run(self, h):
        for at, name in enumerate(names):
            h = getattr(self, name)(h.tanh() if at else h)
        return h

    return Holder(run, **stages)


def ensemble(style, seed):
    rng = random.Random(f"{style} {seed}")
    torch.manual_seed(seed)
    size = rng.randint(2, 5)
    sizes = [size, size, 2, 3, 4, 6]
    widths = [rng.choice(sizes) for _ in range(rng.randint(2, 3))] + [rng.choice([1, *sizes])]

    def member():
        layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
        return nn.Sequential(*layers[:-1])

    members = [member() for _ in range(size)]
    trunk = nn.Linear(widths[0], widths[0]) if rng.random() < 0.5 else nn.Identity()
    if style == "template":
        team = _Template(members)
    elif style in (*CONTAINERS, "mixed containers"):
        team = _by_layer(style, members, rng)
    else:
        team = _listed(members, rng) if style == "list" else _raw(style, members, rng)
    x = torch.randn(rng.choice([size, 7]), widths[0])
    model = nn.Sequential(OrderedDict(zip(rng.sample(MODULE_NAMES, 2), (trunk, team), strict=True)))
    return Ensemble(model, x, trunk, members)
