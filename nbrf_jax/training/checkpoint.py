"""The progress of a run, and the checkpoint file from which it resumes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbrf_jax.config.settings import CYCLE_SCHEDULE, Config, ResolvedConfig
from nbrf_jax.errors import InputError
from nbrf_jax.model.migrations import migrate_checkpoint
from nbrf_jax.model.network import Weights
from nbrf_jax.model.serialization import CHECKPOINT_FORMAT, open_file, restore_tree, write_file
from nbrf_jax.noise import Moments
from nbrf_jax.training.device_loop import MetricAccumulator
from nbrf_jax.training.observer import EpochRecord
from nbrf_jax.training.steps import State

# These may change on resumption, because no completed step depends on them.
MUTABLE_SETTINGS = ("checkpoint_seconds", "threshold", "max_error", "confidence")
MUTABLE_SETTINGS_AT_CONSTANT_RATE = (*MUTABLE_SETTINGS, "epochs", "max_steps")


@dataclass
class Progress:
    """Everything that the rest of a run depends on."""

    state: State
    metrics: MetricAccumulator  # of the current epoch
    best: tuple[Weights, Moments]  # at the end of `best_epoch`
    best_epoch: int = 0
    history: list[EpochRecord] = field(default_factory=list)
    seconds: float = 0.0


@dataclass(frozen=True)
class Checkpoint:
    """The checkpoint file of the run with these settings and this data fingerprint."""

    path: Path
    settings: ResolvedConfig
    data_fingerprint: str

    def save(self, progress: Progress) -> None:
        """Write `progress` atomically."""
        header = {
            "settings": self.settings.get_training_settings(),
            "data": self.data_fingerprint,
            "best_epoch": progress.best_epoch,
            "history": [record._asdict() for record in progress.history],
            "seconds": progress.seconds,
        }
        write_file(self.path, CHECKPOINT_FORMAT, header, _build_tree(progress))

    def load(self, template: Progress) -> Progress:
        """Read the progress onto the host. Its arrays must have the shapes of `template`."""
        with open_file(self.path, CHECKPOINT_FORMAT) as contents:
            header, arrays = migrate_checkpoint(*contents)
            self._check_header(header)
            tree = restore_tree(_build_tree(template), arrays)
            return Progress(
                tree["state"],
                tree["tally"],
                tree["best"],
                header["best_epoch"],
                [EpochRecord(**row) for row in header["history"]],
                header["seconds"],
            )

    def _check_header(self, header: dict[str, Any]) -> None:
        saved = Config(**header["settings"]).get_training_settings()
        is_cycle = self.settings.schedule == CYCLE_SCHEDULE
        mutable_names = MUTABLE_SETTINGS if is_cycle else MUTABLE_SETTINGS_AT_CONSTANT_RATE
        for name, value in self.settings.get_training_settings().items():
            if name not in mutable_names and value != saved[name]:
                raise InputError(
                    f"`{name}` must be {saved[name]} to resume {self.path}, got {value}; "
                    "restore it, or start a new run"
                )
        if header["data"] != self.data_fingerprint:
            raise InputError(
                f"{self.path} was trained on other data; restore that data, or start a new run"
            )


def _build_tree(progress: Progress) -> dict[str, Any]:
    return {"state": progress.state, "tally": progress.metrics, "best": progress.best}
