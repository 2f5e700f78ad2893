"""Ensembles whose layers hold all members in one weight."""

import torch
from torch import nn


class BatchedLinear(nn.Module):
    def __init__(self, n_in, n_out, members=7):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, n_in, n_out) / n_in**0.5)
        self.bias = nn.Parameter(torch.randn(members, 1, n_out) / 10)

    def forward(self, x):
        return torch.baddbmm(self.bias, x, self.weight)
