"""The result of ``diff``, as plain data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from vmapinfo.render.words import printable

_SIGNS = {"added": "+", "removed": "-", "changed": "~"}
_MAX_LINES = 60


@dataclass(frozen=True)
class Change:
    """``details`` pairs each aspect that differs, such as ``"dtype"``, with how it does."""

    path: str
    kind: Literal["added", "removed", "changed"]
    details: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        text = "; ".join(
            f"{aspect} {how}" if self.kind == "changed" else how for aspect, how in self.details
        )
        return printable(f"{_SIGNS[self.kind]} {self.path or '(model)'}: {text}")


@dataclass(frozen=True, repr=False)
class Diff:
    """True when the two differ. Printing it lists the changes, and how the totals moved."""

    changes: tuple[Change, ...]
    _footer: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        lines = [str(change) for change in self.changes[:_MAX_LINES]] or ["No differences."]
        if len(self.changes) > _MAX_LINES:
            lines.append(f"… and {len(self.changes) - _MAX_LINES:,} more, in .changes")
        return "\n".join([*lines, *self._footer])
