"""Record from a Hugging Face Trainer."""

import inspect
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from specdyn._checks import import_extra
from specdyn.recording.schedule import ScheduledRecording

_transformers = import_extra("transformers", "transformers")

# The Trainer has no hook for exceptions, so a run that failed stays open until it is next begun.
_recording: "WeakValueDictionary[Path, SpectralCallback]" = WeakValueDictionary()


class SpectralCallback(ScheduledRecording, _transformers.TrainerCallback):  # type: ignore[name-defined]
    """`Trainer(callbacks=[SpectralCallback("runs/a")])`; see `ScheduledRecording` for the options.

    Steps are the trainer's `global_step`. The run's metrics are what it logs at those steps.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if earlier := _recording.get(path := Path(self.path).expanduser().absolute()):
            earlier._end(interrupted=True)
        _recording[path] = self
        self._begin(model, state.global_step, args.world_size)
        self._send(control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_step(state.global_step, partial(_logs, state))
        self._send(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._after_epoch(state.global_step, partial(_logs, state), control.should_training_stop)
        self._send(control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An early stop shows here. By on_train_end, the best weights may have been swapped in.
        if control.should_training_stop:
            self._after_epoch(state.global_step, partial(_logs, state), is_last=True)

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._add_metrics(state.global_step, partial(_logs, state))

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end()
        self._send(control)

    def _send(self, control: Any) -> None:
        for _, values in self._to_log():
            if trainer := _calling_trainer():
                should_log = control.should_log  # logging clears it, which would lose the loss
                trainer.log(values)
                control.should_log = should_log


def _logs(state: Any) -> dict[str, Any]:
    """What has been logged at this step, but for our own metrics and the totals of training."""
    now = takewhile(lambda logs: logs["step"] == state.global_step, reversed(state.log_history))
    pairs = (pair for logs in now if "train_runtime" not in logs for pair in logs.items())
    own = {name: x for name, x in pairs if name != "step" and not name.startswith("specdyn/")}
    return {"epoch": state.epoch} | own


def _calling_trainer() -> Any:
    """Callbacks are not given the trainer, and only it reaches every logger."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), _transformers.Trainer):
            return caller
    return None
