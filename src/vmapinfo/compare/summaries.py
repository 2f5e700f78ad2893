"""``diff``: compares two summaries in the way that their sources allow."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from vmapinfo.compare.layers import LayerComparison
from vmapinfo.compare.result import Diff
from vmapinfo.compare.weights import weight_changes
from vmapinfo.render.words import count_text
from vmapinfo.report import macs_are_partial
from vmapinfo.summary import Summary

if TYPE_CHECKING:
    from torch import nn

_TOTALS = ("params", "trainable_params", "target_params", "buffers", "param_bytes", "macs")


def diff(a: nn.Module | Summary, b: nn.Module | Summary) -> Diff:
    """The layers added, removed and changed from ``a`` to ``b``, each a model or a summary.

    Values are compared if both are summaries taken with ``stats=True``.
    """
    old, new = as_summary(a), as_summary(b)
    footer = list(_totals(old, new))
    if old.from_checkpoint or new.from_checkpoint:
        changes = tuple(weight_changes(old, new))
        limit = "Only names, shapes and dtypes of weights were compared: one side is a checkpoint."
        return Diff(changes, (*footer, limit) if changes else (limit,))
    if old.has_stats != new.has_stats:
        footer.append("Values were not compared: take both summaries with stats=True.")
    return Diff(tuple(LayerComparison().changes(old.root, new.root)), tuple(footer))


def as_summary(subject: nn.Module | Summary) -> Summary:
    if isinstance(subject, Summary):
        return subject
    from vmapinfo.api import summarize  # only models need torch

    return summarize(subject)


def _totals(old: Summary, new: Summary) -> Iterator[str]:
    for name in _TOTALS:
        before, after = getattr(old, name), getattr(new, name)
        if before != after and None not in (before, after):
            bounds = [macs_are_partial(s) if name == "macs" else s.root.lazy for s in (old, new)]
            delta = "" if any(bounds) else f" ({after - before:+,})"
            was, now = count_text(before, bounds[0], "0"), count_text(after, bounds[1], "0")
            yield f"{name}: {was} → {now}{delta}"
