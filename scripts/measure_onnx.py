"""Compare the documentation's ONNX example with `predict`, and time it.

python -m scripts.measure_onnx IMAGES RUN [RUN ...] --python BARE/bin/python
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import nbrf_jax
from nbrf_jax.data.inputs import convert_inputs
from nbrf_jax.encoders.runtime import PRECISION_VARIABLE
from nbrf_jax.model.onnx_file import save_onnx
from scripts import ROOT

DOCS_PAGE = ROOT / "docs" / "deployment.md"
# Appended to the example, which defines `read` and `classify`.
TIMING_CODE = """
import time
paths = json.load(sys.stdin)
classify(paths[0])
start = time.perf_counter()
predictions = [classify(path) for path in paths]
seconds = time.perf_counter() - start
np.save("pixels.npy", [read(path) for path in paths])
print(json.dumps([seconds, *zip(*predictions)]))
"""


def measure_onnx_example(model: nbrf_jax.Model, paths: list[str], python: str) -> dict[str, Any]:
    """Export a model, run the example on it, and return the agreement with `predict` and the time.

    Args:
        model: The model to export.
        paths: Absolute paths of the image files to classify.
        python: The interpreter that runs the example.
    """
    code_blocks = re.findall(r"```python\n(.*?)```", DOCS_PAGE.read_text("utf-8"), re.S)
    example = next(code for code in code_blocks if "onnxruntime" in code)
    with tempfile.TemporaryDirectory() as directory:
        save_onnx(model, model_path := Path(directory, "model.onnx"))
        output = subprocess.check_output(
            [python, "-c", example + TIMING_CODE], input=json.dumps(paths).encode(), cwd=directory
        )
        pixels, byte_count = np.load(Path(directory, "pixels.npy")), model_path.stat().st_size
    seconds, names, scores, unknown = json.loads(output)
    expected = model.predict(paths)
    expected_names = np.take(model.class_names, np.searchsorted(model.classes, expected.best_class))
    return {
        "variant": model.plan.variant.name,
        "backbone": model.plan.settings.backbone,
        "images": len(paths),
        "rejected": int(expected.unknown.sum()),
        "same_pixels": int((pixels == model.preprocessing(paths)).all((1, 2, 3)).sum()),
        "same_class": int((expected_names == names).sum()),
        "same_rejection": int((expected.unknown == unknown).sum()),
        "score_difference": float(np.abs(expected.score - scores).max()),
        "megabytes": round(byte_count / 1e6, 1),
        "milliseconds_per_image": round(1000 * seconds / len(paths), 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of images")
    parser.add_argument("runs", nargs="+", help="trained models")
    parser.add_argument(
        "--python",
        default=sys.executable,
        help="the interpreter for the example; it needs onnxruntime, NumPy and Pillow",
    )
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth image")
    options = parser.parse_args()
    os.environ[PRECISION_VARIABLE] = "float32"
    paths = list(map(str, convert_inputs(options.images.resolve()).values[:: options.every]))
    python = str(Path(options.python).absolute())
    for run in options.runs:
        print(json.dumps(measure_onnx_example(nbrf_jax.load(run), paths, python)), flush=True)


if __name__ == "__main__":
    main()
