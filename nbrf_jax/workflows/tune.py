"""Resumable hyperparameter search on a validation split, with Optuna's TPE sampler."""

import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna import distributions

from nbrf_jax.benchmarks.timing import get_machine_metadata
from nbrf_jax.config.run_config import RunConfig
from nbrf_jax.config.settings import Config, ResolvedConfig
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.errors import DivergedError, InputError, run_and_capture_error
from nbrf_jax.evaluation.results import ResultRow, read_results, record_result
from nbrf_jax.evaluation.test_set import UNSEEN
from nbrf_jax.files import write_text_atomically
from nbrf_jax.reporting.figures import plot_search_progress, save_figure
from nbrf_jax.training import fit
from nbrf_jax.workflows.grid import format_run_name
from nbrf_jax.workflows.job import TrainingJob
from nbrf_jax.workflows.run_directory import CHECKPOINT_FILE

TRIALS_FILE, BEST_CONFIG_FILE, PLOT_FILE = "trials.jsonl", "best.toml", "search.png"
VALIDATION_FRACTION = 0.15
RANDOM_TRIAL_COUNT = 6
DEFAULT_SEARCH = ("learning_rate", "weight_decay", "dropout", "augment")
DEFAULT_RANGES = {
    "learning_rate": (1e-4, 0.05),
    "weight_decay": (0.0, 0.3),
    "dropout": (0.0, 0.6),
    "augment": (0.0, 1.0),
    "noise_ratio": (0.1, 1.0),
    "hidden": (8, 256),
    "batch_size": (16, 256),
}
MIN_LOG_SCALE_RATIO = 10  # a range with at least this ratio of high to low is sampled in log scale
_SAMPLER_STREAM = 4
_SEARCHABLE_SETTINGS = [field.name for field in fields(Config) if field.name != "seed"]


class HyperparameterSearch:
    """The trials in one directory. They use neither the test split nor any OOD set.

    Args:
        config: the settings that the trials start from.
        specs: the search space, as in `hidden`, `dropout=0:0.3` or `variant=RF,NBRF-PI`.
            None selects `DEFAULT_SEARCH`.
        output_directory: holds the trials, including those of an interrupted search.
    """

    def __init__(
        self, config: RunConfig, specs: Sequence[str] | None, output_directory: Path
    ) -> None:
        self._config, self._directory = config, output_directory
        self._dataset_reader = cache(read_dataset)
        gradient_settings = {x.name for x in fields(Config) if x.metadata.get("gradient_only")}
        needs_gradients = any(_parse_name(x) in gradient_settings for x in specs or DEFAULT_SEARCH)
        self._trial_config = config.with_gradient_descent() if needs_gradients else config
        plan = self._create_job({}, None).plan
        if needs_gradients and not plan.variant.solver.is_iterative:
            raise InputError(
                f"{plan.variant.name} is fitted in closed form, so gradient-descent settings have "
                "no effect; search other settings"
            )
        self._initial_settings = plan.settings
        can_augment = plan.feature_type in ("learned", "pixels")
        specs = specs or [name for name in DEFAULT_SEARCH if can_augment or name != "augment"]
        self._space = {_parse_name(x): _parse_distribution(x, plan.settings) for x in specs}
        # Held-out classes are the only OOD data that a search can validate rejection on.
        self.objective = "1 - OSCR" if config.known else "error"
        space = {name: distributions.distribution_to_json(x) for name, x in self._space.items()}
        self._signature = {"recipe": format_run_name(config), "space": space}
        trials = read_results(output_directory / TRIALS_FILE).values()
        self.trials = sorted(trials, key=lambda trial: trial["number"])
        if any(trial.get("question") != self._signature for trial in self.trials):
            raise InputError(
                f"{output_directory} contains a search with other settings; choose another output "
                "directory"
            )

    @property
    def best(self) -> ResultRow:
        """The trial with the lowest objective; ties go to the earliest."""
        return min(self.trials, key=lambda trial: trial["objective"])

    def run(self, trial_count: int) -> Iterator[ResultRow]:
        """Run and yield trials until there are `trial_count`, updating the results after each."""
        while len(self.trials) < trial_count:
            number, settings = len(self.trials) + 1, self._suggest_settings()
            checkpoint = self._directory / f".{number}-{CHECKPOINT_FILE}"
            result = run_and_capture_error(self._run_trial, settings, checkpoint)
            if isinstance(result, Exception):
                # Invalid or diverging settings get the worst objective. In the first trial, any
                # error other than divergence points to the base config, and ends the search.
                if not isinstance(result, DivergedError if number == 1 else InputError):
                    raise result
                result = {"objective": 1.0, "failure": str(result)}
            trial = {
                "number": number,
                "settings": settings,
                **result,
                "machine": get_machine_metadata(),
            }
            row = trial | {"question": self._signature}
            record_result(self._directory / TRIALS_FILE, f"{number:05}", row)
            checkpoint.unlink(missing_ok=True)
            self.trials.append(trial)
            self.write_results()
            yield trial

    def write_results(self) -> None:
        """Write the best config so far, and the plot of the objective by trial."""
        best_config = self._config.with_overrides(self.best["settings"])
        write_text_atomically(self._directory / BEST_CONFIG_FILE, best_config.to_toml())
        objectives = [None if "failure" in trial else trial["objective"] for trial in self.trials]
        save_figure(plot_search_progress(objectives, self.objective), self._directory / PLOT_FILE)

    def _suggest_settings(self) -> dict[str, Any]:
        """Depends only on the recorded trials, so that a resumed search gives the same results."""
        rng = np.random.default_rng([self._config.seed, _SAMPLER_STREAM, len(self.trials)])
        seed = int(rng.integers(2**32))
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=seed)
        study = optuna.create_study(sampler=sampler)
        study.add_trials(
            optuna.trial.create_trial(
                params=trial["settings"], distributions=self._space, value=trial["objective"]
            )
            for trial in self.trials
        )
        if not self.trials:
            initial = self._initial_settings
            initial = initial.with_overrides({"dropout": initial.dropout or 0.0})
            values = {name: getattr(initial, name) for name in self._space}
            study.enqueue_trial(
                {name: x for name, x in values.items() if _is_in_support(self._space[name], x)}
            )
        return study.ask(self._space).params

    def _create_job(self, settings: dict[str, Any], checkpoint: Path | None) -> TrainingJob:
        config = self._trial_config.with_overrides(settings | {"foreign": ()})
        return TrainingJob(config, checkpoint, self._dataset_reader, VALIDATION_FRACTION)

    def _run_trial(self, settings: dict[str, Any], checkpoint: Path) -> ResultRow:
        job = self._create_job(settings, checkpoint)
        task, validation_set = job.load_data()
        metrics = job.evaluate(fit.train_model(task), validation_set).metrics
        unseen_metrics = metrics["foreign"].get(UNSEEN)
        score = unseen_metrics["oscr"] if unseen_metrics else metrics["accuracy"]
        return {"objective": 1 - score, "metrics": metrics}


def _parse_name(spec: str) -> str:
    return spec.partition("=")[0].lower().replace("-", "_")


def _parse_distribution(spec: str, initial: ResolvedConfig) -> distributions.BaseDistribution:
    """Parse NAME, NAME=LOW:HIGH or NAME=A,B. A default range widens to the `initial` value."""
    name, text = _parse_name(spec), spec.partition("=")[2]
    if name not in _SEARCHABLE_SETTINGS:
        raise InputError(f"cannot search {name!r}; choose from {', '.join(_SEARCHABLE_SETTINGS)}")
    if text:
        tokens = text.split(":" if ":" in text else ",")
        values = [getattr(Config(**{name: _parse_value(token)}), name) for token in tokens]
        if ":" not in text:
            return distributions.CategoricalDistribution(values)
    elif name in DEFAULT_RANGES:
        values = [*DEFAULT_RANGES[name], getattr(initial, name) or DEFAULT_RANGES[name][0]]
    else:
        raise InputError(f"{name} has no default range; give {name}=LOW:HIGH or {name}=A,B")
    if not all(type(value) in (int, float) for value in values):
        raise InputError(f"a range of {name} must be numeric, got {text!r}; give {name}=A,B")
    low, high = min(values), max(values)
    is_logarithmic = 0 < MIN_LOG_SCALE_RATIO * low <= high
    if type(low) is int:
        return distributions.IntDistribution(low, high, log=is_logarithmic)
    return distributions.FloatDistribution(low, high, log=is_logarithmic)


def _parse_value(text: str) -> Any:
    """Parse a TOML scalar, also accepting `True` and `.5`; anything else stays a string."""
    for candidate in (text.lower(), f"0{text}"):
        with suppress(ValueError):
            return tomllib.loads(f"value = {candidate}")["value"]
    return text


def _is_in_support(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, distributions.CategoricalDistribution):
        return value in distribution.choices
    return isinstance(value, int | float) and distribution.low <= value <= distribution.high
