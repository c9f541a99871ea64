"""The default variant, backbone and image size for each type of data."""

import numpy as np
import pytest
from support import save_image_directory

from nbrf_jax import Config, InputError
from nbrf_jax.training.planning import create_plan

PRETRAINED = ("NBRF-K", "dinov2-small", (224, 224, 3))


def create_images(*shape):
    return np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)


def create_padded_images(side):
    return np.pad(create_images(8, 8), ((0, 0), (0, side - 8), (0, side - 8)), constant_values=255)


@pytest.mark.parametrize(
    ("images", "settings", "expected"),
    [
        (create_images(90, 120, 3), {}, PRETRAINED),
        (create_images(32, 32, 3), {}, PRETRAINED),
        (create_padded_images(50), {}, PRETRAINED),
        (create_images(28, 28), {}, ("NBRF-PI", "convnet-deep", (28, 28, 1))),
        (create_images(28, 28), {"variant": "NBRF-K"}, PRETRAINED),
        (create_images(1, 40), {}, ("NBRF-PI", "convnet-deep", (1, 40, 1))),
        (create_images(90, 120, 3), {"max_steps": 5}, ("NBRF-PI", *PRETRAINED[1:])),
        (create_images(90, 120, 3), {"variant": "NBRF-K", "max_steps": 5}, PRETRAINED),
        (create_images(32, 32, 3), {"epochs": 5}, ("NBRF-PI", "convnet-deep", (32, 32, 3))),
        (create_images(90, 120, 3), {"augment": 0.5}, ("NBRF-PI", "convnet-deep", (48, 64, 3))),
        (create_images(90, 120, 3), {"variant": "RF"}, ("RF", "lenet", (48, 64, 3))),
        (create_images(90, 120, 3), {"image_size": 32}, ("NBRF-PI", "convnet-deep", (24, 32, 3))),
        (create_images(90, 120, 3), {"image_size": 150}, (*PRETRAINED[:2], (154, 154, 3))),
    ],
)
def test_create_plan_is_equal_for_files_and_arrays(images, settings, expected):
    for values in (images, np.array(save_image_directory("set", images, [0, 0, 1, 1]), object)):
        plan = create_plan(Config(**settings), values)
        assert (plan.variant.name, plan.settings.backbone, plan.preprocessing.shape) == expected


@pytest.mark.parametrize(
    ("values", "settings", "message"),
    [
        (np.ones((4, 9)), {"backbone": "dinov2-small"}, "requires grayscale or color pixels"),
        (create_images(28, 28), {"variant": "NBRF-K", "backbone": "lenet"}, "needs fixed features"),
        (np.zeros(0, object), {}, "at least 1 example"),
    ],
)
def test_create_plan_rejects_invalid_settings(values, settings, message):
    with pytest.raises(InputError, match=message):
        create_plan(Config(**settings), values)
