"""Adds the flag that lets ``assert_snapshot`` write. Every run of pytest imports this module."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

FLAG = "--vmapinfo-update"

_flags: list[bool] = []  # one for each run in progress, since a test may start pytest itself


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("vmapinfo").addoption(
        FLAG, action="store_true", help="write the snapshots of models that are missing or differ"
    )


def pytest_configure(config: pytest.Config) -> None:
    """Each of xdist's workers calls this too."""
    _flags.append(config.getoption(FLAG))


def pytest_unconfigure() -> None:
    del _flags[-1:]


def is_updating() -> bool:
    return bool(_flags) and _flags[-1]
