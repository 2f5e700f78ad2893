"""Loads the HTML templates, which escape all text that they are given."""

from __future__ import annotations

import functools
from importlib.resources import files

import jinja2


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath(name).read_text("utf-8"))
