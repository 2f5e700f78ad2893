"""Tells a test whether the fast path ran."""

from vmapinfo._integrations import require_model
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._trace import trace
from vmapinfo._trace.inputs import Inputs


def fallback_reason(model, *inputs, training=None):
    """Why a trace computed a large operator after all, or None."""
    with sandbox():
        return trace(require_model(model), Inputs(inputs), False, training).fallback_reason
