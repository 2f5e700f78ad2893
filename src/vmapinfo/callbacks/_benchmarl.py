"""The callback for BenchMARL."""

from __future__ import annotations

from functools import partial
from typing import Any

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._health.loggers import as_function, write_each
from vmapinfo._health.watch import Watch, watch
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

    Example:
        >>> callbacks = [BenchMARLCallback(every=50)]  # for Experiment(..., callbacks=callbacks)
    """

    __module__ = "vmapinfo.callbacks"  # as pickles name it

    def __init__(self, every: int = 100, log: Any = None) -> None:
        super().__init__()
        require_count("every", every)
        self.every, self._log = every, None if log is None else as_function(log)
        self._latest: dict[str, float] = {}
        self._watches: dict[str, tuple[list[Any], Watch]] = {}  # with each group's optimizers

    def __getstate__(self) -> dict[str, Any]:
        """BenchMARL pickles its callbacks, and a logger may not be picklable."""
        return {**vars(self), "experiment": None, "_log": None, "_watches": {}}

    def on_setup(self) -> None:
        experiment = self.experiment
        try:
            _print_overview(experiment.losses, env=experiment.test_env)
        except InvalidInputError:  # a loss reads a key that cannot be made up
            _print_overview(experiment.losses)
        self._watches = {}
        self._follow_optimizers()

    def on_batch_collected(self, batch: Any) -> None:
        self._follow_optimizers()

    def on_train_step(self, batch: Any, group: str) -> None:
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        """Watches each group's current optimizers, which another callback may have replaced."""
        for group, loss in self.experiment.losses.items():
            optimizers = list(self.experiment.optimizers[group].values())
            watched, earlier = self._watches.get(group, (None, None))
            if optimizers != watched:
                if earlier:
                    earlier.remove()
                log = partial(self._measured, group)
                self._watches[group] = (
                    optimizers,
                    watch(loss, optimizers, log=log, every=self.every),
                )

    def _measured(self, group: str, scalars: dict[str, float], step: int) -> None:
        named = {f"members/{group}/{key}": value for key, value in scalars.items()}
        if self._log is None:
            self._latest |= named
        else:
            self._log(named, step)

    def on_train_end(self, training_td: Any, group: str) -> None:
        logger = self.experiment.logger

        def write(key: str, value: float, step: int) -> None:
            logger.log({key: value}, step=step)

        write_each(write, logger.loggers, self._latest, self.experiment.n_iters_performed)
        self._latest = {}
