"""Saved weights, read without the code that made them."""

from vmapinfo.checkpoint.summaries import summarize_checkpoint

__all__ = ["summarize_checkpoint"]
