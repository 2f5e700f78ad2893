"""The error of a run that failed, which carries what was known by then."""

from __future__ import annotations

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._base.pickles import public
from vmapinfo._summary.summary import Summary


@public
class TraceError(VmapinfoError, RuntimeError):
    """The model's forward failed.

    ``path`` is the innermost layer that was running, and ``summary`` holds what was known by then.
    """

    path: str
    summary: Summary
