"""The result of ``summarize``, and the ways to show and store it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from vmapinfo._base.pickles import public
from vmapinfo._base.words import for_stdout
from vmapinfo._summary.render.text import show, to_text
from vmapinfo._summary.render.tree import to_tree
from vmapinfo._summary.report import Report


@public
class Summary(Report):
    """A model's layers and figures. It is plain data, and holds no module or tensor.

    Example:
        >>> from torch import nn
        >>> from vmapinfo import summarize
        >>> summary = summarize(nn.Sequential(nn.Linear(6, 8), nn.ReLU()))
        >>> summary["0"].params, [layer.type for layer in summary.layers()]
        (56, ['Sequential', 'Linear', 'ReLU'])
    """

    def __repr__(self) -> str:
        return for_stdout(self.table(compact=True))

    def table(
        self,
        depth: int | None = None,
        columns: Sequence[str] | None = None,
        expand: bool = False,
        compact: bool = False,
    ) -> str:
        """The layers as a plain-text table, with totals and notes.

        Args:
            depth: how many levels to show below the model; all by default.
            columns: any of input, output, params_each, params, share, trainable, targets, buffers,
                dtype, bytes, kernel_size, macs, macs_share, backward_macs, saved_bytes, time,
                backward_time, time_share, output_rms, output_max, dormant and grad_rms. By
                default, those that say something.
            expand: gives every member, and every one of a run of identical layers, its own rows.
                It overrides ``compact``.
            compact: the overview, which ``print`` gives, of at most 60 lines. Wrappers and the
                smallest layers are folded into the rows around them.

        Raises:
            ValueError: for a negative depth or an unknown column.
        """
        return to_text(self, depth, columns, expand, compact)

    def tree(self, depth: int | None = None, counts: bool = True) -> str:
        """The un-stacked model as ``print(model)`` would show it, with counts as comments."""
        return to_tree(self.root, depth, counts)

    def show(
        self,
        depth: int | None = None,
        columns: Sequence[str] | None = None,
        expand: bool = False,
        compact: bool = True,
    ) -> None:
        """Prints the overview in colour, fitted to the terminal. The options are ``table``'s."""
        show(self, depth, columns, expand, compact)

    def to_json(self) -> str:
        """Strict, versioned JSON from which ``from_json`` restores everything."""
        from vmapinfo._summary.serialize import dumps

        return dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Summary:
        """Restores what ``to_json`` wrote, in any release. Raises ValueError for other text."""
        from vmapinfo._summary.serialize import loads

        return cls(**vars(loads(text)))

    def to_records(self) -> list[dict[str, Any]]:
        """One flat dict for each layer, ready for ``pandas.DataFrame``."""
        from vmapinfo._summary.render.records import to_records

        return to_records(self)

    def scalars(self) -> dict[str, float]:
        """The totals as a flat dict, for any logger. Figures that are unknown are left out.

        With ``stats=True`` it also has the ``weight_norm`` and ``grad_norm`` of the model and of
        each member, under keys such as ``"agent_networks/agent_1/grad_norm"``.
        """
        from vmapinfo._summary.render.records import to_scalars

        return to_scalars(self)

    def to_csv(self) -> str:
        """``to_records`` as CSV text, with a header line."""
        from vmapinfo._summary.render.records import to_csv

        return to_csv(self)

    def to_markdown(
        self, depth: int | None = None, columns: Sequence[str] | None = None, expand: bool = False
    ) -> str:
        """The full table in GitHub's Markdown. The options are those of ``table``."""
        from vmapinfo._summary.render.markdown import to_markdown

        return to_markdown(self, depth, columns, expand)

    def to_html(
        self,
        depth: int | None = None,
        columns: Sequence[str] | None = None,
        expand: bool = False,
        compact: bool = False,
    ) -> str:
        """The table as a collapsible HTML fragment, with no script and no outside resource."""
        from vmapinfo._summary.render.html import to_html

        return to_html(self, depth, columns, expand, compact)

    def _repr_html_(self) -> str:
        return self.to_html(compact=True)

    def to_dot(self, depth: int | None = None) -> str:
        """The traced data flow in Graphviz's language; without inputs, the containment tree.

        It is folded as the overview is. With ``depth``, it has all rows down to that level.
        """
        from vmapinfo._summary.render.dot import to_dot

        return to_dot(self, depth)

    def save(
        self,
        file: str | os.PathLike[str],
        *,
        depth: int | None = None,
        columns: Sequence[str] | None = None,
        expand: bool = False,
    ) -> None:
        """Writes .txt, .md, .csv, .json, .html, .dot, .svg or .png: the whole file or nothing."""
        from vmapinfo._summary.render.save import save

        save(self, file, depth, columns, expand)
