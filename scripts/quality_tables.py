"""Markdown tables of accuracy and OOD detection, computed from the rows in results/."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from itertools import product
from statistics import fmean

from nbrf_jax.evaluation.results import ResultRow, describe_hardware, estimate_mean, read_results
from nbrf_jax.evaluation.study import Study
from nbrf_jax.text_tables import format_table
from scripts import RESULTS
from scripts.measure_quality import ABLATIONS, DATASETS, DOMAIN_RUNS
from scripts.measure_speed import SEPARABLE_ABLATIONS

DATASET_TITLES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST", "kmnist": "KMNIST"}
BASELINE_TITLES = {
    "max_softmax": "max softmax",
    "energy": "energy",
    "mahalanobis": "Mahalanobis",
    "nearest_neighbours": "5-NN",
}
PHOTO_CONFIG_TITLES = {
    "default": "default",
    "photos-best": "`--config photos-best`",
    "photos-fast": "`--config photos-fast`",
    "noise": "`--noise-ratio 1`",
}
PHOTO_SIZE_TITLES = {
    "5": "5 images per class",
    "20": "20 images per class",
    "default": "all images",
}
# (method, baseline) pairs behind the first paper's claims, and the effect of `noise_gradient`.
STUDY_COMPARISONS = (
    *product(("NBRF-TI", "NBRF-SI", "NBRF2-SI", "NBRF2-TI", "NBRF2-TF", "RF"), ["CNN-FF"]),
    *product(("NBRF2-TI", "NBRF2-TF"), ["RF"]),
    *((f"{variant} noise_gradient=True", variant) for variant in ("NBRF2-TF", "NBRF-BF")),
)


def select_rows(file_name: str, pattern: str = "*") -> list[ResultRow]:
    """Read the rows of results/`file_name` whose names match the glob `pattern`."""
    return [
        row for name, row in read_results(RESULTS / file_name).items() if fnmatch(name, pattern)
    ]


def format_percent(fractions: Iterable[float], digits: int = 2) -> str:
    """Format the mean of `fractions` as a percentage with `digits` decimal digits."""
    return f"{100 * fmean(fractions):.{digits}f}"


def _select_metrics(pattern: str, file_name: str = "quality.jsonl") -> list[ResultRow]:
    return [row["metrics"] for row in select_rows(file_name, pattern)]


def _format_accuracy(runs: list[ResultRow], digits: int = 2) -> str:
    return format_percent((run["accuracy"] for run in runs), digits)


def _format_far_auroc(ood_results: Iterable[ResultRow], digits: int = 2) -> str:
    """Mean AUROC against the other members of DATASETS."""
    aurocs = (
        result[name]["auroc"] for result in ood_results for name in DATASETS if name in result
    )
    return format_percent(aurocs, digits)


def _format_near_auroc(ood_results: Iterable[ResultRow], digits: int = 2) -> str:
    """Mean AUROC against unseen classes. Rows without `test_only` count test images only."""
    results = (result["unseen"] for result in ood_results)
    return format_percent((x.get("test_only", x)["auroc"] for x in results), digits)


def _get_ood_results(runs: list[ResultRow], baseline: str | None = None) -> list[ResultRow]:
    if baseline:
        return [run["comparison"]["detectors"][baseline] for run in runs]
    return [run["foreign"] for run in runs]


def _summarize_photos(pattern: str, baseline: str | None = None) -> tuple[str, str]:
    results = [
        row["detectors"][baseline]
        if baseline
        else row["metrics"] | row["metrics"]["foreign"]["unseen"]
        for row in select_rows("photos.jsonl", pattern)
    ]
    return _format_accuracy(results, 1), format_percent((x["auroc"] for x in results), 1)


def _list_photo_datasets(prefix: str) -> list[str]:
    return sorted({row["name"].split("/")[1] for row in select_rows("photos.jsonl", f"{prefix}/*")})


def _summarize_cifar10(backbone: str) -> tuple[str, str]:
    rows = select_rows("cifar10/rows.jsonl")
    runs = [row["metrics"] for row in rows if row["config"]["backbone"] == backbone]
    return _format_accuracy(runs), _format_near_auroc(_get_ood_results(runs))


def _format_headline() -> str:
    photos = ("five small photo datasets", "unseen classes")
    baseline = _summarize_photos("default/*", "nearest image, class token")
    cifar10 = _summarize_cifar10("dinov2-small")
    rows = [
        (*photos, "default (pretrained)", *_summarize_photos("default/*")),
        (*photos, "`photos-best` (pretrained)", *_summarize_photos("photos-best/*")),
        (*photos, "nearest-neighbour baseline", *baseline),
        ("a subset of CIFAR-10", "unseen classes", "default (pretrained)", *cifar10),
    ]
    for ood_data, prefix, datasets, format_auroc in (
        ("unseen classes", "unseen", DATASETS[:2], _format_near_auroc),
        ("the other two datasets", "pi", DATASETS, _format_far_auroc),
    ):
        for dataset in datasets:
            runs = _select_metrics(f"{prefix}/{dataset}/*")
            cells = (_format_accuracy(runs), format_auroc(_get_ood_results(runs)))
            rows.append((DATASET_TITLES[dataset], ood_data, "default (from scratch)", *cells))
    return format_table(("Training data", "OOD data", "Model", "Accuracy, %", "AUROC, %"), rows)


def _format_photos() -> str:
    datasets = _list_photo_datasets("default")
    rows = [
        (title, *("/".join(_summarize_photos(f"{key}/{x}/*")) for x in (*datasets, "*")))
        for key, title in PHOTO_CONFIG_TITLES.items()
    ]
    return format_table(("accuracy/AUROC, %", *datasets, "mean"), rows)


def _format_photo_baselines() -> str:
    baselines = [None, *select_rows("photos.jsonl", "default/*")[0]["detectors"]]
    rows = [
        (x or "NBRF-K", *("/".join(_summarize_photos(f"{key}/*", x)) for key in PHOTO_SIZE_TITLES))
        for x in baselines
    ]
    return format_table(("accuracy/AUROC, %", *PHOTO_SIZE_TITLES.values()), rows)


def _format_backbones() -> str:
    backbones = ("dinov2-small", "convnet")
    rows = [
        (dataset, *("/".join(_summarize_photos(f"backbone/{dataset}/{x}")) for x in backbones))
        for dataset in _list_photo_datasets("backbone")
    ]
    return format_table(("accuracy/AUROC, %", *(f"`{name}`" for name in backbones)), rows)


def _format_acceptance() -> str:
    rows = []
    for key, title in PHOTO_SIZE_TITLES.items():
        runs = _select_metrics(f"{key}/*", "photos.jsonl")
        rates = [1 - run["known_rejected"] for run in runs]
        rejected = [run["foreign"]["unseen"]["rejected"] for run in runs]
        cells = (format_percent(x, 1) for x in (rates, [min(rates)], [max(rates)], rejected))
        rows.append((title, *cells))
    return format_table(("photos, %", "accepted, mean", "min", "max", "unseen rejected"), rows)


def _format_far_ood() -> str:
    groups = [
        (model, dataset, f"{prefix}/{dataset}{suffix}")
        for model, prefix, suffix in (
            ("default", "pi", "/*"),
            ("`--backbone convnet`", "convnet/pi", "/*"),
            ("`--config dcnn-nbrf`", "domains/alone", ""),
        )
        for dataset in DATASETS
    ]
    groups += [
        ("`--config fast`", "mnist", "fast/*"),
        ("`--config paper_mnist`", "mnist", "paper/*"),
    ]
    rows = []
    for model, dataset, pattern in groups:
        runs = _select_metrics(pattern)
        accepted = format_percent(1 - run["known_rejected"] for run in runs)
        cells = (_format_accuracy(runs), _format_far_auroc(_get_ood_results(runs)), accepted)
        rows.append((model, DATASET_TITLES[dataset], *cells, len(runs)))
    return format_table(("%", "trained on", "accuracy", "AUROC", "known accepted", "seeds"), rows)


def _format_baselines() -> str:
    rows = []
    for ood_data, pattern, datasets, format_auroc in (
        ("other datasets", "pi/{}/0", DATASETS, _format_far_auroc),
        ("unseen classes", "unseen/{}/*", DATASETS[:2], _format_near_auroc),
    ):
        for dataset in datasets:
            deep, shallow = (_select_metrics(x + pattern.format(dataset)) for x in ("", "convnet/"))
            results = [_get_ood_results(deep), _get_ood_results(shallow)]
            compared = deep if all("comparison" in run for run in deep) else shallow
            results += [_get_ood_results(compared, name) for name in BASELINE_TITLES]
            rows.append((f"{DATASET_TITLES[dataset]}, {ood_data}", *map(format_auroc, results)))
    header = ("AUROC, %", "`convnet-deep`", "`convnet`", *BASELINE_TITLES.values())
    return format_table(header, rows)


def _format_cifar10() -> str:
    rows = [(f"`{x}`", *_summarize_cifar10(x)) for x in ("dinov2-small", "dinov2-base")]
    return format_table(("NBRF-K on", "accuracy, %", "AUROC, %"), rows)


def _format_ablations() -> str:
    runs = {name: _select_metrics(f"ablation/{name}")[0] for name in ABLATIONS}
    reference = runs["nothing changed"]
    runs |= {name: reference | {"foreign": x} for name, x in reference["shorter_scores"].items()}
    rows = []
    for name, run in runs.items():
        aurocs = (x([run["foreign"]]) for x in (_format_far_auroc, _format_near_auroc))
        rows.append((name, _format_accuracy([run]), *aurocs))
    return format_table(("%", "accuracy", "AUROC, other datasets", "AUROC, unseen classes"), rows)


def _format_study() -> str:
    study = Study(select_rows("paper/rows.jsonl"))

    def collect_by_seed(method: str) -> list[dict[int, float]]:
        accuracies = [
            {
                row["seed"]: 100 * row["metrics"]["accuracy"]
                for row in study.get_runs(method, dataset)
            }
            for dataset in DATASETS
        ]
        return [
            *accuracies,
            *(study.average_ood_pairs(method, key) for key in ("rejected", "auroc")),
        ]

    def format_difference(values: dict[int, float], baselines: dict[int, float]) -> str:
        if not (
            interval := estimate_mean([values[x] - baselines[x] for x in values if x in baselines])
        ):
            return ""
        text = f"{interval.mean:+.2f}" + (f"±{interval.margin:.2f}" if interval.margin else "")
        return f"**{text}**" if interval.margin and abs(interval.mean) > interval.margin else text

    rows = [
        (*pair, *map(format_difference, *map(collect_by_seed, pair))) for pair in STUDY_COMPARISONS
    ]
    accuracies = (f"accuracy, {title}" for title in DATASET_TITLES.values())
    return format_table(("method", "minus", *accuracies, "OOD rejected", "AUROC"), rows)


def _format_separable_errors() -> str:
    errors = [1 - _select_metrics(f"dcnn/{dataset}")[0]["accuracy"] for dataset in DATASETS]
    cells = (*(format_percent([error]) for error in errors), format_percent(errors))
    return format_table(("", *DATASET_TITLES.values(), "mean"), [("error, %", *cells)])


def _format_separable_ablations() -> str:
    all_rows, rows = select_rows("dcnn-parts/rows.jsonl"), []
    for backbone, title in SEPARABLE_ABLATIONS.items():
        runs = [row["metrics"] for row in all_rows if row["config"]["backbone"] == backbone]
        error = estimate_mean([100 * (1 - run["accuracy"]) for run in runs])
        assert error is not None
        cells = (f"{error.mean:.2f}±{error.margin:.2f}", f"{runs[0]['parameters']:,}")
        rows.append((title, f"`{backbone}`", *cells))
    return format_table(("change", "`--backbone`", "error, %", "parameters"), rows)


def _format_domains() -> str:
    rows = []
    for name, config, _ in DOMAIN_RUNS:
        run = _select_metrics(name)[0]
        accuracies = map(
            _format_accuracy, (_select_metrics(f"domains/alone/{run['dataset']}"), [run])
        )
        title = DATASET_TITLES[run["dataset"]]
        rows.append((title, f"`{config}`", *accuracies, f"{run['own_parameters']:,}"))
    routing = run["mixed"]["domains"].values()
    table = format_table(("domain", "config", "alone, %", "added, %", "parameters added"), rows)
    keys = ("domain_right", "domain_and_class_right")
    domain_accuracy, joint_accuracy = (format_percent(x[key] for x in routing) for key in keys)
    return (
        f"{table}\n\nWith no domain specified, the last model selects the correct domain for "
        f"{domain_accuracy}% of all test images, and the correct class too for {joint_accuracy}%."
    )


def _format_pruning() -> str:
    results, rows = select_rows("pruning.jsonl"), []
    for result, stage in product(results, ("original", "pruned")):
        run = result["metrics"]["original"] if stage == "original" else result["metrics"]
        sizes = (f"{run[key]:,}" for key in ("parameters", "multiplications"))
        quality = (_format_accuracy([run]), _format_far_auroc([run["foreign"]]))
        milliseconds = f"{result['predict'][stage]['ms']:.0f}"
        rows.append((f"`{result['name']}`, {stage}", *sizes, *quality, milliseconds))
    header = ("", "parameters", "multiplications", "accuracy, %", "AUROC, %", "predict, ms")
    machines = " and ".join(dict.fromkeys(map(describe_hardware, results)))
    return f"{format_table(header, rows)}\n\nTimed on {machines}." if rows else "Not measured."


TABLES: dict[str, Callable[[], str]] = {
    "headline": _format_headline,
    "photos": _format_photos,
    "photo-baselines": _format_photo_baselines,
    "backbones": _format_backbones,
    "acceptance": _format_acceptance,
    "far-ood": _format_far_ood,
    "baselines": _format_baselines,
    "cifar10": _format_cifar10,
    "ablations": _format_ablations,
    "study": _format_study,
    "separable-errors": _format_separable_errors,
    "separable-ablations": _format_separable_ablations,
    "domains": _format_domains,
    "pruning": _format_pruning,
}
