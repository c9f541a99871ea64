"""`nbrf predict` and `nbrf export`, on a model trained from an image directory."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import FAST_FLAGS, assert_close, capture_figures, make_bar_images, save_image_directory

import nbrf_jax
from nbrf_jax.cli.main import main
from nbrf_jax.model.export import export_stablehlo

CLASS_NAMES = np.array(["=top", "Unknown", "böttom"])
IMAGES, LABELS = make_bar_images(9, seed=1)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    images, labels = make_bar_images()
    save_image_directory(directory / "set", images, CLASS_NAMES[labels])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbrf_jax.cli.runtime.configure_process", lambda: None)
        flags = [
            "--dataset",
            directory / "set",
            "--out",
            directory / "run",
            "--epochs=30",
            "--threshold=0.01",
        ]
        assert main(["train", *FAST_FLAGS, *map(str, flags)]) == 0
    return str(directory / "run")


def run_predict(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments)]) == status
    output = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(output.out, newline=""))), output.err


@pytest.mark.parametrize("first_index", [0, 1])
def test_shards_partition_the_predictions(run_directory, capsys, first_index):
    save_image_directory("new", IMAGES[:7], LABELS[:7])
    np.save("rows.npy", IMAGES[:5])
    expected, _ = run_predict(capsys, run_directory, "new", "rows.npy")
    shards = [
        run_predict(capsys, run_directory, "new", "rows.npy", f"--shard={first_index + index}/3")[0]
        for index in range(3)
    ]
    assert sorted(map(len, shards)) == [3, 4, 5]
    actual = {row["path"]: row for shard in shards for row in shard}
    for row in expected:
        # The batch size changes float32 rounding, and so may change a score's last digit.
        score = float(actual[row["path"]].pop("score"))
        assert score == pytest.approx(float(row.pop("score")), abs=2e-6)
    assert actual == {row["path"]: row for row in expected}


def test_shard_rejects_a_shared_output_directory(run_directory, capsys):
    _, error = run_predict(capsys, run_directory, "new", "--shard=1/2", "--sort=sorted", status=2)
    assert "--shard cannot be combined with --sort" in error


def test_predict_escapes_formulas_and_class_named_unknown(run_directory, capsys):
    paths = save_image_directory("new", [*IMAGES[:3], 255 - IMAGES[0]], ["-x"] * 4)
    paths[0].rename("@sum.png")
    rows, _ = run_predict(capsys, run_directory, "@sum.png", "new")
    assert list(rows[0]) == ["path", "label", "best_class", "score"]
    assert [row["path"] for row in rows] == ["'@sum.png", *map(str, paths[1:])]
    assert [row["label"] for row in rows] == ["'=top", "class:Unknown", "böttom", "unknown"]
    assert main(["predict", run_directory, "@sum.png", "--jsonl"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert (row["path"], row["label"], row["unknown"]) == ("@sum.png", "=top", False)


def test_predict_scores_match_across_input_formats(run_directory, capsys):
    save_image_directory("new", IMAGES, [0] * 9)
    save_image_directory("negative", 255 - IMAGES[..., None].repeat(3, -1), [0] * 9)
    np.save("floats.npy", IMAGES[..., None] / 255)
    np.savez("bytes.npz", images=IMAGES)
    np.savetxt("rows.csv", IMAGES.reshape(9, -1), "%d", ",")
    expected = nbrf_jax.load(run_directory).predict(IMAGES).score
    for arguments in (
        ["new"],
        ["negative", "--invert"],
        ["floats.npy"],
        ["bytes.npz"],
        ["rows.csv"],
    ):
        rows, _ = run_predict(capsys, run_directory, *arguments)
        assert_close(np.array([float(row["score"]) for row in rows]), expected, 1e-4)
    assert_close(
        nbrf_jax.load(run_directory).predict(255 - IMAGES, invert=True).score, expected, 1e-4
    )
    assert rows[3]["path"] == "rows.csv[3]"
    assert_close(
        nbrf_jax.load(run_directory).predict(Path("new/0/2.png")).score, expected[2:3], 1e-4
    )


def test_predict_resizes_files_and_arrays_consistently(run_directory):
    Image.fromarray(IMAGES[1]).resize((70, 50)).convert("RGB").save("large.png")
    model = nbrf_jax.load(run_directory)
    prediction = model.predict("large.png")
    assert prediction.best_class == "Unknown"
    assert model.predict([np.asarray(Image.open("large.png")), IMAGES[0, ..., None]]).score[
        0
    ] == pytest.approx(prediction.score[0], abs=1e-3)


def test_unreadable_file_is_skipped_by_predict_and_fails_train(run_directory, capsys):
    save_image_directory("set", *make_bar_images(30))[4].write_text("not an image")
    Path("empty").mkdir()
    rows, errors = run_predict(capsys, run_directory, "missing.jpg", "set", "empty", status=2)
    assert len(rows) == 29 and all(name in errors for name in ("missing.jpg", "4.png", "empty"))
    assert main(["train", "--dataset=set"]) == 2
    output = capsys.readouterr()
    assert "4.png" in output.err and "epoch" not in output.out


def test_explain_writes_figures_and_never_overwrites(run_directory, capsys):
    np.save("two.npy", IMAGES[:2])
    with capture_figures():
        run_predict(capsys, run_directory, "two.npy", "--explain")
    first, second = (
        np.asarray(Image.open(path)) for path in sorted(Path("explanations").glob("*.png"))
    )
    assert (first != second).any()
    assert (
        "already contains images"
        in run_predict(capsys, run_directory, "two.npy", "--explain", status=2)[1]
    )


def test_export_runs_without_package_at_any_batch_size(run_directory):
    assert main(["export", run_directory, "--out=model.bin"]) == 0
    assert main(["export", run_directory, "--out=model.bin"]) == 2
    images = np.r_[IMAGES, 255 - IMAGES][..., None]
    np.save("images.npy", images)
    code = """
import json, sys
sys.modules["nbrf_jax"] = sys.modules["flax"] = None
import jax, numpy as np
program, images = jax.export.deserialize(open("model.bin", "rb").read()), np.load("images.npy")
outputs = [program.call(x) for x in (images, images[:1])]
print(json.dumps(jax.tree.map(lambda x: x.tolist(), outputs)))
"""
    batch_output, single_output = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    expected = nbrf_jax.load(run_directory).predict(images)
    names = np.array(json.loads(Path("model.bin.json").read_text())["class_names"])
    assert names[batch_output["class_index"]].tolist() == expected.best_class.tolist()
    assert batch_output["unknown"] == expected.unknown.tolist() == [False] * 9 + [True] * 9
    assert_close(
        np.array(batch_output["score"] + single_output["score"]),
        np.r_[expected.score, expected.score[0]],
        1e-4,
    )


def test_export_includes_feature_scaling():
    features = 1e3 * np.random.default_rng(0).normal(
        np.eye(3, 12)[make_bar_images()[1]], 0.1
    ).astype("f")
    model = nbrf_jax.fit(features, make_bar_images()[1], epochs=5)
    assert model.plan.variant.name == "NBRF-PF"
    assert_close(
        export_stablehlo(model).call(features)["score"], model.predict(features).score, 1e-3
    )


def test_explain_rejects_input_as_output_directory(run_directory, capsys):
    paths = save_image_directory("new", IMAGES[:2], ["a", "b"])
    for input_path in ("new/a", paths[0], "missing.png"):
        assert (
            "put --explain last"
            in run_predict(capsys, run_directory, "--explain", input_path, "new/b", status=2)[1]
        )


def test_class_logits_and_activations_agree_with_prediction(run_directory):
    model = nbrf_jax.load(run_directory)
    mixtures = model.stage(IMAGES // 2 + np.roll(IMAGES, 1, 0) // 2)
    assert (
        model.compute_logits(mixtures).argmax(1) == model.predict_raw(mixtures).class_index
    ).all()
    assert (
        model.compute_activations(mixtures).scores.argmax(1)
        == model.predict_raw(mixtures).class_index
    ).all()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids this file name")
def test_predict_quotes_carriage_return_in_path(run_directory, capsys):
    Image.fromarray(IMAGES[0]).save("a\rb.png")
    rows, _ = run_predict(capsys, run_directory, "a\rb.png")
    assert [row["path"] for row in rows] == ["a\rb.png"]
