"""Activations, losses and normalisation. At a kink the two sides share the slope, as in `np.maximum`."""

from __future__ import annotations

from typing import Any

import numpy as np

from autodiff.ops.declare import operation
from gradients.base.arithmetic import stop_gradient
from gradients.base.selection import where
from gradients.errors import Error
from gradients.traced import Array, Operand

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def _sample(f: Any, draw: Any) -> Any:
    return f(draw.array((2, 3), -4, 8))


@operation(_sample)
def relu(x: Array) -> Array:
    """`max(x, 0)`."""
    return np.maximum(x, 0)


@operation(_sample)
def relu6(x: Array) -> Array:
    """`x` clipped to [0, 6]."""
    return np.clip(x, 0, 6)


@operation(lambda f, draw: f(draw.array((2, 3)), draw.array((), 0, 1)))
def leaky_relu(x: Array, alpha: Operand = 0.2) -> Array:
    """`x` where it is positive, else `alpha * x`."""
    return np.maximum(x, 0) + alpha * np.minimum(x, 0)


@operation(_sample)
def elu(x: Array, alpha: Operand = 1.0) -> Array:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


@operation(_sample)
def selu(x: Array) -> Array:
    """`elu`, scaled so that it keeps a standard normal's mean and variance."""
    return _SELU_SCALE * elu(x, _SELU_ALPHA)


@operation(_sample)
def softsign(x: Array) -> Array:
    """`x / (1 + abs(x))`."""
    return x / (1 + np.abs(x))


@operation(lambda f, draw: f(draw.array((2, 3)), draw.array((2, 3), 0, 1), draw.axis(2)))
def softmax_cross_entropy(logits: Array, labels: Array, axis: int = -1) -> Array:
    """`-sum(labels * log_softmax(logits))` along `axis`. A logit of -inf with a label of 0 adds nothing."""
    if labels.dtype.kind in "iu" and labels.ndim < logits.ndim:
        raise Error(
            f"Integer labels of shape {labels.shape} look like class numbers for logits of shape {logits.shape}.",
            "pass a probability for each class, such as np.eye(classes)[labels].",
        )
    shifted = logits - np.max(stop_gradient(logits), axis, keepdims=True)
    surprise = np.log(np.sum(np.exp(shifted), axis, keepdims=True)) - shifted
    return np.sum(labels * where(np.isinf(surprise) & (labels == 0), 0, surprise), axis)


@operation(_sample)
def l2_loss(x: Array) -> Array:
    """`sum(x**2) / 2`."""
    return np.sum(np.square(x)) / 2


def _sample_norm(f: Any, draw: Any) -> Any:
    x, scale, offset = draw.array((3, 2, 2)), draw.array((2,)), draw.array((2,))
    return f(x, scale, offset), f(x, scale, offset, draw.array((2,)), draw.array((2,), 0.5, 2))


@operation(_sample_norm)
def batch_norm(
    x: Array,
    scale: Operand = 1.0,
    offset: Operand = 0.0,
    mean: Operand | None = None,
    variance: Operand | None = None,
    epsilon: Operand = 1e-3,
) -> Array:
    """Standardise each channel (the last axis), by the batch's own moments unless `mean` and `variance` are given."""
    axes = tuple(range(x.ndim - 1))
    mean, variance = np.mean(x, axes) if mean is None else mean, np.var(x, axes) if variance is None else variance
    return (x - mean) * (scale / (variance + epsilon) ** 0.5) + offset
