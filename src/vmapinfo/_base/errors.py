"""The library's own exceptions, and the check of a count among the arguments."""

from __future__ import annotations

from numbers import Integral

from vmapinfo._base.pickles import public


@public
class VmapinfoError(Exception):
    """Base class of the errors that vmapinfo raises about a model or a file."""


class InvalidInputError(VmapinfoError, ValueError):
    """An argument, model or file that cannot be used as it is."""


class OutOfRangeError(InvalidInputError, IndexError):
    """An index past the members of a stack."""


class MissingExtraError(VmapinfoError, ImportError):
    """An optional part is not installed."""

    @classmethod
    def naming(cls, extra: str, need: str) -> MissingExtraError:
        return cls(
            f"{need}. Install the '{extra}' extra, vmapinfo[{extra}]: "
            f'in a clone of the project, run pip install ".[{extra}]"'
        )


class UnknownPathError(KeyError):
    """A path that names no layer."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message in quotes


def require_count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise InvalidInputError(f"{name} must be {least} or more, not {value}")
    return int(value)
