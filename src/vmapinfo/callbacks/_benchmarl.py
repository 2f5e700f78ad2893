"""The callback for BenchMARL."""

from __future__ import annotations

from functools import partial
from typing import Any

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._health.loggers import as_function
from vmapinfo._health.watch import watch
from vmapinfo.callbacks import _print_overview

try:
    from benchmarl.experiment.callback import Callback
except ModuleNotFoundError as error:
    raise ImportError("BenchMARLCallback needs BenchMARL: pip install benchmarl") from error


class BenchMARLCallback(Callback):  # type: ignore[misc]
    """Prints one overview of all groups' actors and critics, and then watches their members.

    Args:
        every: how many of an optimizer's steps lie between two measurements.
        log: as for ``watch``. By default the experiment's own loggers get each iteration's last
            measurement, under ``members/GROUP/``.
    """

    __module__ = "vmapinfo.callbacks"  # as pickles name it

    def __init__(self, every: int = 100, log: Any = None) -> None:
        super().__init__()
        require_count("every", every)
        self.every, self._log = every, None if log is None else as_function(log)
        self._latest: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        """BenchMARL pickles its callbacks, and a logger may not be picklable."""
        return {**vars(self), "experiment": None, "_log": None}

    def on_setup(self) -> None:
        experiment = self.experiment
        try:
            _print_overview(experiment.losses, env=experiment.test_env)
        except InvalidInputError:  # a loss reads a key that cannot be made up
            _print_overview(experiment.losses)
        for group, loss in experiment.losses.items():
            log = partial(self._measured, group)
            watch(loss, experiment.optimizers[group], log=log, every=self.every)

    def _measured(self, group: str, scalars: dict[str, float], step: int) -> None:
        named = {f"members/{group}/{key}": value for key, value in scalars.items()}
        if self._log is None:
            self._latest |= named
        else:
            self._log(named, step)

    def on_train_end(self, training_td: Any, group: str) -> None:
        if self._latest:
            self.experiment.logger.log(self._latest, step=self.experiment.n_iters_performed)
            self._latest = {}
