"""Python code that reads a tensor's values only to check them, or to choose between equal paths.

Its reads do not make a summary value-dependent. Integrations add modules, or ``module.function``.
"""

from __future__ import annotations

import sys
from types import FrameType

CHECKING_MODULES = ["torch.distributions"]
# Code whose conditions change no figure either way, so that they need not be computed.
INDIFFERENT: list[str] = []


def current_reader() -> str:
    """The module and name of the Python function that is reading a value."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(("vmapinfo.", "torch._ops", "torch._tensor", "torch.overrides")):
            return f"{name}.{frame.f_code.co_name}"
        frame = frame.f_back
    return ""


def only_checks(reader: str) -> bool:
    return reader.startswith((*CHECKING_MODULES, *INDIFFERENT))


def is_indifferent(reader: str) -> bool:
    return reader in INDIFFERENT
