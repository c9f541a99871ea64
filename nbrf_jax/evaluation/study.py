"""A sweep's results, indexed by method and data set and averaged over seeds. Loads without JAX."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from nbrf_jax.config.registry import VARIANTS
from nbrf_jax.data.formats.catalog import CATALOG
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.results import (
    Estimate,
    ResultRow,
    average_by_seed,
    estimate_mean,
    format_settings,
    read_results,
)

MetricGetter = Callable[[ResultRow], float | None]

_NON_METHOD_SETTINGS = {"variant", "dataset", "foreign"}
# The step benchmark does not vary these settings, and uses the input shape of these data sets.
_UNBENCHMARKED_SETTINGS = {"noise_ratio", "patterns", "outliers", "known", "image_size", "add_to"}
_BENCHMARK_DATASETS = ("mnist", "fashion_mnist", "kmnist")
_BENCHMARK_SHAPE, _BENCHMARK_CLASS_COUNT = [28, 28, 1], 10


class Study:
    """The result rows of one or more sweeps.

    Attributes:
        rows: the rows that a sweep wrote.
        methods: each is a variant, followed by the other settings that vary among the rows.
        datasets: the training data sets.
        test_sets: `datasets`, followed by the other OOD test sets.
    """

    def __init__(self, rows: Iterable[ResultRow]) -> None:
        self.rows = [row for row in rows if "cell" in row]
        if not self.rows:
            raise InputError("the results contain no sweep rows; give a sweep's output directory")
        cells = [row["cell"] for row in self.rows]
        self._varied_settings = {
            name
            for name in {name for cell in cells for name in cell} - _NON_METHOD_SETTINGS
            if any(cell.get(name) != cells[0].get(name) for cell in cells)
        }
        stems = [Path(source).stem for source in {row["dataset"] for row in self.rows}]
        self._runs_by_cell: dict[tuple[str, str], dict[int, ResultRow]] = {}
        sort_keys = {}
        for row in self.rows:
            method, variant = self.get_method_name(row), row["variant"]
            sort_keys[method] = (method != variant, list(VARIANTS).index(variant), method)
            stem = Path(row["dataset"]).stem
            dataset = stem if stems.count(stem) == 1 else row["dataset"]
            self._runs_by_cell.setdefault((method, dataset), {})[row["seed"]] = row
        self.methods = sorted(sort_keys, key=sort_keys.__getitem__)
        self.datasets = _sort_datasets({dataset for _, dataset in self._runs_by_cell})
        ood_sets = {name for row in self.rows for name in row["metrics"]["foreign"]}
        self.test_sets = self.datasets + _sort_datasets(ood_sets - set(self.datasets))

    def get_method_name(self, row: ResultRow, excluded_setting: str | None = None) -> str:
        """Name the method of `row`, omitting `excluded_setting`."""
        names = row["cell"].keys() & (self._varied_settings - {excluded_setting})
        return f"{row['variant']} {format_settings({x: row['cell'][x] for x in names})}".strip()

    def get_runs(self, method: str, dataset: str | None = None) -> list[ResultRow]:
        """List one row per seed of `method` on `dataset`, or on every data set."""
        datasets = self.datasets if dataset is None else [dataset]
        return [row for x in datasets for row in self._runs_by_cell.get((method, x), {}).values()]

    def estimate_metric(
        self, method: str, dataset: str, get_metric: MetricGetter
    ) -> Estimate | None:
        """Average `get_metric(row)` over the seeds of `method` on `dataset`, skipping None."""
        values = map(get_metric, self.get_runs(method, dataset))
        return estimate_mean([value for value in values if value is not None])

    def estimate_percentage(self, method: str, dataset: str, key: str) -> Estimate | None:
        """Average the metric `key`, in percent, over the seeds of `method` on `dataset`."""
        return self.estimate_metric(method, dataset, lambda row: 100 * row["metrics"][key])

    def estimate_ood_percentage(
        self, method: str, dataset: str, test_set: str, key: str
    ) -> Estimate | None:
        """Like `estimate_percentage`, for a metric of the OOD set `test_set`.

        If `test_set` is `dataset`, the key `rejected` refers to the in-distribution test images.
        """
        if test_set == dataset and key == "rejected":
            return self.estimate_percentage(method, dataset, "known_rejected")
        return self.estimate_metric(
            method, dataset, lambda x: _get_ood_percentage(x, test_set, key)
        )

    def list_ood_pairs(self) -> list[tuple[str, str]]:
        """List each (training set, OOD set) pair that has at least one result."""
        pairs = {
            (dataset, test_set)
            for (_, dataset), runs in self._runs_by_cell.items()
            for row in runs.values()
            for test_set in row["metrics"]["foreign"]
        }
        return [(x, y) for x in self.datasets for y in self.test_sets if (x, y) in pairs and x != y]

    def average_ood_pairs(self, method: str, key: str) -> dict[int, float]:
        """Average the OOD metric `key` of `method` over all pairs, in percent, for each seed."""
        groups = [
            {x["seed"]: _get_ood_percentage(x, test_set, key) for x in self.get_runs(method, name)}
            for name, test_set in self.list_ood_pairs()
        ]
        return average_by_seed(groups)

    def format_seed_count(self, method: str) -> str:
        """Format the number of seeds of `method` per data set, such as "10" or "1 to 3"."""
        counts = {len(self.get_runs(method, dataset)) for dataset in self.datasets} - {0}
        return " to ".join(map(str, sorted({min(counts), max(counts)})))

    def format_threshold(self, method: str) -> str:
        """Format the setting that determines the rejection threshold of `method`."""
        config = self.get_runs(method)[0]["config"]
        return f"keep {config['keep']}" if "keep" in config else f"threshold {config['threshold']}"


def get_step_count(row: ResultRow) -> float:
    """Return the number of training steps of `row`."""
    return row["metrics"]["steps"]


def get_train_seconds(row: ResultRow) -> float:
    """Return the training time of `row`, divided among the seeds that were trained with it."""
    return row["metrics"]["train_seconds"] / row["seeds_together"]


def build_seconds_estimator(benchmark: ResultRow) -> MetricGetter:
    """Build a function that multiplies a run's step count by its benchmarked step time.

    Args:
        benchmark: from `read_step_benchmark`. Runs that it does not cover are estimated as None.
    """
    milliseconds = {
        (x["variant"], x.get("backbone", "lenet"), x["batch"], x["hidden"], x["precision"]): (
            x["timings"]["nbrf_jax"]["ms"]
        )
        for x in benchmark["rows"]
        if (x["shape"], x["classes"]) == (_BENCHMARK_SHAPE, _BENCHMARK_CLASS_COUNT)
    }

    def estimate_seconds(row: ResultRow) -> float | None:
        names = ("variant", "backbone", "batch_size", "hidden", "precision")
        key = tuple(row["config"][name] for name in names)
        if row["dataset"] not in _BENCHMARK_DATASETS or _UNBENCHMARKED_SETTINGS & set(row["cell"]):
            return None
        return get_step_count(row) * milliseconds[key] / 1000 if key in milliseconds else None

    return estimate_seconds


def read_step_benchmark(path: Path) -> ResultRow:
    """Read the JSON output of `bench step` at `path`, or merge all those in a `.jsonl` file."""
    try:
        is_jsonl = path.suffix == ".jsonl"
        results = read_results(path).values() if is_jsonl else [json.loads(path.read_bytes())]
        benchmarks = [result for result in results if result.get("bench") == "step"]
        merged = benchmarks[-1] | {"rows": [row for x in benchmarks for row in x["rows"]]}
        build_seconds_estimator(merged)  # validates the keys
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} contains no step times; expected the JSON output of the step benchmark"
        ) from error
    return merged


def _get_ood_percentage(row: ResultRow, test_set: str, key: str) -> float | None:
    metrics = row["metrics"]["foreign"].get(test_set)
    return metrics and 100 * metrics[key]


def _sort_datasets(names: set[str]) -> list[str]:
    """Built-in data sets in catalogue order, then the others alphabetically."""
    return [*(name for name in CATALOG if name in names), *sorted(names - CATALOG.keys())]
