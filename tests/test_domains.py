"""Several domains in one model, through the commands and the library."""

import contextlib
import csv
import json
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import (
    STORED_DIRECTORY,
    assert_close,
    assert_identical,
    capture_figures,
    make_bar_images,
)

import nbrf_jax
from nbrf_jax import Domains, InputError
from nbrf_jax.cli.main import main

TRAIN = ["train", "--backbone=separable", "--hidden=8", "--batch-size=20", "--epochs=8"]


def create_stripes(count, seed):
    """Return three classes with string labels: horizontal stripes, vertical stripes and checks."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    y, x = np.indices((16, 16)) % 2
    images = 170 * np.array([y, x, y ^ x])[labels] + rng.integers(0, 80, (count, 16, 16))
    return images.astype(np.uint8), np.array(["=across", "down", "checked"])[labels]


MIXED = np.concatenate([make_bar_images(30, 1)[0], create_stripes(30, 1)[0]])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains the runs `one`, of bars, and `two`, with stripes added."""
    directory = tmp_path_factory.mktemp("domains")
    with contextlib.chdir(directory), pytest.MonkeyPatch.context() as patch, capture_figures():
        patch.setenv("JAX_COMPILATION_CACHE_DIR", "")
        for name, create in (("bars", make_bar_images), ("stripes", create_stripes)):
            arrays = (*create(120, 0), *create(30, 1))
            names = ("images", "labels", "test_images", "test_labels")
            np.savez(f"{name}.npz", **dict(zip(names, arrays, strict=True)))
        assert main([*TRAIN, "--dataset=bars.npz", "--out=one"]) == 0
        before = Path("one/model.safetensors").read_bytes()
        assert main([*TRAIN, "--dataset=stripes.npz", "--add-to=one", "--out=two"]) == 0
        assert Path("one/model.safetensors").read_bytes() == before
    return directory


def test_adding_domain_preserves_first_domain_and_shared_filters(directory):
    single, domains = nbrf_jax.load(directory / "one"), nbrf_jax.load_domains(directory / "two")
    assert list(domains) == ["bars", "stripes"]
    assert_identical(domains["bars"].predict(MIXED), single.predict(MIXED))
    first, added = (x.weights.params["backbone"] for x in (single, domains["stripes"]))
    is_same = jax.tree.map(np.array_equal, first, added)
    same = {name for name in first if any(jax.tree.leaves(is_same[name]))}
    assert same == {f"pointwise{number}_kernel" for number in (2, 3, 4, 5)}
    assert sum("pointwise" in name for name in load_file(directory / "two/model.safetensors")) == 4
    metrics = json.loads((directory / "two/metrics.json").read_text())
    assert metrics["accuracy"] == 1
    assert metrics["parameters"] - metrics["own_parameters"] == sum(first[x].size for x in same)
    assert (directory / "two/feature_maps.png").exists()


def test_predict_selects_domain_and_matches_its_model(directory):
    domains = nbrf_jax.load_domains(directory / "two")
    prediction = domains.predict(MIXED)
    assert prediction.domain.tolist() == ["bars"] * 30 + ["stripes"] * 30
    assert prediction.best_class.tolist() == [*make_bar_images(30, 1)[1], *create_stripes(30, 1)[1]]
    per_domain = [model.predict(MIXED) for model in domains.values()]
    assert_identical(
        prediction.score, np.concatenate([per_domain[0].score[:30], per_domain[1].score[30:]])
    )
    assert_identical(prediction.unknown, per_domain[0].unknown & per_domain[1].unknown)
    accept_all = Domains({name: model.with_threshold(0) for name, model in domains.items()})
    assert_identical(accept_all.predict(MIXED).domain, prediction.domain)


def test_commands_infer_or_accept_domain(directory, capsys):
    def run_command(*arguments):
        assert main(list(map(str, arguments))) == 0
        sys.stdout.flush()
        return capsys.readouterr().out

    np.save("mixed.npy", MIXED[[0, 30]])
    rows = list(
        csv.DictReader(
            run_command("predict", directory / "two", "mixed.npy", "--explain").splitlines()
        )
    )
    assert [(x["domain"], x["best_class"]) for x in rows] == [
        ("bars", "0"),
        ("stripes", "'=across"),
    ]
    assert len(list(Path("explanations").glob("*.png"))) == 2
    assert run_command("predict", directory / "two", "mixed.npy", "--domain=bars") == run_command(
        "predict", directory / "one", "mixed.npy"
    )

    evaluate = ("evaluate", directory / "two", "--dataset", directory / "stripes.npz", "--json")
    assert json.loads(run_command(*evaluate, "--threshold=0.25", "--save=changed"))["accuracy"] == 1
    changed = nbrf_jax.load_domains("changed")
    assert changed["stripes"].threshold == 0.25
    assert changed["bars"].cutoff == nbrf_jax.load(directory / "one").cutoff

    run_command("export", directory / "two", "--domain=stripes", "--out=program")
    program = jax.export.deserialize(bytearray(Path("program").read_bytes()))
    assert_close(
        program.call(MIXED[..., None])["score"], changed["stripes"].predict(MIXED).score, 1e-3
    )


def test_invalid_domain_arguments_raise_input_error(directory, capsys):
    with pytest.raises(InputError, match="several domains; set `domain` to one of bars, stripes"):
        nbrf_jax.load(directory / "two")
    with pytest.raises(InputError, match="no domain 'cats'"):
        nbrf_jax.load(directory / "two", domain="cats")
    non_separable, one = (
        nbrf_jax.load(STORED_DIRECTORY / "model-1-NBRF-PI.safetensors"),
        nbrf_jax.load(directory / "one"),
    )
    with pytest.raises(InputError, match="train it with `backbone` separable"):
        nbrf_jax.fit(*make_bar_images(), shares=non_separable)
    with pytest.raises(InputError, match="match the first domain's separable"):
        nbrf_jax.fit(*make_bar_images(), shares=one, backbone="lenet")
    with pytest.raises(InputError, match="does not share the filters"):
        Domains({"bars": one, "other": non_separable})
    assert main([*TRAIN, f"--dataset={directory}/bars.npz", f"--add-to={directory}/two"]) == 2
    assert "has a domain 'bars'; set another --domain" in capsys.readouterr().err
