"""Command line of `bin/measure`, which regenerates the measurements in docs/benchmarks.md."""

import argparse
import sys
from pathlib import Path

from nbrf_jax.cli import runtime
from nbrf_jax.data.sources import resolve_source
from scripts import RESULTS, ROOT, doc_tables, measure_quality, measure_speed

RECORDED_SUBJECTS = ("gpu", "speed", "scale", "quality", "pruning", "photos", "collapse")
PRINTED_SUBJECTS = ("audit", "duplicates", "incremental", "kernel", "listing")


def _resolve_path(text: str) -> Path:
    return Path(text).resolve()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "subject",
        choices=(*RECORDED_SUBJECTS, *PRINTED_SUBJECTS, "example", "docs"),
        help="example redraws the README's figure; docs only updates the tables from results/",
    )
    add("--only", default="*", metavar="PATTERN", help="rows to measure, such as 'step*'")
    add("--results", type=_resolve_path, default=RESULTS, metavar="DIR", help="default: results/")
    add("--sets", type=_resolve_path, nargs="+", default=[], metavar="DIR", help="photo datasets")
    add("--small-sets", nargs="+", default=[], metavar="DATA", help="photos: compare backbones")
    add("--notmnist", type=_resolve_path, metavar="NPZ", help="quality: an additional OOD set")
    add("--rehearse", action="store_true", help="gpu: tiny sizes, on any device, into runs/")
    add(
        "--dataset", type=resolve_source, default="sample", help="gpu: the digits (default: sample)"
    )
    add("--rows", type=int, help="audit: also time the command on this many feature vectors")
    add("--seed", type=int, default=1, help="duplicates: the settings were tuned with seed 0")
    add("--no-encoder", action="store_true", help="duplicates: compare thumbnails only")
    add("--inner", action="store_true", help="incremental: tune clustering on training images")
    return parser


def _print_measurement(options: argparse.Namespace) -> None:
    runtime.configure_process()
    from scripts import measure_audit, measure_photos

    match options.subject:
        case "audit":
            if options.rows:
                print(measure_audit.time_audit_command(options.rows), flush=True)
            if options.sets:
                print(measure_audit.measure_audit(options.sets))
        case "duplicates":
            use_encoder = not options.no_encoder
            print(measure_audit.measure_duplicates(options.sets, use_encoder, options.seed))
        case "incremental":
            print(measure_photos.measure_incremental(options.sets, options.inner))
        case "kernel":
            print(measure_photos.measure_kernel_ablations(options.sets))
        case "listing":
            print(measure_speed.measure_listing())


def _record_measurement(options: argparse.Namespace) -> list[str]:
    """Write the subject's result files, and return the names of the rows that failed."""
    results, pattern = options.results, options.only
    match options.subject:
        case "gpu":
            from scripts import measure_gpu

            return measure_gpu.run_gpu_measurements(
                results, pattern, options.rehearse, options.dataset
            )
        case "speed":
            measure_speed.measure_speed(results, pattern)
        case "scale":
            measure_speed.measure_scaling(results)
        case "quality":
            measure_quality.measure_quality(results, pattern, options.notmnist)
        case "pruning":
            measure_quality.measure_pruning(results, pattern)
        case "example":
            measure_quality.draw_example(ROOT / "docs" / "predictions.png")
        case "photos":
            from scripts.measure_photos import measure_photos

            measure_photos(results, pattern, options.sets, options.small_sets)
        case "collapse":
            from scripts.measure_collapse import measure_collapse

            measure_collapse(results)
    return []


def main() -> None:
    """Run the measurement that the command line names."""
    parser = _build_parser()
    options = parser.parse_args()
    if options.subject in PRINTED_SUBJECTS:
        if not (options.sets or options.rows or options.subject == "listing"):
            parser.error(f"{options.subject} requires at least 1 directory in --sets, got 0")
        _print_measurement(options)
        return
    if options.rehearse and options.results == RESULTS:
        options.results = ROOT / "runs"
    failures = _record_measurement(options)
    if options.results == RESULTS:
        doc_tables.update_pages()
    if failures:
        sys.exit(f"error: these measurements failed: {', '.join(failures)}")
