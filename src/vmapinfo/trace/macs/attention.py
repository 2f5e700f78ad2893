"""Attention: the scores and their weighted sum, in full. A mask saves nothing here."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence
from math import prod
from types import FrameType
from typing import Any

from torch import Tensor

Args = Sequence[Any]
Keywords = dict[str, Any]

# torch pads heads to a multiple of 8 on the way to CUDA's flash kernel. This has the last padding:
# the Python call that led to it, and the width before and after.
_last_padding: deque[tuple[tuple[int, int], int, int]] = deque(maxlen=1)
# The caller's width for each flash call so far. Its backward only gets the padded tensors.
_caller_widths: dict[tuple[Any, ...], int] = {}
_MACHINERY = ("vmapinfo.", "torch._dynamo", "torch._compile", "torch.utils._")


def attention(query: Tensor, key: Tensor, value: Tensor, sequence_dim: int = -2) -> int:
    return prod(query.shape[:-1]) * key.shape[sequence_dim] * (query.shape[-1] + value.shape[-1])


def note_padding(source: Tensor, padded: Tensor) -> None:
    if source.dim() == 4 and not source.is_nested:
        _last_padding.append((_python_call(), source.shape[-1], padded.shape[-1]))


def _python_call() -> tuple[int, int]:
    """The instruction that called into torch. All the operators of one call share it."""
    frame: FrameType = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_name == "__torch_dispatch__"
        or str(frame.f_globals.get("__name__")).startswith(_MACHINERY)
    ):
        frame = frame.f_back
    return id(frame), frame.f_lasti


def flash_attention(args: Args, kwargs: Keywords, _out: Any) -> int:
    query, key, value = args[:3]
    width = padded = query.shape[-1]
    if _last_padding:
        call, before, after = _last_padding.pop()
        if call == _python_call() and after == padded:
            width = before
    signature = (query.shape, key.shape, kwargs.get("scale"))
    if width == padded:
        _caller_widths.pop(signature, None)
    else:
        _caller_widths[signature] = width
    return int(attention(query, key, value) * width // padded)


def flash_attention_backward(args: Args, kwargs: Keywords, _out: Any) -> int:
    query, key, value = args[1:4]
    padded = query.shape[-1]
    width = _caller_widths.get((query.shape, key.shape, kwargs.get("scale")), padded)
    return int(2 * attention(query, key, value) * width // padded)


def multi_head_attention(query: Tensor, key: Tensor) -> int:
    """With the four projections."""
    return 2 * (query.numel() + key.numel()) * query.shape[-1] + 2 * query.numel() * key.shape[-2]


def encoder_layer(args: Args, _kwargs: Keywords, _out: Any) -> int:
    source, first, second = args[0], args[14], args[16]
    feed_forward = prod(source.shape[:-1]) * (first.numel() + second.numel())
    return int(multi_head_attention(source, source) + feed_forward)
