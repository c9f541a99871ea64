"""`nbrf export`."""

import argparse
import json
from pathlib import Path

from nbrf_jax.cli import flags, runtime
from nbrf_jax.cli.console import print_lines
from nbrf_jax.errors import InputError
from nbrf_jax.files import resolve_model_path, write_atomically, write_text_atomically


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's flags to `parser`."""
    flags.add_model_flags(parser)
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="an .onnx file (default: model.jaxexport, for JAX)"
    )
    parser.add_argument(
        "--dtype",
        choices=("uint8", "float32"),
        help="input dtype (default: uint8 for pixels; float32 pixels range from 0 to 1)",
    )


def run(
    model: Path, weights: Path | None, domain: str | None, out: Path | None, dtype: str | None
) -> None:
    """Export a model to ONNX if `out` ends in .onnx, and otherwise to StableHLO with metadata."""
    out = out or resolve_model_path(model).with_suffix(".jaxexport")
    is_onnx, metadata_path = out.suffix.lower() == ".onnx", out.with_name(f"{out.name}.json")
    for path in (out,) if is_onnx else (out, metadata_path):
        if path.exists():
            raise InputError(f"{path} exists; choose another --out")
    runtime.configure_process()
    from nbrf_jax.model.domains import load
    from nbrf_jax.model.export import export_stablehlo, get_export_metadata
    from nbrf_jax.model.onnx_file import save_onnx

    classifier = load(model, weights, domain)
    if is_onnx:
        max_difference = save_onnx(classifier, out, dtype)
        print_lines(
            f"Wrote {out} ({out.stat().st_size / 1e6:,.1f} MB). On test inputs, ONNX Runtime gave "
            f"the same predictions, with scores within {max_difference:.1g}."
        )
        return
    exported = export_stablehlo(classifier, dtype)
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(exported.serialize())
    write_text_atomically(
        metadata_path, json.dumps(get_export_metadata(classifier, dtype), indent=2) + "\n"
    )
    print_lines(f"Wrote {out}, and its class names and input shape to {metadata_path}")
