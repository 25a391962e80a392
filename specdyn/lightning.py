"""Record from a Lightning trainer."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any

from specdyn._checks import import_extra
from specdyn.errors import SpecdynError
from specdyn.recording.schedule import ScheduledRecording

# Lightning comes under two names, and each trainer takes only its own kind of callback.
_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
_INSTALLED = [module for name, module in _PACKAGES.items() if find_spec(name)]
_BASES = [import_extra(name, "lightning").Callback for name in _INSTALLED or ["lightning.pytorch"]]


class SpectralCallback(ScheduledRecording, *_BASES):  # type: ignore[misc]
    """`Trainer(callbacks=[SpectralCallback("runs/a")])`; see `ScheduledRecording` for the options.

    Steps are the trainer's `global_step`, and the run's metrics its `callback_metrics`.
    """

    def on_train_start(self, trainer: Any, module: Any) -> None:
        # Not on_fit_start, when a resumed trainer has not yet restored its step.
        self._begin(module, trainer.global_step, trainer.world_size)
        self._send(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._after_step(trainer.global_step, partial(_metrics, trainer))
        self._send(trainer)

    def on_train_epoch_end(self, trainer: Any, _: Any) -> None:
        self._after_epoch(trainer.global_step, partial(_metrics, trainer))
        self._send(trainer)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        self._after_epoch(trainer.global_step, partial(_metrics, trainer), is_last=True)
        self._end()
        self._send(trainer)

    def on_exception(self, *_: Any) -> None:
        with suppress(SpecdynError):  # the error that stopped training is the one to show
            self._end(interrupted=True)

    def _send(self, trainer: Any) -> None:
        for step, values in self._to_log():
            for logger in trainer.loggers:
                logger.log_metrics(values, step)


def _metrics(trainer: Any) -> dict[str, Any]:
    return {"epoch": trainer.current_epoch, **trainer.callback_metrics}
