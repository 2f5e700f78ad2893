"""The callback for Lightning, under either of its package names."""

from __future__ import annotations

import sys
import warnings
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._health.loggers import Log, as_function
from vmapinfo._health.watch import Watch, watch
from vmapinfo._isolate.guard import on_one_rank
from vmapinfo._summary.report import Team
from vmapinfo.callbacks import _print_overview


def _bases() -> tuple[type, ...]:
    """The Callback of each package in use, or else of the first that is installed."""
    names = ("lightning.pytorch", "pytorch_lightning")
    found = [name for name in names if name in sys.modules]
    found = found or [name for name in names if find_spec(name.partition(".")[0])][:1]
    if not found:
        raise ImportError("LightningCallback needs Lightning: pip install lightning")
    return tuple(import_module(name).Callback for name in found)


class LightningCallback(*_bases()):  # type: ignore[misc]
    """Prints the module, traced on its ``example_input_array``, and then watches its members.

    It takes the place of Lightning's default summary, which cannot run a stacked model.

    Args:
        every: how many of an optimizer's steps lie between two measurements.
        log: as for ``watch``. By default the trainer's own loggers, under ``members/``.
            The step is the one that Lightning logs at.
        members: how many members weights such as [E, in, out] have, if no example input shows it.

    Example:
        >>> from lightning import Trainer
        >>> trainer = Trainer(callbacks=[LightningCallback(every=50)], logger=False)
    """

    __module__ = "vmapinfo.callbacks"  # as pickles name it

    def __init__(self, every: int = 100, log: Any = None, members: int | None = None) -> None:
        require_count("every", every)
        # Lightning sets an attribute called "log" on every callback.
        self.every, self.members, self._log = every, members, log
        self._watch: Watch | None = None
        self._optimizers: list[Any] | None = None  # those that are watched
        self._teams: tuple[Team, ...] | None = None  # as the example's run has shown them
        if log is not None:
            as_function(log)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        trainer.callbacks = [each for each in trainer.callbacks if not _is_default_summary(each)]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        with on_one_rank():
            summary = _print_overview(pl_module, members=self.members)
        if any(note.code == "sharded" for note in summary.notes):
            warnings.warn("the weights are sharded, so the members are not watched", stacklevel=2)
            return
        self._teams = summary.teams if summary.flow and summary.teams else None
        self._optimizers = []
        self._follow_optimizers(trainer, pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *batch: Any) -> None:
        self._follow_optimizers(trainer, pl_module)

    def _follow_optimizers(self, trainer: Any, pl_module: Any) -> None:
        """Watches the trainer's current optimizers, which a module or a callback may replace."""
        # For a module without an optimizer, Lightning makes one up that holds nothing.
        optimizers = [optimizer for optimizer in trainer.optimizers if optimizer.param_groups]
        if self._optimizers in (None, optimizers):
            return
        self.on_train_end(trainer, pl_module)
        self._optimizers = optimizers
        if not optimizers:
            return
        write = partial(_to_loggers, trainer) if self._log is None else as_function(self._log)
        log = partial(_at_lightnings_step, trainer, write)
        members = None if self._teams else self.members
        try:
            self._watch = watch(
                pl_module, optimizers, log=log, every=self.every, members=members, team=self._teams
            )
        except InvalidInputError as error:  # training goes on
            warnings.warn(f"the members are not watched: {error}", stacklevel=2)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._watch:
            self._watch.remove()
        self._watch = self._optimizers = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def _is_default_summary(callback: Any) -> bool:
    """One with another depth, or of a subclass, is the user's own choice."""
    is_lightnings = type(callback).__name__ in ("ModelSummary", "RichModelSummary")
    return is_lightnings and vars(callback).get("_max_depth") == 1


def _at_lightnings_step(trainer: Any, write: Log, scalars: dict[str, float], _: int) -> None:
    """Lightning logs by batches that stepped; ``global_step`` adds up all optimizers' steps."""
    write(scalars, trainer.fit_loop.epoch_loop._batches_that_stepped)


def _to_loggers(trainer: Any, scalars: dict[str, float], step: int) -> None:
    named = {f"members/{key}": value for key, value in scalars.items()}
    for logger in trainer.loggers:
        logger.log_metrics(named, step=step)
