"""The host loop around the compiled steps: epochs, early stopping and checkpoints."""

import math
import time
from dataclasses import dataclass

import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.config.settings import CYCLE_SCHEDULE, ResolvedConfig
from nbrf_jax.errors import DivergedError, InputError
from nbrf_jax.training.checkpoint import Checkpoint, Progress
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.observer import EpochRecord, Observer

# An untrained network's loss is below 10, and Adam's bounded steps rarely reach infinity.
MAX_TRAIN_LOSS = 1000.0


@dataclass
class Trainer:
    """Advances a `Progress` to the end of its run."""

    settings: ResolvedConfig
    loop: DeviceLoop
    train_indices: ndarray  # [train], into the loop's data
    validation_indices: ndarray  # [validation], possibly empty
    observer: Observer
    checkpoint: Checkpoint | None

    def __post_init__(self) -> None:
        self.steps_per_epoch = math.ceil(len(self.train_indices) / self.loop.batch_size)
        self.last_step = self.settings.count_steps(len(self.train_indices))
        self._device_config = self.loop.learner.network.device_config
        self._steps_per_call = self._device_config.choose_step_count(math.inf)
        self._last_save_time = self._last_update_time = time.perf_counter()
        self._compile_seconds = self.loop.compile_seconds

    def run(self, progress: Progress) -> None:
        """Train to the end, updating `progress` in place. `progress.best` is the result."""
        step = int(progress.state.step)
        if step > self.last_step:
            raise InputError(
                f"this run has taken {step} steps already, but `epochs` and `max_steps` allow "
                f"{self.last_step}; increase them"
            )
        while not self.is_finished(progress, step):
            step = self._run_epoch(progress, step)
        self._save_checkpoint(progress)
        # A partial epoch is validated after the save, so that an extended run resumes exactly.
        if step % self.steps_per_epoch:
            self.finish_epoch(progress, step)
        self.observer.on_end()

    def shuffle_indices(self, epoch: int) -> Array:
        """Return the training indices [train] in the order of `epoch`."""
        order = np.random.default_rng([self.settings.seed, 1, epoch]).permutation(
            self.train_indices
        )
        return self.loop.placement.replicate(order.astype(np.int32))

    def finish_epoch(self, progress: Progress, step: int) -> None:
        """Validate `progress` after `step` steps, and update its best weights and history."""
        state, loss, accuracy = progress.state, None, None
        if len(self.validation_indices):
            indices = self.loop.placement.replicate(self.validation_indices.astype(np.int32))
            pool_indices = self.shuffle_indices(0)
            metrics, _ = self.loop.evaluate(self.settings.seed, state, indices, pool_indices)
            loss, accuracy = metrics.compute_means()
            self._check_loss(loss, math.inf)
        losses = (record.validation_loss for record in progress.history)
        best_loss = min((x for x in losses if x is not None), default=math.inf)
        epoch = len(progress.history) + 1
        # A one-cycle schedule is best after the rate has decayed, so it keeps the last weights.
        if loss is None or self.settings.schedule == CYCLE_SCHEDULE or loss < best_loss:
            progress.best = self.loop.placement.copy((state.weights, state.moments))
            progress.best_epoch = epoch
        train_means = self._check_train_metrics(progress)
        self._update_elapsed_time(progress)
        record = EpochRecord(epoch, step, *train_means, loss, accuracy, progress.seconds)
        progress.history.append(record)
        progress.metrics = MetricAccumulator.create()
        self.observer.on_epoch(record)

    def is_finished(self, progress: Progress, step: int) -> bool:
        """Return whether `step` is the last step, or early stopping ends `progress`."""
        epochs_since_best = len(progress.history) - progress.best_epoch
        return step >= self.last_step or epochs_since_best >= self.settings.patience

    def _run_epoch(self, progress: Progress, step: int) -> int:
        epoch = step // self.steps_per_epoch + 1
        order = self.shuffle_indices(epoch)
        first_step = (epoch - 1) * self.steps_per_epoch
        end_step = min(first_step + self.steps_per_epoch, self.last_step)
        while step < end_step:
            step_count = min(self._steps_per_call, end_step - step)
            progress.state, progress.metrics = self.loop.train(
                self.settings.seed, progress.state, progress.metrics, order, step_count
            )
            step += step_count
            if self._device_config.block_after_call:
                self._check_train_metrics(progress)
                seconds_per_step = self._update_elapsed_time(progress) / step_count
                self._steps_per_call = self._device_config.choose_step_count(seconds_per_step)
            self.observer.on_steps(epoch, step - first_step, self.steps_per_epoch)
            if step % self.steps_per_epoch == 0:
                self.finish_epoch(progress, step)
            if self.loop.placement.reduce_any_across_hosts(self.observer.should_stop()):
                self._save_checkpoint(progress)
                raise KeyboardInterrupt
            seconds_since_save = time.perf_counter() - self._last_save_time
            if seconds_since_save >= self.settings.checkpoint_seconds and step < self.last_step:
                self._save_checkpoint(progress)
        return step

    def _check_train_metrics(self, progress: Progress) -> tuple[float, float]:
        """Wait for the epoch's mean loss and accuracy so far, and check for divergence."""
        batch_size = self.loop.batch_size
        # Fewer noise rows each have a larger weight in the loss.
        noise_weight = batch_size / (self.loop.learner.count_noise_rows(batch_size) or batch_size)
        loss, accuracy = progress.metrics.compute_means()
        self._check_loss(loss, MAX_TRAIN_LOSS * max(1, noise_weight))
        return loss, accuracy

    def _check_loss(self, loss: float, limit: float) -> None:
        if not loss < limit:
            raise DivergedError(
                f"training diverged: the loss reached {loss:.3g}; reduce `learning_rate` from "
                f"{self.settings.learning_rate:g}"
            )

    def _update_elapsed_time(self, progress: Progress) -> float:
        """Add the time since the last update, less compilation, to `progress`, and return it."""
        now, compile_seconds = time.perf_counter(), self.loop.compile_seconds
        elapsed = max(
            now - self._last_update_time - (compile_seconds - self._compile_seconds), 1e-9
        )
        self._last_update_time, self._compile_seconds = now, compile_seconds
        progress.seconds += elapsed
        return elapsed

    def _save_checkpoint(self, progress: Progress) -> None:
        if self.checkpoint is not None and self.loop.placement.is_primary_host:
            self._check_train_metrics(progress)
            self.checkpoint.save(progress)
            self._last_save_time = time.perf_counter()
