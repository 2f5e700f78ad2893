"""What differs between two models: layers, and with statistics the members' values."""

from vmapinfo.compare.result import Change, Diff
from vmapinfo.compare.summaries import as_summary, diff

__all__ = ["Change", "Diff", "as_summary", "diff"]
