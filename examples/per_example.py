"""Train a small network with each example's gradient clipped, and use their norms to find the wrong labels.

python examples/per_example.py [plot.png]
"""

import sys

import numpy as np

import autodiff as ad

COUNT, FLIPPED, HIDDEN, STEPS, CLIP = 300, 12, 24, 1500, 1.0


def loss(params, point, label):
    """Written for one example."""
    return np.logaddexp(0, -label * score(params, point))


def score(params, point):
    return np.tanh(point @ params["first"] + params["bias"]) @ params["second"]


gradients = ad.vmap(ad.grad(loss), in_axes=(None, 0, 0))


@ad.jit
def step(params, points, labels):
    each = gradients(params, points, labels)
    norms = np.sqrt(sum(np.sum(g.reshape(COUNT, -1) ** 2, 1) for g in each.values()))
    weights = CLIP / np.maximum(norms, CLIP) / COUNT
    return {name: params[name] - 2 * np.tensordot(weights, g, 1) for name, g in each.items()}, norms


def plot(path, params, points, labels, norms):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    grid = np.stack(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-1.3, 1.3, 200)), -1)
    left.contour(grid[..., 0], grid[..., 1], score(params, grid), [0], colors="black")
    left.scatter(*points.T, c=labels, cmap="coolwarm", s=12)
    left.scatter(*points[:FLIPPED].T, s=70, facecolors="none", edgecolors="black")
    left.set(title="the boundary; wrong labels are ringed")
    right.hist([norms[FLIPPED:], norms[:FLIPPED]], 30, log=True, label=["right label", "wrong label"])
    right.set(xlabel="norm of the example's gradient", ylabel="examples")
    right.legend()
    figure.savefig(path)


def main(plot_path=None):
    rng = np.random.default_rng(0)
    angles, truth = rng.uniform(0, np.pi, COUNT), rng.choice([-1.0, 1.0], COUNT)
    moons = truth[:, None] * np.c_[np.cos(angles) - 0.5, np.sin(angles) - 0.25]
    points, labels = moons + 0.08 * rng.normal(size=moons.shape), np.where(np.arange(COUNT) < FLIPPED, -truth, truth)
    params = {"first": rng.normal(size=(2, HIDDEN)), "bias": rng.normal(size=HIDDEN), "second": np.zeros(HIDDEN)}
    for _ in range(STEPS):
        params, norms = step(params, points, labels)
    accuracy = np.mean(np.sign(score(params, points)) == truth)
    found = np.count_nonzero(np.argsort(norms)[-FLIPPED:] < FLIPPED)
    print(f"{accuracy:.1%} agree with the true labels. Of the {FLIPPED} largest gradients, {found} have wrong labels.")
    if plot_path:
        plot(plot_path, params, points, labels, norms)
    return accuracy > 0.98 and found >= FLIPPED - 1


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
