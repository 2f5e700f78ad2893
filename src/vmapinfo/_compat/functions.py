"""torch's functions: the modes that see them, and their signatures."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

_C: Any = torch._C

REQUIRED: Any = object()
push_function_mode = _C._push_on_torch_function_stack
_depth, _pop = _C._len_torch_function_stack, _C._pop_torch_function_stack


def pop_function_mode(mode: TorchFunctionMode) -> bool:
    """Whether it was the innermost mode, which alone can leave."""
    if not _depth():
        return False
    if (innermost := _pop()) is not mode:
        push_function_mode(innermost)
    return innermost is mode


class Parameter(NamedTuple):
    name: str
    default: Any = REQUIRED
    kind: str = ""  # as a schema spells it, such as "Optional[List[int]]"
    is_keyword_only: bool = False


def overloads(name: str) -> list[list[Parameter]]:
    """The signatures of a function that is written in C++, in one order for all versions."""
    schemas = sorted(
        _C._jit_get_schemas_for_operator(f"aten::{name}"), key=lambda schema: schema.overload_name
    )
    return [
        [
            Parameter(
                each.name,
                each.default_value if each.has_default_value() else REQUIRED,
                str(each.type),
                each.kwarg_only,
            )
            for each in schema.arguments
        ]
        for schema in schemas
        if not any(each.is_out for each in schema.arguments)
    ]
