"""Ten further workloads, written once those of `more_workloads` had been tuned on."""

import numpy
from workloads import normal, scaled


def embedding(np, fold, n):
    def f(y, affinity, apart):
        kernel = apart / (1 + np.sum((y[:, None, :] - y[None, :, :]) ** 2, axis=2))
        return np.log(np.sum(kernel)) - np.sum(affinity * np.log(kernel + 1e-9))

    return f, normal(n, 2), (numpy.abs(normal(n, n, seed=1)) / n**2, 1 - numpy.eye(n))


def convolution(np, fold, batch):
    def f(p, images):
        maps = sum(images[:, i : 26 + i, j : 26 + j, :] @ p[3 * i + j] for i in range(3) for j in range(3))
        return np.mean(np.amax(np.tanh(maps).reshape(batch, 13, 2, 13, 2, 16), axis=(2, 4)) ** 2)

    return f, 0.2 * normal(9, 3, 16), (normal(batch, 28, 28, 3, seed=1),)


def elasticity(np, fold, elements):
    def f(x, corners, inverses):
        vertices = x[corners]
        gradient = (vertices[:, 1:] - vertices[:, :1]) @ inverses
        return np.sum(gradient**2) + np.sum((np.linalg.det(gradient) - 1) ** 2)

    corners = (numpy.arange(elements)[:, None] // 4 + numpy.array([0, 1, 7, 31])) % (elements // 4 + 32)
    return f, normal(elements // 4 + 32, 3), (corners, 0.3 * normal(elements, 3, 3, seed=1))


def mixed_model(np, fold, n, groups):
    def f(p, features, group_of, counts):
        rate = features @ p[:5] + np.exp(p[5]) * p[6:][group_of]
        return np.sum(np.exp(rate) - counts * rate) + 0.5 * np.sum(p[6:] ** 2)

    rng = numpy.random.default_rng(1)
    return f, 0.1 * normal(6 + groups), (normal(n, 5), rng.integers(groups, size=n), 1.0 * rng.poisson(1, n))


def tensor_decomposition(np, fold, side, rank):
    def f(p, target):
        return np.sum((np.einsum("ir,jr,kr->ijk", p[0], p[1], p[2]) - target) ** 2)

    return f, 0.5 * normal(3, side, rank), (normal(side, side, side, seed=1),)


def phase_retrieval(np, fold, side):
    def f(phase, aperture, measured):
        field = np.fft.fft2(aperture * np.exp(1j * phase)) / side
        return np.sum((np.abs(field) ** 2 - measured) ** 2)

    return f, normal(side, side), (numpy.ones((side, side)), numpy.abs(normal(side, side, seed=1)))


def inducing_points(np, fold, n, m):
    def f(z, x, y, eye):
        across, among = (np.exp(-0.5 * np.sum((a[:, None, :] - z) ** 2, axis=2)) for a in (x, z))
        precision = among + 1e-2 * eye + across.T @ across
        projected = y @ across
        return np.sum(np.log(np.diag(np.linalg.cholesky(precision)))) - projected @ np.linalg.solve(
            precision, projected
        )

    return f, normal(m, 4), (normal(n, 4, seed=1), normal(n, seed=2), numpy.eye(m))


def sinkhorn(np, fold, n, steps):
    def f(x, y, passes):
        cost = np.sum((x[:, None, :] - y) ** 2, axis=2)
        kernel = np.exp(-cost)
        v = fold(lambda v, _: 1 / ((1 / (kernel @ v)) @ kernel), 1.0 + 0.0 * cost[0], passes)
        return np.sum((kernel * cost) @ v / (kernel @ v))

    return f, normal(n, 3), (normal(n, 3, seed=1), numpy.zeros(steps))


def waves(np, fold, n, steps):
    def f(speed, start, pulses):
        def step(carry, pulse):
            u, before, total = carry
            bend = np.concatenate([0.0 * u[:1], u[2:] - 2 * u[1:-1] + u[:-2], 0.0 * u[:1]])
            return 2 * u - before + 0.2 * speed**2 * bend + pulse * start, u, total + u[n // 3] ** 2

        return fold(step, (0.0 * speed, 0.0 * speed, 0.0 * speed[0]), pulses)[2]

    return f, 1 + 0.1 * normal(n), (normal(n, seed=1), 0.01 * normal(steps, seed=2))


def pendulum_control(np, fold, steps):
    def f(torques, goal):
        def step(carry, torque):
            angle, rate, cost = carry
            rate = rate + 0.01 * (torque - np.sin(angle) - 0.5 * rate)
            return angle + 0.01 * rate, rate, cost + (np.cos(angle) - goal[0]) ** 2 + 0.1 * torque**2

        return fold(step, (0.0 * torques[0], 0.0 * torques[0], 0.0 * torques[0]), torques)[2]

    return f, normal(steps), (numpy.array([-1.0]),)


WORKLOADS = {
    "embedding": scaled(embedding, "n", 2, n=700),
    "convolution": scaled(convolution, "batch", batch=32),
    "elasticity": scaled(elasticity, "elements", elements=40_000),
    "mixed-model": scaled(mixed_model, "n", n=200_000, groups=500),
    "tensor-decomposition": scaled(tensor_decomposition, "side", 3, side=80, rank=10),
    "phase-retrieval": scaled(phase_retrieval, "side", 2, side=256),
    "inducing-points": scaled(inducing_points, "n", n=4000, m=64),
    "loop-sinkhorn": scaled(sinkhorn, "n", 2, n=200, steps=50),
    "loop-waves": scaled(waves, "n", n=2000, steps=500),
    "loop-pendulum": scaled(pendulum_control, "steps", steps=2000),
}
