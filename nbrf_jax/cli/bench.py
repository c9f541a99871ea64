"""`nbrf bench`: time the heads, the training step or prediction on this machine."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from nbrf_jax.cli import flags, runtime
from nbrf_jax.config.registry import BACKBONES, PAPER_VARIANTS
from nbrf_jax.config.settings import PRECISIONS, Config
from nbrf_jax.errors import InputError
from nbrf_jax.files import reserve_unique_path

DEFAULT_CONFIG_NAME = "default"
type ResultRows = Iterable[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add one subcommand per benchmark to `parser`."""
    add_parser = parser.add_subparsers(dest="subject", required=True).add_parser
    heads = add_parser("heads", help="vmapped and looped heads, forward and backward")
    step = add_parser("step", help="the training step that train runs")
    predict = add_parser("predict", help="Model.predict, from arrays to predictions")
    photos = add_parser("photos", help="a pretrained model, from image files to predictions")

    for flag, name in (("--classes", "class"), ("--hidden", "hidden unit"), ("--batch", "image")):
        _add_count_list(heads, flag, f"{name} counts; every combination is timed")
    _add_count(heads, "--features", "inputs of each head", 800)
    heads.add_argument("--plot", type=Path, metavar="PNG", help="default: a new bench-heads.png")

    step.add_argument("--textbook", action="store_true", help="also time textbook JAX")
    _add_count(step, "--seeds", "models to train at once, as sweep does", 1)
    step.add_argument("--precision", choices=PRECISIONS, default="default", help="as in train")
    step.add_argument("--variant", nargs="+", help="default: the paper's fourteen variants")
    _add_count_list(step, "--batch", "images per step (default: the variant's)")
    predict.add_argument("--variant", nargs="+", default=["NBRF2-SF"], help="default: NBRF2-SF")
    _add_count_list(predict, "--batch", "images per call", [1, 1000])
    for subparser in (step, predict):
        subparser.add_argument("--backbone", nargs="+", help="default: the variant's")
        _add_count_list(subparser, "--shape", "height, width and channels", [28, 28, 1])
        _add_count(subparser, "--classes", "number of classes", 10)
        _add_count(subparser, "--hidden", "hidden units per class (default: the variant's)")

    photos.add_argument(
        "--config",
        nargs="+",
        default=[DEFAULT_CONFIG_NAME],
        help=f"models to time: {DEFAULT_CONFIG_NAME}, or a config as in train, such as photos-fast",
    )
    photos.add_argument("--weights", metavar="DIR", help="the encoder's checkpoint, as in train")
    photos.add_argument("--folder", type=Path, help="image directory (default: generated images)")
    _add_count(photos, "--count", "files per call", 48)

    for subparser in (step, predict, photos):
        subparser.add_argument("--peer", action="store_true", help="also time the tuned peers")
    for subparser in (heads, step, predict, photos):
        _add_count(subparser, "--rounds", "timing samples of each implementation", 9)
        flags.add_json_flag(subparser)


def _add_count(
    parser: argparse.ArgumentParser, flag: str, description: str, default: int | None = None
) -> None:
    suffix = f" (default: {default})" if default else ""
    parser.add_argument(
        flag, type=flags.parse_positive_int, default=default, help=description + suffix
    )


def _add_count_list(
    parser: argparse.ArgumentParser, flag: str, description: str, default: list[int] | None = None
) -> None:
    suffix = f" (default: {' '.join(map(str, default))})" if default else ""
    parser.add_argument(
        flag,
        type=flags.parse_positive_int,
        nargs="+",
        default=default,
        metavar="N",
        help=description + suffix,
    )


def run(subject: str, as_json: bool, plot: Path | None = None, **options: Any) -> None:
    """Run one benchmark and print its result.

    Args:
        subject: "heads", "step", "predict" or "photos".
        as_json: Whether to print JSON instead of tables.
        plot: The output path of the figure, for "heads".
        **options: The subcommand's other arguments.
    """
    # Compilation times are part of the result, so the compilation cache is disabled.
    runtime.configure_process(compilation_cache=False)
    from nbrf_jax.benchmarks.tables import format_benchmark_report, format_workload
    from nbrf_jax.benchmarks.timing import get_machine_metadata
    from nbrf_jax.evaluation.results import describe_hardware

    if plot is not None and plot.suffix.lower() != ".png":
        raise InputError(f"--plot must end in .png, got {plot}")
    benchmarks: dict[str, Callable[..., ResultRows]] = {"heads": _run_heads, "photos": _run_photos}
    rows = []
    for row in benchmarks.get(subject, partial(_run_network, subject))(**options):
        rows.append(row)
        print(f"timed {format_workload(row)}", file=sys.stderr, flush=True)
    result = {"bench": subject, "machine": get_machine_metadata(), "rows": rows}
    print(json.dumps(result, indent=2) if as_json else format_benchmark_report(result))
    if subject == "heads":
        from nbrf_jax.reporting import figures

        plot = plot or reserve_unique_path(Path("bench-heads.png"), is_directory=False)
        figures.save_figure(figures.plot_head_benchmark(rows, describe_hardware(result)), plot)
        print(f"Wrote the figure to {plot}", file=sys.stderr)


def _run_heads(features: int, rounds: int, **sizes: Sequence[int] | None) -> ResultRows:
    from nbrf_jax.benchmarks.heads import benchmark_heads, make_size_grid

    return benchmark_heads(make_size_grid(**sizes), features, rounds)


def _run_photos(
    config: Sequence[str],
    weights: str | None,
    folder: Path | None,
    count: int,
    peer: bool,
    rounds: int,
) -> ResultRows:
    from nbrf_jax.benchmarks.photos import benchmark_photos
    from nbrf_jax.config.run_config import read_settings

    def load_config(name: str) -> Config:
        settings = {} if name == DEFAULT_CONFIG_NAME else read_settings(name)
        settings |= {"weights": weights} if weights else {}
        field_names = [field.name for field in fields(Config)]
        return Config().with_overrides(
            {key: settings[key] for key in field_names if key in settings}
        )

    configs = {name: load_config(name) for name in config}
    return benchmark_photos(configs, folder, count, peer, rounds)


def _run_network(
    subject: str,
    variant: Sequence[str] | None,
    backbone: Sequence[str] | None,
    batch: Sequence[int] | None,
    shape: Sequence[int],
    classes: int,
    hidden: int | None,
    peer: bool,
    rounds: int,
    precision: str = "default",
    textbook: bool = False,
    seeds: int = 1,
) -> ResultRows:
    from nbrf_jax.benchmarks import network

    if len(shape) != 3:
        raise InputError(f"--shape must be height, width and channels, got {list(shape)}")
    if classes < 2:
        raise InputError(f"--classes must be at least 2, got {classes}")
    baselines = [name for name, is_set in (("peer", peer), ("textbook", textbook)) if is_set]
    supported = [name for name, spec in BACKBONES.items() if set(baselines) <= set(spec.baselines)]
    workloads = []
    axes: list[Any] = [variant or PAPER_VARIANTS, backbone or [None], batch or [None]]
    for variant_name, backbone_name, batch_size in itertools.product(*axes):
        config = Config(variant_name, backbone_name, hidden=hidden).resolve_defaults(
            network.EXAMPLE_COUNT
        )
        if BACKBONES[config.backbone].pretrained:
            raise InputError(
                f"--backbone must be trainable, got {config.backbone}; time it with bench photos"
            )
        if baselines and (config.variant not in PAPER_VARIANTS or config.backbone not in supported):
            raise InputError(
                f"--{' with --'.join(baselines)} requires one of the paper's variants on "
                f"{' or '.join(supported)}, got {config.variant} on {config.backbone}"
            )
        sizes = (batch_size or config.batch_size, tuple(shape), classes, config.hidden)
        workloads.append(network.Workload(config.variant, *sizes, config.backbone))
    if subject == "step":
        return network.benchmark_step(workloads, precision, peer, textbook, rounds, seeds)
    return network.benchmark_predict(workloads, peer, rounds)
