"""Lightning under its other package name."""

from vmapinfo.integrations import lightning  # noqa: F401
