"""The distances between members, in weights and in outputs."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from vmapinfo._members.team import LiveTeam
from vmapinfo._values.blocks import member_columns
from vmapinfo._values.progress import Advance

Measure = Literal["2-Wasserstein", "total variation", "Euclidean"]

# Larger teams get no distances: a matrix holds members² Python floats.
MAX_MEMBERS = 2048
_BLOCK_ELEMENTS = 2**22
_CACHED_ELEMENTS = 2**19  # so many differences stay in a processor's cache
_LEAST_OBSERVATIONS = 16  # in a block, to fill the processor's vector registers
# Squared distances below this share of the squared norms are the rounding error of float64.
_ROUNDING = 1e-14


def weight_distances(team: LiveTeam, advance: Advance) -> Tensor:
    """[members, members], Euclidean, from inner products that are added up block by block.

    ``advance`` is told the bytes that have been read.
    """
    products = torch.zeros(team.size, team.size, dtype=torch.float64, device="cpu")
    for _, parts in team.params:
        for blocks in zip(*map(member_columns, parts), strict=True):
            width = max(1, _BLOCK_ELEMENTS // team.size)
            for pieces in zip(*(block.split(width, 1) for block in blocks), strict=True):
                columns = torch.cat(pieces)
                if columns.is_complex():
                    columns = torch.view_as_real(columns).flatten(1)
                columns = columns.double()
                products.addmm_(columns, columns.T)
            advance(sum(block.nbytes for block in blocks))
    lengths = products.diagonal()[:, None] + products.diagonal()
    squares = lengths - (products + products.T)
    squares[(squares <= _ROUNDING * lengths) & lengths.isfinite()] = 0
    return squares.sqrt_().fill_diagonal_(0)


def _lengths(differences: Tensor, measure: Measure) -> Tensor:
    """Overwrites ``differences``. Features come first: torch is slow along a short last axis."""
    if measure == "total variation":
        return differences.abs_().sum(0).div_(2)
    # Between diagonal Gaussians, 2-Wasserstein is the Euclidean distance of (loc, scale).
    return differences.square_().sum(0).sqrt_()


def _pair_sums(block: Tensor, measure: Measure) -> Tensor:
    """[members, members], below the diagonal, from [features, members, observations]."""
    members = block.shape[1]
    sums = block.new_zeros(members, members)
    for at in range(1, members):
        sums[at, :at] = _lengths(block[:, :at] - block[:, at, None], measure).sum(1)
    return sums


def output_distances(outputs: Tensor, measure: Measure, advance: Advance) -> Tensor:
    """[members, members], the mean over ``outputs`` [observations, members, features].

    ``advance`` is told the share of the observations that each block had.
    """
    members = outputs.shape[1]
    total = torch.zeros(members, members, dtype=torch.float64, device="cpu")
    for part in outputs.split(max(_LEAST_OBSERVATIONS, _CACHED_ELEMENTS // outputs[0].numel())):
        found = _pair_sums(block := part.permute(2, 1, 0).contiguous(), measure)
        if found.isinf().any():  # squares overflow long before the values do
            found = _pair_sums(block.double(), measure)
        total += found
        advance(len(part) / len(outputs))
    return (total + total.T) / len(outputs)


def output_ranges(outputs: Tensor, measure: Measure) -> Tensor:
    """How far each member's output lies from its own mean, on average; 0 if it is constant."""
    layout = torch.contiguous_format
    values = outputs.permute(2, 1, 0).to(torch.float64, copy=True, memory_format=layout)
    largest = torch.maximum(values.amax(2), -values.amin(2)).amax(0)
    ranges = _lengths(values.sub_(values.mean(2, keepdim=True)), measure).mean(1)
    return ranges.masked_fill_(ranges <= 10 * torch.finfo(outputs.dtype).eps * largest, 0)
