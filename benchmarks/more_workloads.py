"""Workloads that were written after the compiler was tuned, in the form that `workloads` describes."""

import numpy
from workloads import normal, scaled


def matrix_factorisation(np, fold, users, items, ratings):
    def f(p, user_of, item_of, scores):
        predicted = np.sum(p[:users][user_of] * p[users:][item_of], axis=1)
        return np.mean((predicted - scores) ** 2) + 1e-3 * np.sum(p * p)

    rng = numpy.random.default_rng(1)
    data = rng.integers(users, size=ratings), rng.integers(items, size=ratings), normal(ratings)
    return f, 0.3 * normal(users + items, 12), data


def denoising(np, fold, side):
    def f(image, noisy):
        across, down = image[:-1, 1:] - image[:-1, :-1], image[1:, :-1] - image[:-1, :-1]
        return np.sum((image - noisy) ** 2) + 0.3 * np.sum(np.sqrt(across**2 + down**2 + 1e-3))

    return f, normal(side, side), (normal(side, side, seed=1),)


def spectrum(np, fold, n, peaks):
    def f(p, frequencies, counts):
        offsets = (frequencies[:, None] - p[0]) / np.exp(p[1])
        rate = np.sum(np.exp(p[2]) / (1 + offsets**2), axis=1) + 0.1
        return np.sum(rate - counts * np.log(rate))

    return f, normal(3, peaks), (numpy.linspace(-3, 3, n), numpy.abs(normal(n, seed=1)))


def attention(np, fold, tokens, width):
    def f(p, x):
        scores = (x @ p[0]) @ (x @ p[1]).T / width**0.5
        weights = np.exp(scores - np.amax(scores, axis=1, keepdims=True))
        mixed = weights / np.sum(weights, axis=1, keepdims=True) @ (x @ p[2])
        return np.mean(np.tanh(mixed) ** 2)

    return f, normal(3, width, width) / width**0.5, (normal(tokens, width, seed=1),)


def softmax_regression(np, fold, n, d, classes):
    def f(w, features, targets):
        logits = features @ w
        return np.mean(np.log(np.sum(np.exp(logits), axis=1)) - np.sum(logits * targets, axis=1))

    return f, 0.1 * normal(d, classes), (normal(n, d, seed=1), numpy.eye(classes)[numpy.arange(n) % classes])


def springs(np, fold, nodes):
    def f(x, heads, tails, rest):
        lengths = np.sqrt(np.sum((x[heads] - x[tails]) ** 2, axis=1))
        return np.sum((lengths - rest) ** 2) + np.sum(x[:, 2])

    heads = numpy.repeat(numpy.arange(nodes), 4)
    tails = (heads + numpy.random.default_rng(1).integers(1, min(nodes, 50), heads.size)) % nodes
    return f, normal(nodes, 3), (heads, tails, numpy.ones(heads.size))


def paths(np, fold, count, steps):
    def f(p, shocks):
        logs = np.cumsum((p[0] - 0.5 * p[1] ** 2) / steps + p[1] * shocks / steps**0.5, axis=1)
        average = np.mean(p[2] * np.exp(logs), axis=1)
        return np.mean(np.where(average > 1.0, average - 1.0, 0.0 * average))

    return f, numpy.array([0.03, 0.2, 1.0]), (normal(count, steps),)


def hidden_markov(np, fold, steps, states):
    def f(p, observations):
        moves = np.exp(p[2:]) / np.sum(np.exp(p[2:]), axis=1, keepdims=True)

        def step(carry, y):
            belief, total = carry
            joint = (belief @ moves) * np.exp(-0.5 * ((y - p[0]) / np.exp(p[1])) ** 2 - p[1])
            return joint / np.sum(joint), total + np.log(np.sum(joint))

        return fold(step, (moves[0], 0.0 * p[0, 0]), observations)[1]

    return f, 0.5 * normal(states + 2, states), (normal(steps, seed=1),)


def gravity(np, fold, bodies, steps):
    def f(start, widths):
        def step(carry, h):
            x, v = carry
            offsets = x[None, :, :] - x[:, None, :]
            v = v + h * np.sum(offsets / (np.sum(offsets**2, axis=2, keepdims=True) + 0.1) ** 1.5, axis=1)
            return x + h * v, v

        return np.sum(fold(step, (start[0], start[1]), widths)[0] ** 2)

    return f, normal(2, bodies, 3), (numpy.full(steps, 0.002),)


def recurrent(np, fold, steps, batch, width):
    def f(p, sequence):
        def step(carry, x):
            hidden = np.tanh(carry[0] @ p[:width] + x @ p[width:])
            return hidden, carry[1] + np.mean(hidden**2)

        return fold(step, (0.0 * (sequence[0] @ p[width:]), 0.0 * p[0, 0]), sequence)[1]

    return f, 0.5 * normal(width + 8, width) / width**0.5, (normal(steps, batch, 8, seed=1),)


WORKLOADS = {
    "matrix-factorisation": scaled(matrix_factorisation, "ratings", users=2000, items=500, ratings=100_000),
    "denoising": scaled(denoising, "side", 2, side=512),
    "spectrum": scaled(spectrum, "n", n=20_000, peaks=12),
    "attention": scaled(attention, "tokens", 2, tokens=256, width=48),
    "softmax-regression": scaled(softmax_regression, "n", n=20_000, d=50, classes=7),
    "springs": scaled(springs, "nodes", nodes=20_000),
    "paths": scaled(paths, "count", count=5000, steps=100),
    "loop-hidden-markov": scaled(hidden_markov, "steps", steps=1000, states=6),
    "loop-gravity": scaled(gravity, "bodies", 2, bodies=40, steps=100),
    "loop-recurrent": scaled(recurrent, "steps", steps=100, batch=32, width=48),
}
