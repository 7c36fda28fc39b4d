"""Loss of a small convolutional network built on sliding windows, with max pooling."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import log_softmax

rng = np.random.default_rng(9)
images = rng.normal(size=(6, 1, 8, 8))
onehot = np.eye(3)[rng.integers(3, size=6)]


def conv2d(x, kernels, bias):
    x = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = sliding_window_view(x, (3, 3), axis=(2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, kernels) + bias[:, None, None]


def maxpool(x):
    n, c, h, w = x.shape
    return x.reshape(n, c, h // 2, 2, w // 2, 2).max(axis=(3, 5))


def objective(layers):
    x = images
    for kernels, bias in layers[:-1]:
        x = maxpool(np.tanh(conv2d(x, kernels, bias)))
    W, b = layers[-1]
    logits = x.reshape(len(x), -1) @ W + b
    return -np.mean(np.sum(onehot * log_softmax(logits, axis=1), axis=1))


def start(seed):
    rng = np.random.default_rng(seed)
    shapes = [((3, 1, 3, 3), 3), ((4, 3, 3, 3), 4), ((16, 3), 3)]
    return [(0.25 * rng.normal(size=w), 0.1 * rng.normal(size=b)) for w, b in shapes]
