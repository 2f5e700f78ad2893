"""What TorchRL's trainer and BenchMARL save beside a loss."""

from __future__ import annotations

from collections.abc import Collection


def copies_of_the_actor(models: Collection[str]) -> tuple[str, ...]:
    """Which of the state dicts of these names only repeat a loss's actor."""
    return ("collector", "policy") if any(name.startswith("loss") for name in models) else ()
