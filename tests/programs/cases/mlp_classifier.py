"""Cross-entropy of a two-hidden-layer perceptron with weight decay."""

import numpy as np

rng = np.random.default_rng(4)
X = rng.normal(size=(64, 8))
labels = np.argmax(X[:, :3] + 0.5 * X[:, 3:6] ** 2, axis=1)


def softmax(z):
    e = np.exp(z - z.max(axis=1, keepdims=True))
    return e / e.sum(axis=1, keepdims=True)


def objective(params):
    h = np.maximum(0, X @ params["W1"] + params["b1"])
    h = np.tanh(h @ params["W2"] + params["b2"])
    probs = softmax(h @ params["W3"] + params["b3"])
    loss = -np.log(probs[np.arange(len(X)), labels]).mean()
    return loss + 1e-3 * sum(np.sum(v**2) for k, v in params.items() if k.startswith("W"))


def start(seed):
    rng = np.random.default_rng(seed)
    params = {}
    for i, (m, n) in enumerate([(8, 16), (16, 12), (12, 3)], 1):
        params[f"W{i}"] = rng.normal(size=(m, n)) / np.sqrt(m)
        params[f"b{i}"] = 0.1 * rng.normal(size=n)
    return params
