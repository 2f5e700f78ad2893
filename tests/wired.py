"""Forwards to edit, and the one-line edits that a person might make to them."""

import ast
import copy
import inspect
import textwrap
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm, self.relu = nn.LayerNorm(WIDTH), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.a(self.norm(x)))
        out = checkpoint(self.b, out, use_reentrant=False) * 0.5
        out += x
        return F.leaky_relu(out, 0.2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        rows, steps, width = x.shape
        q, k, v = self.qkv(x).view(rows, steps, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
        scores = q @ k.transpose(-2, -1) / 2.0
        future = torch.ones(steps, steps, device=x.device).triu(1).bool()
        weights = scores.masked_fill(future, torch.finfo(x.dtype).min).softmax(-1)
        mixed = (weights @ v).transpose(1, 2).reshape(rows * steps, width)
        return self.out(mixed).view(rows, steps, width) + x.sum(0) / rows


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.gate = nn.GRUCell(WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        state, states = x.new_zeros(len(x), WIDTH), []
        for step in range(x.shape[1]):
            gate = torch.sigmoid(self.gate(torch.cat([x[:, step], state], -1)))
            state = gate * self.cell(x[:, step], state) + (1 - gate) * state
            states.append(state)
        return torch.stack(states, 1)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Residual() for _ in range(3))
        self.scale = nn.Parameter(torch.linspace(0.5, 2, WIDTH))
        self.heads = nn.Parameter(torch.randn(3, WIDTH, WIDTH))

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x)) * self.scale
        votes = torch.vmap(partial(F.linear, x))(self.heads)
        return votes.mean(0) - votes.max(0).values.clamp(min=0.1)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        mean, log_std = self.head(F.gelu(self.body(x))).chunk(2, -1)
        chosen = F.one_hot(mean.argmax(-1), WIDTH)
        spread = Normal(mean, log_std.clamp(-0.2, 0.3).exp())
        action = spread.rsample()
        action[..., :2] = x[..., :2].abs()
        return spread.log_prob(action) + F.dropout(chosen * action, 0.1, self.training) ** 2


LAYERS = [Residual, Attention, Recurrent, Tower, Policy]
_OTHER_FUNCTION = {
    "sigmoid": "tanh",
    "tanh": "sigmoid",
    "gelu": "silu",
    "mean": "sum",
    "sum": "mean",
    "softmax": "log_softmax",
    "exp": "abs",
    "abs": "exp",
    "max": "min",
    "triu": "tril",
    "argmax": "argmin",
    "leaky_relu": "elu",
    "relu": "tanh",
    "silu": "relu",
    "a": "b",
}
_OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}


def _replacements(node):
    def changed(**fields):
        return type(node)(**dict(ast.iter_fields(node)) | fields)

    if isinstance(node, (ast.BinOp, ast.AugAssign)) and type(node.op) in _OTHER_OPERATOR:
        yield changed(op=_OTHER_OPERATOR[type(node.op)]())
    if isinstance(node, ast.BinOp):
        yield from (node.left, node.right, changed(left=node.right, right=node.left))
    if isinstance(node, ast.Call):
        yield from (first for first in node.args[:1] if not isinstance(first, ast.Starred))
        yield from [node.func.value] if isinstance(node.func, ast.Attribute) else []
        if len(node.args) > 1:
            yield changed(args=[node.args[1], node.args[0], *node.args[2:]])
    if isinstance(node, ast.Attribute) and node.attr in _OTHER_FUNCTION:
        yield changed(attr=_OTHER_FUNCTION[node.attr])
    if isinstance(node, ast.Constant) and type(node.value) in (int, float, bool):
        value = node.value
        yield ast.Constant(not value if type(value) is bool else value + 1)
    if isinstance(node, ast.List) and len(node.elts) > 1:
        yield changed(elts=node.elts[::-1])
    if isinstance(node, ast.For):
        yield changed(iter=ast.parse(f"reversed({ast.unparse(node.iter)})", mode="eval").body)
    if isinstance(node, (ast.Assign, ast.AugAssign)):
        yield ast.Pass()


def edits(kind):
    """Each forward that one edit makes of this class's, with its source."""
    forward = inspect.unwrap(kind.forward)
    tree = ast.parse(textwrap.dedent(inspect.getsource(forward)))
    tree.body[0].decorator_list, tree.body[0].returns = [], None
    for at, node in enumerate(ast.walk(tree)):
        for replacement in _replacements(node):
            edited = copy.deepcopy(tree)
            target = list(ast.walk(edited))[at]

            class Replace(ast.NodeTransformer):
                def visit(self, node, target=target, replacement=replacement):
                    return replacement if node is target else self.generic_visit(node)

            source, scope = ast.unparse(ast.fix_missing_locations(Replace().visit(edited))), {}
            exec(
                source.replace("super()", f"super({kind.__name__}, self)"),
                forward.__globals__,
                scope,
            )
            yield scope[forward.__name__], f"{ast.unparse(node)} → {ast.unparse(replacement)}"
