"""Progress of a run: progress bars on a terminal, and log lines otherwise."""

import math
import signal
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TextIO

from nbrf_jax.training.observer import EpochRecord, Observer

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_SECONDS = 15
MAX_EPOCH_LINES = 50


class ProgressReporter(Observer):
    """Prints progress, and turns SIGINT or SIGTERM during training into a checkpoint.

    Use it as a context manager, which removes the progress bar and restores the signal handlers.
    """

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._bar: Progress | None = None
        self._reading_start: tuple[float, int] | None = None  # (time, images already read)
        self._last_log_time = -math.inf
        self._is_stop_requested = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.on_end()

    def on_reading(self, completed_count: int, total_count: int) -> None:
        now = time.monotonic()
        if completed_count >= total_count:
            if self._reading_start is not None:
                self._stop_bar()
            self._reading_start, self._last_log_time = None, -math.inf
            return
        if self._reading_start is None:
            self._reading_start, self._last_log_time = (now, completed_count), now
            self._start_bar("reading images", sys.stderr)
        start_time, start_count = self._reading_start
        if self._bar is not None:
            self._bar.update(self._task, completed=completed_count, total=total_count)
        elif completed_count > start_count and self._is_log_due():
            seconds_left = round(
                (now - start_time)
                * (total_count - completed_count)
                / (completed_count - start_count)
            )
            time_left = timedelta(seconds=seconds_left)
            line = f"reading images: {completed_count:,} of {total_count:,}, {time_left} left"
            self._log_line(line, sys.stderr)

    def on_duplicates(self, duplicate_count: int, train_count: int, test_count: int) -> None:
        if duplicate_count:
            print(
                f"Duplicates: {duplicate_count:,} examples duplicate another. Each cluster stays "
                f"in one split: {train_count:,} training and {test_count:,} test examples.",
                flush=True,
            )

    def on_start(self, metadata: dict[str, Any]) -> None:
        self._epoch_count = metadata["epochs"]
        sizes = [f"{metadata['train']:,} examples"]
        sizes += [f"{metadata[x]:,} for {x}" for x in ("validation", "calibration") if metadata[x]]
        print(
            f"Training: {', '.join(sizes)}; "
            + "{parameters:,} parameters, at most {steps:,} steps, on {device}".format(**metadata)
            + (f", {metadata['devices']} devices" if metadata["devices"] > 1 else "")
            + (f", resuming after step {metadata['step']:,}" if metadata["step"] else ""),
            flush=True,
        )
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handler = signal.signal(signal_number, self._request_stop)
            self._cleanup.callback(signal.signal, signal_number, previous_handler)
        self._start_bar("compiling", sys.stdout)

    def on_steps(self, epoch: int, completed_steps: int, steps_per_epoch: int) -> None:
        if self._bar is not None:
            description = f"epoch {epoch} of {self._epoch_count}"
            self._bar.update(
                self._task,
                description=description,
                completed=completed_steps,
                total=steps_per_epoch,
            )
        elif completed_steps < steps_per_epoch and self._is_log_due():
            self._log_line(f"epoch {epoch:>2}  step {completed_steps} of {steps_per_epoch}")

    def on_epoch(self, record: EpochRecord) -> None:
        line = f"epoch {record.epoch:>2}  loss {record.train_loss:.4f}"
        line += f"  accuracy {record.train_accuracy:.2%}"
        if record.validation_loss is not None:
            line += f"  validation loss {record.validation_loss:.4f}"
            line += f"  accuracy {record.validation_accuracy:.2%}"
        epochs_per_line = math.ceil(self._epoch_count / MAX_EPOCH_LINES)
        if (self._epoch_count - record.epoch) % epochs_per_line == 0:
            self._log_line(f"{line}  {record.seconds:.1f} s")
        if self._bar is not None:
            self._bar.reset(self._task)

    def on_end(self) -> None:
        self._stop_bar()
        self._cleanup.close()

    def should_stop(self) -> bool:
        return self._is_stop_requested

    def _request_stop(self, *_: object) -> None:
        """A second signal interrupts immediately, without a checkpoint."""
        if self._is_stop_requested:
            raise KeyboardInterrupt
        self._is_stop_requested = True

    def _start_bar(self, description: str, stream: TextIO) -> None:
        """Replace the current bar with a new one on `stream`, if that is a terminal."""
        self._stop_bar()
        if not stream.isatty():
            return
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=Console(file=stream),
            transient=True,
            redirect_stdout=stream is sys.stdout,  # output piped to a file must stay there
        )
        self._task = self._bar.add_task(description, total=None)
        self._bar.start()

    def _stop_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _is_log_due(self) -> bool:
        return time.monotonic() - self._last_log_time > LOG_INTERVAL_SECONDS

    def _log_line(self, line: str, stream: TextIO | None = None) -> None:
        print(line, file=stream, flush=True)
        self._last_log_time = time.monotonic()
