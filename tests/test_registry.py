"""The contract of every registry entry, and components that are defined outside the package."""

import ast
import inspect
from dataclasses import fields
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from support import FAST_SETTINGS, assert_identical, make_bar_images

import nbrf_jax
from nbrf_jax import Config, InputError, heads, noise
from nbrf_jax.backbones.separable import Separable
from nbrf_jax.config.registry import (
    BACKBONES,
    CUSTOM_BACKBONE,
    SCORERS,
    VARIANTS,
    BackboneSpec,
    ScorerSpec,
    import_reference,
)
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.summary import Summary
from nbrf_jax.model.plan import CustomBackbone, Plan
from nbrf_jax.training.assembly import create_learner, select_noise
from nbrf_jax.training.forward import Batch

PACKAGE = Path(nbrf_jax.__file__).parent
IMAGES, LABELS = make_bar_images()
TEST_IMAGES, TEST_LABELS = make_bar_images(30, seed=1)
KEY, SHAPE = jax.random.key(0), (16, 16, 1)


class CustomModule(nn.Module):
    """An ordinary Linen module that follows none of this package's conventions."""

    width: int = 12

    @nn.compact
    def __call__(self, images, train):
        maps = nn.BatchNorm(not train, momentum=0.5)(nn.Conv(4, (3, 3), 4)(images))
        return nn.Dropout(0.1, deterministic=not train)(nn.Dense(self.width)(nn.relu(maps)))


def create_custom_backbone(plan):
    return CustomBackbone(CustomModule()) if plan.settings.backbone == CUSTOM_BACKBONE else None


def check_traced_shapes(plan, input_shape):
    """A training step preserves the state's shapes, and a prediction has one score per class."""
    network = plan.create_network(input_shape, 3, create_custom_backbone(plan))
    learner = create_learner(plan.settings, network, select_noise(plan.settings), 100)
    inputs, channels = jnp.zeros((6, *input_shape)), np.ones(input_shape[-1], "f")
    state = jax.eval_shape(learner.init, KEY, Summary(channels, channels, np.ones(3, "f")))
    batch = Batch(inputs, jnp.arange(6) % 3, jnp.int32(6), inputs)
    next_state, _ = jax.eval_shape(learner.train_step, KEY, state, batch)
    chex.assert_trees_all_equal_shapes_and_dtypes(next_state, state)
    chex.assert_shape(
        jax.eval_shape(network.compute_activations, state.weights, inputs).scores, (6, 3)
    )


def check_backbone(name, spec):
    plan = Plan(Config("NBRF2-SF", name, hidden=2).resolve_defaults(100), Preprocessing(SHAPE))
    network = plan.create_network(SHAPE, 3, create_custom_backbone(plan))
    backbone_params = jax.eval_shape(network.init, KEY).params["backbone"]
    assert (plan.feature_type == "learned") == bool(jax.tree.leaves(backbone_params))
    assert spec.supports_pruning == isinstance(network.module, Separable)
    assert set(spec.defaults) <= {x.name for x in fields(Config)}
    check_traced_shapes(plan, (5,) if spec.pretrained else SHAPE)


def check_variant(name, spec):
    plan = Plan(
        Config(name, "none", hidden=2, augment=0).resolve_defaults(100), Preprocessing(SHAPE)
    )
    assert spec.name == name and callable(import_reference(spec.solver.fit))
    assert Plan.from_stored(plan.to_stored()) == plan
    defaults = Config(name).resolve_defaults(100, is_images=spec.solver.is_iterative)
    assert all(getattr(defaults, key) == x for key, x in spec.defaults.items())
    if spec.solver.is_iterative:
        check_traced_shapes(plan, SHAPE)
    else:
        model = nbrf_jax.fit(IMAGES, LABELS, variant=name, backbone="none")
        assert_identical(model.predict(TEST_IMAGES).best_class, TEST_LABELS)


def check_scorer(name, spec):
    features = np.random.default_rng(0).normal(size=(3, 20, 5)).astype("f")
    scores = features[0, :, :3]
    by_class = [(x, x[:, :4]) if spec.reads_hidden else x for x in features]
    for feature_type in ("learned", "given"):
        arrays = import_reference(spec.fit)(iter(by_class), feature_type)
        assert all(isinstance(x, np.ndarray) for x in arrays.values())
        logits = jax.jit(import_reference(spec.score))(arrays, by_class[0], scores)
        chex.assert_tree_all_finite(logits)
        assert_identical(logits.argmax(1), scores.argmax(1))


def check_noise(name, spec):
    images, state = jnp.zeros((6, *SHAPE)), noise.Moments(*jnp.ones(3))
    samples, next_state = jax.eval_shape(
        lambda: spec.generate(KEY, state, noise.Source(images, 6, images), 4)
    )
    chex.assert_shape(samples, (4, *SHAPE))
    chex.assert_trees_all_equal_shapes_and_dtypes(next_state, state)


REGISTRIES = {
    check_backbone: BACKBONES,
    check_variant: VARIANTS,
    check_scorer: SCORERS,
    check_noise: noise.NOISES,
}


@pytest.mark.parametrize(
    ("check", "name"),
    [(check, name) for check, registry in REGISTRIES.items() for name in registry],
)
def test_registry_entry_satisfies_contract(check, name):
    check(name, REGISTRIES[check][name])


COMPONENT_NAMES = {*BACKBONES, *VARIANTS, *SCORERS}
COMPONENT_TYPES = {
    *("Network", "KernelNetwork", "KernelFields", "IdentityEncoder", "PretrainedEncoder"),
    *("ConvNet", "LeNet", "Separable"),
}


def get_identifier(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def is_component_test(node):
    """Whether the AST `node` branches on a component's name, type or presence."""
    match node:
        case ast.Compare(left=ast.Attribute(attr="encoder"), ops=[ast.Is() | ast.IsNot()]):
            return True
        case ast.Compare() | ast.MatchValue():
            return any(
                x.value in COMPONENT_NAMES for x in ast.walk(node) if type(x) is ast.Constant
            )
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, types]):
            return any(get_identifier(x) in COMPONENT_TYPES for x in ast.walk(types))
        case ast.If(test=test) | ast.IfExp(test=test) | ast.UnaryOp(op=ast.Not(), operand=test):
            return getattr(test, "attr", None) == "encoder"
        case ast.BoolOp(values=values):
            return any(getattr(x, "attr", None) == "encoder" for x in values)
    return False


@pytest.mark.parametrize(
    "source",
    [
        'variant in ("NBRF-K", "RF")',
        "isinstance(model.network, KernelNetwork)",
        "isinstance(weights, (dict, kernel.KernelFields))",
        "a if stage.encoder else b",
        "is_large and not stage.encoder",
        "stage.encoder is None",
    ],
)
def test_component_test_detector_finds_violations(source):
    assert any(map(is_component_test, ast.walk(ast.parse(source))))


def test_code_outside_registry_tests_no_component_name_or_type():
    # The public loss has a parameter, one of whose values is also the name of a variant.
    exempt = {
        "config/registry.py",
        Path(inspect.getfile(heads.loss)).relative_to(PACKAGE).as_posix(),
    }
    violations = [
        f"{path}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        if path.relative_to(PACKAGE).as_posix() not in exempt
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if is_component_test(node)
    ]
    assert not violations


class DenseBackbone(nn.Module):
    convolution: str
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, images, real=None):
        return nn.Dense(9)(images.reshape(len(images), -1))


def fit_means(features_by_class, feature_type):
    return {"means": np.stack([x.mean(0) for x in features_by_class])}


def score_by_means(arrays, features, scores):
    return 3 - jnp.linalg.norm(features[:, None] - arrays["means"][None], axis=2)


def test_backbone_and_scorer_are_added_by_one_entry_each(monkeypatch):
    monkeypatch.setitem(BACKBONES, "rows", BackboneSpec(DenseBackbone, defaults={"augment": 0.0}))
    monkeypatch.setitem(SCORERS, "means", ScorerSpec(fit_means, score_by_means))
    settings = FAST_SETTINGS | {"noise_ratio": 0, "backbone": "rows", "scorer": "means"}
    nbrf_jax.fit(IMAGES, LABELS, **settings).save("model")
    model = nbrf_jax.load("model")
    prediction, features = (
        model.predict(TEST_IMAGES),
        model.compute_activations(model.stage(TEST_IMAGES)).features,
    )
    nearest = np.linalg.norm(
        features - np.asarray(model.scorer_arrays["means"])[TEST_LABELS], axis=1
    )
    assert_identical(prediction.best_class, TEST_LABELS)
    np.testing.assert_allclose(prediction.score, 1 / (1 + np.exp(nearest - 3)), rtol=1e-4)
    assert model.plan.settings.augment == 0
    monkeypatch.delitem(SCORERS, "means")
    with pytest.raises(InputError, match="`scorer` must be one of"):
        nbrf_jax.load("model")


def test_custom_module_trains_and_reloads():
    with jax.numpy_rank_promotion("allow"):
        model = nbrf_jax.fit(
            IMAGES, LABELS, backbone=CustomModule(), variant="RF", **FAST_SETTINGS | {"epochs": 12}
        )
        model.save("model")
        prediction = nbrf_jax.load("model", backbone=CustomModule()).predict(TEST_IMAGES)
        assert_identical(prediction, model.predict(TEST_IMAGES))
        assert_identical(prediction.best_class, TEST_LABELS)
        assert model.weights.batch_stats["own"]["BatchNorm_0"]["var"].max() < 0.5
        with pytest.raises(InputError, match="pass its Linen module as `backbone`"):
            nbrf_jax.load("model")
        with pytest.raises(InputError, match="pass the same module"):
            nbrf_jax.load("model", backbone=CustomModule(width=13))


def test_setting_precedence_is_user_variant_backbone(monkeypatch):
    monkeypatch.setitem(BACKBONES, "wide", BackboneSpec(DenseBackbone, defaults={"hidden": 7}))
    configs = (Config("NBRF-PI", "wide"), Config("RF", "wide"), Config("RF", "wide", hidden=3))
    assert [x.resolve_defaults(100).hidden for x in configs] == [7, 500, 3]
