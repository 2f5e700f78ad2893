"""The result of ``compare_members``, and the ways to show and store it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from vmapinfo._base.errors import UnknownPathError
from vmapinfo._base.pickles import public
from vmapinfo._base.words import for_stdout
from vmapinfo._summary.comparison import Matrix, TeamComparison
from vmapinfo._summary.layer import Note
from vmapinfo._summary.paths import is_at_or_below
from vmapinfo._summary.render import teams as render
from vmapinfo._summary.report import Team


@public
@dataclass(frozen=True, repr=False)
class Members:
    """The result of ``compare_members``. It is plain data, and holds no module or tensor.

    A model may have several teams, such as actors and critics, or two groups of agents. The
    distances here are the first's that has several members; ``members[name]`` gives another.
    """

    teams: tuple[TeamComparison, ...]
    """Every team, with each member's figures."""
    notes: tuple[Note, ...] = ()
    """What is wrong with which member, and what could not be compared."""

    def __repr__(self) -> str:
        return for_stdout(self.table())

    def __getitem__(self, path: Team | str) -> TeamComparison:
        """The team of this name, or else the one at or below this path."""
        key = path.name if isinstance(path, Team) else path
        found = [team for team in self.teams if team.name == key]
        found = found or [team for team in self.teams if team.path == key]
        found = found or [team for team in self.teams if is_at_or_below(team.path, key)]
        if len(found) != 1:
            names = ", ".join(repr(team.name or team.path) for team in self.teams)
            raise UnknownPathError(f"{key!r} does not name one team. The teams are: {names}")
        return found[0]

    @property
    def _first(self) -> TeamComparison:
        return next((team for team in self.teams if team.size > 1), self.teams[0])

    @property
    def weight_distance(self) -> Matrix | None:
        """``[i][j]`` is the Euclidean distance between all the params of two members."""
        return self._first.weight_distance

    @property
    def output_distance(self) -> Matrix | None:
        """``[i][j]`` is the mean distance between their outputs on the same observations.

        None without inputs, or where a note says that the members cannot be run by themselves.
        """
        return self._first.output_distance

    @property
    def diversity(self) -> float | None:
        """The mean of ``output_distance`` over all pairs."""
        return self._first.diversity

    def table(self, expand: bool = False) -> str:
        """A row for each member. A large team gets its range and standouts, unless ``expand``."""
        return render.to_text(self.teams, self.notes, expand)

    def scalars(self) -> dict[str, float]:
        """A flat dict for any logger, with keys such as ``agent_networks/agent_1/grad_norm``."""
        return render.to_scalars(self.teams)

    def to_html(self) -> str:
        """The table and its heat maps as an HTML fragment, with no script or outside resource."""
        from vmapinfo._summary.render.teams_html import to_html

        return to_html(self.teams, self.notes)

    def _repr_html_(self) -> str:
        return self.to_html()

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes .txt, .html, .csv or .json: the whole file or nothing."""
        from vmapinfo._summary.render.save import save_teams

        save_teams(self.teams, self.notes, file)
