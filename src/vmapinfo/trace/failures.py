"""Words a failed forward: where it failed, why, and the cure."""

from __future__ import annotations

from dataclasses import dataclass

from vmapinfo.errors import VmapinfoError
from vmapinfo.trace.calls import Call

_HINTS = {
    "Tensor, not tuple": "If that tuple is a shape, pass it as input_size=.",
    "Expected more than 1 value per channel": "Use a larger batch, or call model.eval() first.",
    "shapes cannot be multiplied": "Check the input's last dimension.",
    "same dtype": "Check the input's dtype; with input_size, set dtypes=.",
}


@dataclass(frozen=True)
class Failure:
    """A forward that raised ``error`` in the layer at ``path``."""

    path: str
    message: str
    error: Exception


def explain(error: Exception, where: tuple[BaseException, Call] | None) -> Failure:
    """``where`` has the first error of the chain, and the innermost call that it passed through."""
    is_ours = isinstance(error, VmapinfoError)
    cause = error if is_ours or where is None or error.__cause__ is None else where[0]
    text = str(cause).strip()
    hint = next((f" {hint}" for clue, hint in _HINTS.items() if clue in text), "")
    path, place = "", "the model"
    if where:
        call = where[1]
        shapes = ", ".join(str(list(shape)) for shape in call.input_shapes) or "no tensor"
        path = call.node.path
        place = f"{path or place} ({type(call.module).__name__}), given {shapes}"
    message = f"the forward failed in {place}. {type(cause).__name__}: {text.rstrip('.')}.{hint}"
    return Failure(path, message, error)
