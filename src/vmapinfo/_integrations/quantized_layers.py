"""What the quantization libraries share: forwards that use only torch's own operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Decode = Callable[[torch.dtype], Tensor]


def replace_forward(layer: nn.Module, forwards: Mapping[Any, Callable[..., Any]]) -> None:
    """Gives a layer the forward that is listed for its class, unless it has overridden that."""
    for kind, forward in forwards.items():
        if type(layer).forward is kind.forward:
            # A forward that accelerate has wrapped is called under this name.
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            vars(layer)[name] = partial(forward, layer)


def quantized_linear(x: Tensor, decode: Decode, bias: Tensor | None) -> Tensor:
    """A linear layer with a frozen weight that is decoded for each use, and never kept."""
    product: Tensor = _DecodedProduct.apply(x, decode)  # type: ignore[no-untyped-call]
    return product if bias is None else product + bias.to(x.dtype)


class _DecodedProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, decode: Decode) -> Tensor:
        return x @ decode(x.dtype).T

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.decode = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.decode(gradient.dtype), None
