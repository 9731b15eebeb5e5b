"""The training loop: validation schedule, checkpointing and early stopping."""

import copy
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from uavcv.core.errors import warn
from uavcv.nn.devices import TrainingCallback
from uavcv.training.distributed import StepFunction
from uavcv.training.train_step import TrainStep

DEFAULT_EPOCHS = 100
# The interval between saves, and between validations with `minutes`, relative to their duration.
_INTERVAL_FACTOR, _MIN_INTERVAL_S = 30, 3

# Validation metrics are noisy at first, so early stopping is disabled for this many steps.
_MIN_STEPS_BEFORE_STOPPING = 100
MetricsRow = dict[str, float]


@dataclass
class Progress:
    """The state of a run other than its weights and optimizer. Field names are stored keys."""

    seconds: float = 0.0
    curves: list[MetricsRow] = field(default_factory=list)
    """A row for each epoch."""
    steps: list[MetricsRow] = field(default_factory=list)
    """The metrics of each step since the last row of `curves`."""
    checks: int = 0
    best: dict[str, Any] | None = None
    """The state dict with the highest validation AP."""
    best_row: MetricsRow = field(default_factory=dict)


@dataclass
class TrainingLoop:
    train_step: TrainStep
    run_step: StepFunction
    progress: Progress
    validate: Callable[[Any], MetricsRow] | None
    """Returns the validation metrics of a network."""
    save_state: Callable[[], None]

    def run(self, on_progress: TrainingCallback) -> bool:
        """Train, then load the best weights into the network. Return False if interrupted."""
        progress = self.progress
        steps_per_epoch = self.train_step.sampler.steps_per_epoch
        start_time = time.monotonic() - progress.seconds
        next_save_time = 0.0
        next_validation_time = 0.0
        with _defer_sigint() as interrupted:
            while (
                self._completed_fraction < 1
                and not interrupted.is_set()
                and not self._should_stop_early
            ):
                if time.monotonic() >= next_save_time:
                    next_save_time = _run_throttled(self.save_state)
                task_start_time = time.monotonic()
                losses = self.run_step(self._completed_fraction)
                progress.steps.append(losses | {"step_seconds": time.monotonic() - task_start_time})
                if self.train_step.step_count % steps_per_epoch == 0:
                    self._finish_epoch()
                    if self._is_validation_due(next_validation_time):
                        next_validation_time = _run_throttled(self._run_validation)
                progress.seconds = time.monotonic() - start_time
                on_progress(
                    min(1, self._completed_fraction),
                    self.train_step.step_count / steps_per_epoch,
                    losses["loss"],
                )
        if interrupted.is_set():
            self.save_state()
        elif self._should_stop_early:
            warn(f"stopped early: no improvement since epoch {progress.best_row['epoch']:g}")
        self._finish_epoch()
        if progress.best and "map" not in progress.curves[-1]:
            self._run_validation()
        if not progress.best:
            self.train_step.update_ema_norms()
        self.train_step.network.load_state_dict(progress.best or self.train_step.ema.state_dict())
        return not interrupted.is_set()

    @property
    def _completed_fraction(self) -> float:
        """The completed fraction of the epochs or minutes."""
        config = self.train_step.sampler.config
        if config.minutes:
            return self.progress.seconds / 60 / config.minutes
        epochs = DEFAULT_EPOCHS if config.epochs is None else config.epochs
        return (
            self.train_step.step_count / self.train_step.sampler.steps_per_epoch / epochs
            if epochs
            else 1
        )

    @property
    def _should_stop_early(self) -> bool:
        patience = self.train_step.sampler.config.patience
        best_row = self.progress.best_row
        if self.train_step.step_count < _MIN_STEPS_BEFORE_STOPPING or self.progress.steps:
            return False
        return bool(
            patience
            and best_row
            and self.progress.curves[-1]["epoch"] - best_row["epoch"] >= patience
        )

    def _is_validation_due(self, earliest_time: float) -> bool:
        config = self.train_step.sampler.config
        if not self.validate or config.patience:
            return bool(self.validate)
        has_interval_elapsed = not config.minutes or time.monotonic() >= earliest_time
        return (
            has_interval_elapsed
            and int(self._completed_fraction * config.checks) > self.progress.checks
        )

    def _finish_epoch(self) -> None:
        progress, sampler = self.progress, self.train_step.sampler
        if not progress.steps:
            return
        means = {
            key: statistics.fmean(row[key] for row in progress.steps) for key in progress.steps[0]
        }
        crops_per_second = sampler.config.batch / means.pop("step_seconds")
        epoch = self.train_step.step_count / sampler.steps_per_epoch
        progress.curves.append({"epoch": epoch, **means, "crops_per_second": crops_per_second})
        progress.steps = []

    def _run_validation(self) -> None:
        assert self.validate
        progress, row = self.progress, self.progress.curves[-1]
        self.train_step.update_ema_norms()
        row |= self.validate(self.train_step.ema)
        progress.checks = int(self._completed_fraction * self.train_step.sampler.config.checks)
        best_map = progress.best_row.get("map", 0)
        if row["map"] > best_map or not best_map:  # Never stop early while AP is 0.
            progress.best = copy.deepcopy(self.train_step.ema.state_dict())
            progress.best_row = row


def _run_throttled(task: Callable[[], None]) -> float:
    """Run `task`, and return the earliest monotonic time at which it may run again."""
    task_start_time = time.monotonic()
    task()
    return time.monotonic() + max(
        _MIN_INTERVAL_S, _INTERVAL_FACTOR * (time.monotonic() - task_start_time)
    )


@contextmanager
def _defer_sigint() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT sets. A second SIGINT goes to the previous handler."""
    interrupted = threading.Event()
    previous_handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread():
        yield interrupted
        return

    def on_sigint(*_: Any) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, previous_handler)

    signal.signal(signal.SIGINT, on_sigint)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous_handler)
