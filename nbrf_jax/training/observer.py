"""Callbacks through which training reports its progress."""

from typing import Any, NamedTuple


class EpochRecord(NamedTuple):
    """A row of the training history. Validation metrics are None without a validation split.

    A closed-form fit has one row, whose validation metrics are leave-one-out estimates.
    """

    epoch: int
    steps: int
    train_loss: float | None
    train_accuracy: float | None
    validation_loss: float | None
    validation_accuracy: float | None
    seconds: float  # cumulative training time, excluding compilation


class Observer:
    """Training callbacks. Each does nothing unless a subclass overrides it."""

    def on_reading(self, completed_count: int, total_count: int) -> None:
        """Called when `completed_count` of `total_count` examples are decoded and encoded."""

    def on_duplicates(self, duplicate_count: int, train_count: int, test_count: int) -> None:
        """Called after a data set is split, with its duplicate count and the split sizes."""

    def on_start(self, metadata: dict[str, Any]) -> None:
        """Called before the first step. `metadata` has the sizes of the splits and the network."""

    def on_steps(self, epoch: int, completed_steps: int, steps_per_epoch: int) -> None:
        """Called after every dispatch, at `completed_steps` of `steps_per_epoch` in `epoch`."""

    def on_epoch(self, record: EpochRecord) -> None:
        """Called after every validation, with that epoch's `record`."""

    def on_end(self) -> None:
        """Called after the last epoch."""

    def should_stop(self) -> bool:
        """Return true to save a checkpoint and raise `KeyboardInterrupt`."""
        return False
