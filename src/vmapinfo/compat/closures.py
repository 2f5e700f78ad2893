"""The one reader of what a function carries with it."""

from __future__ import annotations

from typing import Any


def vmap_in_dims(function: Any) -> Any:
    """The in_dims that torch.vmap made this function with, or None."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return next((cell.cell_contents for name, cell in cells if name == "in_dims"), None)


def uncompiled(function: Any) -> Any:
    """The function that torch.compile wrapped, or None."""
    state = function.__dict__
    is_wrapper = function.__code__.co_filename.endswith("eval_frame.py")
    return state.get("_torchdynamo_orig_callable") if is_wrapper else None
