"""Reference implementations in float64 NumPy, independent of the package."""

from decimal import Decimal, localcontext

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def leaky_relu(values):
    return np.where(values > 0, values, 0.01 * values)


def softmax(logits):
    exponentials = np.exp(np.asarray(logits, float) - np.max(logits, -1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def apply_fields(params, features):
    params = {name: np.asarray(array, float) for name, array in params.items()}
    logits = [
        leaky_relu(features @ params["hidden_kernel"][index].T + params["hidden_bias"][index])
        @ params["output_kernel"][index].T
        + params["output_bias"][index]
        for index in range(len(params["hidden_bias"]))
    ]
    return np.stack(logits, 1)


def compute_membership(logits):
    probabilities = softmax(logits)
    return probabilities[..., 0] * (1 - probabilities[..., 1:]).prod(-1)


def compute_exact_score(logits):
    """Compute the logit of one field's membership with 600 digits of precision."""
    with localcontext(prec=600):
        exponentials = [Decimal(float(value)).exp() for value in logits]
        membership = exponentials[0] / sum(exponentials)
        for exponential in exponentials[1:]:
            membership *= 1 - exponential / sum(exponentials)
        return float((membership / (1 - membership)).ln())


def compute_loss(logits, labels, kind, priors):
    output_count = logits.shape[-1]
    labelled_count, noise_count = (labels >= 0).sum(), (labels < 0).sum()
    total = 0.0
    for row, label in enumerate(labels):
        for field, prior in enumerate(priors):
            if label == field:
                target, weight = 0, 1
            elif label < 0 and kind == "RF":
                continue
            elif label < 0 or (kind == "NBRF2" and noise_count):
                target, weight = output_count - 1, prior * labelled_count / noise_count
            else:
                target, weight = 1, prior / (1 - prior)
            total -= weight / output_count * np.log(softmax(logits[row, field])[target])
    return total / max(labelled_count, 1)


def convolve(images, kernel, padding=0):
    padded = np.pad(np.asarray(images, float), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = sliding_window_view(padded, kernel.shape[:2], (1, 2))
    return np.einsum("nhwcyx,yxco->nhwo", windows, np.asarray(kernel, float), optimize=True)


def max_pool(maps):
    return sliding_window_view(maps, (2, 2), (1, 2))[:, ::2, ::2].max((-1, -2))


def normalize_batch(maps, valid_row_count):
    valid = maps[:valid_row_count]
    return (maps - valid.mean((0, 1, 2))) / np.sqrt(valid.var((0, 1, 2)) + 1e-5)


def apply_convnet(params, images, valid_row_count, layers):
    maps = normalize_batch(images, valid_row_count)
    for number, (_, padding, has_pool) in enumerate(layers, 1):
        maps = convolve(maps, params[f"conv{number}_kernel"], padding)
        maps = normalize_batch(max_pool(maps) if has_pool else maps, valid_row_count)
        norm = params[f"norm{number}"]
        maps = leaky_relu(maps * norm["scale"] + norm["shift"])
    return maps.reshape(len(maps), -1)


def apply_separable(params, images, valid_row_count, layers):
    maps = normalize_batch(images, valid_row_count)
    for number, (_, has_pool) in enumerate(layers, 1):
        # A depthwise and a pointwise kernel compose to one standard kernel of rank 1.
        kernel = params.get(f"conv{number}_kernel")
        if kernel is None:
            factors = (params[f"{name}{number}_kernel"] for name in ("depthwise", "pointwise"))
            kernel = np.einsum("yxc,co->yxco", *factors, dtype=float)
        maps, norm = np.maximum(convolve(maps, kernel, 1), 0), params[f"norm{number}"]
        maps = normalize_batch(max_pool(maps) if has_pool else maps, valid_row_count)
        maps = maps * norm["scale"] + norm["shift"]
    return maps.mean((1, 2))


def apply_lenet(params, images, valid_row_count):
    params = {name: np.asarray(array, float) for name, array in params.items()}
    maps = normalize_batch(images, valid_row_count) * params["norm_scale"] + params["norm_shift"]
    for layer in ("conv1", "conv2"):
        maps = convolve(maps, params[f"{layer}_kernel"]) + params[f"{layer}_bias"]
        maps = max_pool(leaky_relu(maps))
    return maps.reshape(len(maps), -1)
