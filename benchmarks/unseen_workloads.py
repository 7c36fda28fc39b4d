"""Ten workloads in the form of `workloads.py`, written after the compiler's costs were set and never tuned for."""

import numpy
from workloads import normal, scaled


def item_response(np, fold, people, items):
    def f(p, answers):
        ability, slope, difficulty = p[:people], p[people : people + items], p[people + items :]
        z = np.exp(slope) * (ability[:, None] - difficulty)
        return np.mean(np.log1p(np.exp(z)) - answers * z) + 0.01 * np.sum(p * p)

    return f, 0.3 * normal(people + 2 * items), (1.0 * (normal(people, items, seed=1) > 0),)


def chamfer(np, fold, n):
    def f(cloud, target):
        squares = np.sum((cloud[:, None, :] - target) ** 2, axis=2)
        return np.mean(np.amin(squares, axis=1)) + np.mean(np.amin(squares, axis=0))

    return f, normal(n, 3), (normal(n + 100, 3, seed=1),)


def survival(np, fold, n, d):
    def f(w, features, died):
        risk = features @ w
        return -np.sum(died * (risk - np.log(np.cumsum(np.exp(risk), 0)))) / n

    return f, 0.1 * normal(d), (normal(n, d, seed=1), 1.0 * (normal(n, seed=2) > 0))


def antenna(np, fold, elements, angles):
    def f(p, sines, wanted):
        phase = 3.0 * sines[:, None] * p[0] + p[1]
        power = np.sum(p[2] * np.cos(phase), axis=1) ** 2 + np.sum(p[2] * np.sin(phase), axis=1) ** 2
        return np.mean((np.log1p(power) - wanted) ** 2)

    return f, normal(3, elements), (numpy.linspace(-1, 1, angles), normal(angles, seed=1) ** 2)


def minimal_surface(np, fold, side):
    def f(u):
        across, down = u[1:, 1:] - u[1:, :-1], u[1:, 1:] - u[:-1, 1:]
        return np.sum(np.sqrt(1.0 + across**2 + down**2)) + np.sum((u[0] - 1.0) ** 2)

    return f, normal(side, side), ()


def coupling_flow(np, fold, batch, width):
    def f(p, points):
        x, y, volume = points[:, 0], points[:, 1], 0.0
        for layer in range(4):
            hidden = np.tanh(x[:, None] * p[layer, 0] + p[layer, 1])
            scale = hidden @ p[layer, 2]
            x, y, volume = y * np.exp(scale) + hidden @ p[layer, 3], x, volume + scale
        return np.mean(0.5 * (x * x + y * y) - volume)

    return f, 0.1 * normal(4, 4, width), (normal(batch, 2, seed=1),)


def graph_attention(np, fold, nodes, neighbours, width):
    def f(p, features, around):
        hidden = features @ p[:width]
        scores = np.exp(np.tanh((hidden @ p[width])[:, None] + (hidden @ p[width + 1])[around]))
        mixed = np.sum(scores[:, :, None] * hidden[around], axis=1) / np.sum(scores, axis=1)[:, None]
        return np.mean(mixed**2)

    around = numpy.random.default_rng(1).integers(nodes, size=(nodes, neighbours))
    return f, 0.2 * normal(width + 2, width), (normal(nodes, width, seed=2), around)


def epidemic(np, fold, towns, days):
    def f(p, travel, cases):
        def step(state, seen):
            well, ill, error = state
            new = well * (1.0 - np.exp(-np.exp(p[0]) * (travel @ ill)))
            return well - new, ill * (1.0 - 0.1 * np.exp(p[1])) + new, error + np.sum((new - seen) ** 2)

        return fold(step, (1.0 + 0.0 * p[0], 0.01 * np.exp(p[2]), 0.0 * p[0, 0]), cases)[2]

    travel = numpy.abs(normal(towns, towns, seed=1)) * 0.3 / towns
    return f, 0.1 * normal(3, towns), (travel, 0.01 * normal(days, towns, seed=2) ** 2)


def smoothing(np, fold, series, steps):
    def f(p, history):
        a, b = 1.0 / (1.0 + np.exp(-p[0])), 1.0 / (1.0 + np.exp(-p[1]))

        def step(state, seen):
            level, trend, error = state
            miss = seen - level - trend
            return level + trend + a * miss, trend + a * b * miss, error + np.sqrt(1.0 + miss * miss)

        return np.mean(fold(step, (p[2], p[3], 0.0 * p[0]), history)[2])

    return f, 0.3 * normal(4, series), (normal(steps, series, seed=1),)


def runoff(np, fold, days):
    def f(p, weather):
        def step(state, day):
            soil, store, error = state
            wet = day[0] * np.tanh(soil * p[0])
            flow = p[1] * store / (1.0 + p[2] * store)
            return soil * (1.0 - p[3]) + day[0] - wet, store + wet - flow, error + (flow - day[1]) ** 2

        return fold(step, (1.0 + 0.0 * p[0], 1.0 + 0.0 * p[0], 0.0 * p[0]), weather)[2] / days

    return f, numpy.array([0.3, 0.2, 0.05, 0.1]), (normal(days, 2) ** 2,)


WORKLOADS = {
    "item-response": scaled(item_response, "people", people=4000, items=60),
    "chamfer": scaled(chamfer, "n", 2, n=800),
    "survival": scaled(survival, "n", n=50_000, d=12),
    "antenna": scaled(antenna, "angles", elements=64, angles=2000),
    "minimal-surface": scaled(minimal_surface, "side", 2, side=600),
    "coupling-flow": scaled(coupling_flow, "batch", batch=2000, width=32),
    "graph-attention": scaled(graph_attention, "nodes", nodes=5000, neighbours=10, width=16),
    "loop-epidemic": scaled(epidemic, "days", towns=50, days=300),
    "loop-smoothing": scaled(smoothing, "steps", series=2000, steps=200),
    "loop-runoff": scaled(runoff, "days", days=3650),
}
