"""Loops in the styles of numerical textbooks and simulation codes, for `loops.py`.

Each takes a size, and gives a function and a point. `PROGRAMS` has a small and a real size for each.
"""

import math

import numpy as np

rng = np.random.default_rng(0)


def compressed_matrix(n):
    """The pointers, indices and small entries of a random sparse matrix, with about four entries to a line."""
    ends = np.r_[0, np.cumsum(rng.poisson(4, n))]
    return ends, rng.integers(0, n, ends[-1]), rng.random(ends[-1]) * 0.1


def forced_pendulum(n):
    """Scalars, a helper and `math`."""
    h, seen = 1e-3, np.sin(0.002 * np.arange(n))

    def f(p):
        def push(t, angle, speed):
            return -p[0] * math.sin(angle) - p[1] * speed + p[2] * math.cos(t)

        angle, speed, misfit = 0.5, 0.0, 0.0
        for i in range(n):
            half = speed + h / 2 * push(i * h, angle, speed)
            speed += h * push((i + 0.5) * h, angle + h / 2 * speed, half)
            angle += h * half
            misfit += (angle - seen[i]) ** 2
        return misfit / n

    return f, np.array([2.0, 0.8, 0.5])


def reservoir(n):
    """Branches on data, a counter that they change, and a list that is used whole."""
    rain = rng.gamma(0.5, 2, n)

    def f(p):
        store, dry, flows = 1.0, 0, []
        for today in rain:
            if today > 0.5:
                store, dry = store + p[0] * today, 0
            else:
                dry += 1
            spill = max(store - 8 * p[1], 0.0)
            flow = 0.1 * p[2] * store / (1 + 0.01 * dry) + 0.5 * spill
            store -= flow
            flows.append(flow)
        return np.mean(np.array(flows) ** 2)

    return f, np.array([0.9, 1.1, 1.0])


def scalar_product(n):
    """Three nested loops of scalars."""

    def f(a):
        c = np.zeros((n, n))
        for i in range(n):
            for j in range(n):
                for k in range(n):
                    c[i, j] += a[i, k] * a[k, j]
        return np.mean(c * c)

    return f, rng.random((n, n))


def factorisation(n):
    """A triangular nest, with slices whose length follows the counters."""

    def f(x):
        a, low = x @ x.T / n + np.eye(n), np.zeros((n, n))
        for i in range(n):
            for j in range(i + 1):
                rest = a[i, j] - low[i, :j] @ low[j, :j]
                low[i, j] = math.sqrt(rest) if i == j else rest / low[j, j]
        return np.sum(np.log(np.diag(low)))

    return f, rng.normal(size=(n, n))


def particles_with_a_cutoff(n):
    """A triangular nest with a branch on data."""

    def f(x):
        energy = 0.0
        for i in range(n):
            for j in range(i):
                gap = x[i] - x[j]
                squared = gap @ gap
                if squared < 4:
                    energy += (4 - squared) ** 3
        return energy

    return f, rng.uniform(0, n ** (1 / 3), (n, 3))


def ragged_rows(n):
    """Slices whose ends come from an integer array."""
    ends = np.r_[0, np.cumsum(rng.poisson(4, n))]
    columns, entries = rng.integers(0, n, ends[-1]), rng.random(ends[-1])

    def f(x):
        y = np.zeros(n)
        for i in range(n):
            y[i] = entries[ends[i] : ends[i + 1]] @ x[columns[ends[i] : ends[i + 1]]]
        return y @ y

    return f, rng.random(n)


def moving_window(n):
    """A new axis beside a moving slice."""
    weights = rng.random((3, 4))

    def f(x):
        out = np.zeros((n, 4))
        for i in range(n):
            out[i] = np.sum(x[i : i + 3, None] * weights, axis=0)
        return np.sum(out**2)

    return f, rng.random(n + 2)


def stateful_elements(n):
    """A loop in time over objects that keep their state in attributes, with an iteration inside."""

    class Tank:
        def __init__(self, rate):
            self.rate, self.level = rate, 1.0

        def step(self, inflow):
            level = self.level
            while abs(error := level + self.rate * level**1.5 - self.level - inflow) > 1e-12:
                level -= error / (1 + 1.5 * self.rate * level**0.5)
            self.level = level
            return self.rate * level**1.5

    rain = rng.gamma(2, 0.5, n)

    def f(p):
        tanks, total = [Tank(rate) for rate in p], 0.0
        for flow in rain:
            for tank in tanks:
                flow = tank.step(flow)
            total += flow * flow
        return total / n

    return f, np.array([0.3, 0.2, 0.1])


def scalar_elimination(n):
    """Gaussian elimination and back substitution, entry by entry and in place."""
    b = rng.random(n)

    def f(x):
        a, y = x + n * np.eye(n), b.copy()
        for k in range(n - 1):
            for i in range(k + 1, n):
                m = a[i, k] / a[k, k]
                for j in range(k, n):
                    a[i, j] -= m * a[k, j]
                y[i] -= m * y[k]
        for i in range(n - 1, -1, -1):
            for j in range(i + 1, n):
                y[i] -= a[i, j] * y[j]
            y[i] /= a[i, i]
        return y @ y

    return f, rng.random((n, n))


def row_elimination(n):
    """Elimination by rows, with pivots."""

    def f(x):
        a = x + n * np.eye(n)
        for k in range(n - 1):
            p = k + np.argmax(np.abs(a[k:, k]))
            if p != k:
                a[[k, p]] = a[[p, k]]
            for i in range(k + 1, n):
                a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
        return np.sum(np.log(np.abs(np.diag(a))))

    return f, rng.random((n, n))


def outer_elimination(n):
    """LU factorisation by outer products."""

    def f(x):
        a = x + n * np.eye(n)
        for k in range(n - 1):
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return np.sum(np.log(np.abs(np.diag(a))))

    return f, rng.random((n, n))


def gauss_seidel(n):
    """A fixed number of sweeps in place over a grid."""

    def f(src):
        u = np.zeros((n, n))
        for _ in range(50):
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    u[i, j] = 0.25 * (
                        u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + src[i, j] - 0.1 * u[i, j] ** 3
                    )
        return np.sum(u * u)

    return f, rng.random((n, n)) * 0.01


def sor_until_converged(n):
    """Sweeps in place until the change is small."""

    def f(src):
        u = np.zeros((n, n))
        change = 1.0
        while change > 1e-9:
            change = 0.0
            for i in range(1, n - 1):
                for j in range(1, n - 1):
                    new = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + src[i, j]) / (4.5 + u[i, j] ** 2)
                    change = max(change, abs(new - u[i, j]))
                    u[i, j] = new
        return np.sum(u * u)

    return f, rng.random((n, n)) * 0.01


def warping(n):
    """Dynamic time warping: a table filled by `min`."""
    b = rng.random(n)

    def f(a):
        d = np.full((n + 1, n + 1), np.inf)
        d[0, 0] = 0
        for i in range(1, n + 1):
            for j in range(1, n + 1):
                d[i, j] = (a[i - 1] - b[j - 1]) ** 2 + min(d[i - 1, j], d[i, j - 1], d[i - 1, j - 1])
        return d[n, n]

    return f, rng.random(n)


def thomas_in_time(n):
    """A tridiagonal solve in each time step."""

    def f(k):
        u = np.sin(np.linspace(0, 3, n))
        for _ in range(200):
            c, d = np.zeros(n), np.zeros(n)
            c[0], d[0] = -k[0] / (1 + 2 * k[0]), u[0] / (1 + 2 * k[0])
            for i in range(1, n):
                m = 1 + 2 * k[i] + k[i] * c[i - 1]
                c[i] = -k[i] / m
                d[i] = (u[i] + k[i] * d[i - 1]) / m
            u[-1] = d[-1]
            for i in range(n - 2, -1, -1):
                u[i] = d[i] - c[i] * u[i + 1]
        return u @ u

    return f, rng.random(n) + 1


def binomial(n):
    """An American put on a binomial tree, whose arrays shrink."""

    def f(p):
        s, sigma, r = p
        dt = 1 / n
        up = np.exp(sigma * np.sqrt(dt))
        q = (np.exp(r * dt) - 1 / up) / (up - 1 / up)
        prices = s * up ** np.arange(-n, n + 1, 2)
        v = np.maximum(100 - prices, 0)
        for _ in range(n):
            prices = prices[:-1] * up
            v = np.maximum(np.exp(-r * dt) * (q * v[1:] + (1 - q) * v[:-1]), 100 - prices)
        return v[0]

    return f, np.array([101.0, 0.2, 0.03])


def neville(n):
    """A triangular table kept in one vector."""
    xs = np.linspace(0, 1, n)

    def f(y):
        c = y.copy()
        for j in range(1, n):
            for i in range(n - 1, j - 1, -1):
                c[i] = (c[i] * (xs[i] - 0.4) + c[i - 1] * (0.4 - xs[i - j])) / (xs[i] - xs[i - j] + 3)
        return c @ c

    return f, rng.random(n)


def volterra(n):
    """A memory kernel over the whole history."""
    decay = np.exp(-np.arange(n, 0, -1.0) / n)

    def f(p):
        h = np.ones(n)
        for t in range(1, n):
            h[t] = np.tanh(p[0] * np.sum(h[:t] * decay[-t:]) / t)
        return h[-1]

    return f, np.array([1.5])


def sparse_solve(n):
    """A sweep over compressed rows."""
    ends, cols, vals = compressed_matrix(n)

    def f(v):
        x = np.ones(n)
        for i in range(n):
            s = 0.0
            for k in range(ends[i], ends[i + 1]):
                s += v[k] * x[cols[k]]
            x[i] = 1 - s
        return x @ x

    return f, vals


def sparse_solve_in_place(n):
    """The same sweep, accumulating in the array."""
    ends, cols, vals = compressed_matrix(n)

    def f(v):
        x = np.ones(n)
        for i in range(n):
            for k in range(ends[i], ends[i + 1]):
                x[i] -= v[k] * x[cols[k]]
        return x @ x

    return f, vals


def sparse_columns(n):
    """A product with compressed columns."""
    ends, rows, vals = compressed_matrix(n)

    def f(x):
        y = np.zeros(n)
        for j in range(n):
            y[rows[ends[j] : ends[j + 1]]] += vals[ends[j] : ends[j + 1]] * x[j]
        return y @ y

    return f, rng.random(n)


def sparse_column_solve(n):
    """A sweep in place over compressed columns."""
    ends, rows, vals = compressed_matrix(n)

    def f(v):
        x = np.ones(n)
        for j in range(n):
            for k in range(ends[j], ends[j + 1]):
                x[rows[k]] -= v[k] * x[j]
        return x @ x

    return f, vals


def counting_while(n):
    """A `while` loop that counts."""
    data = rng.random(n)

    def f(p):
        i, y, out = 0, 0.0, np.zeros(n)
        while i < n:
            y = p[0] * y + math.tanh(p[1] * data[i])
            out[i] = y
            i += 1
        return out @ out

    return f, np.array([0.5, 0.7])


def nested_counting_whiles(n):
    """Cholesky's method with three such loops."""

    def f(x):
        a = x @ x.T / n + np.eye(n)
        i = 0
        while i < n:
            j = 0
            while j <= i:
                s = a[i, j]
                k = 0
                while k < j:
                    s -= a[i, k] * a[j, k]
                    k += 1
                a[i, j] = math.sqrt(s) if i == j else s / a[j, j]
                j += 1
            i += 1
        return np.sum(np.log(np.diag(a)))

    return f, rng.normal(size=(n, n))


def adaptive_steps(n):
    """Heun's method with accepted and rejected steps."""

    def f(p):
        t, y, h = 0.0, np.array([1.0, 0.0]), 1e-3

        def rhs(y):
            return np.array([y[1], p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]])

        while t < n:
            h = min(h, n - t)
            k1 = rhs(y)
            k2 = rhs(y + h * k1)
            err = np.linalg.norm(k2 - k1) * h / 2
            if err < 1e-6:
                y = y + h / 2 * (k1 + k2)
                t += h
                h *= 1.1
            else:
                h *= 0.5
        return y @ y

    return f, np.array([0.1, 1.0])


def insertion_sort(n):
    """A `while` loop on data that shifts entries."""
    w = np.arange(n)

    def f(x):
        a = x.copy()
        for i in range(1, n):
            key, j = a[i], i - 1
            while j >= 0 and a[j] > key:
                a[j + 1] = a[j]
                j -= 1
            a[j + 1] = key
        return w @ a**2

    return f, rng.random(n)


def modified_gram_schmidt(n):
    """Columns that are updated in a triangular nest."""
    w = rng.random((n, n))

    def f(x):
        q = x + np.eye(n) * 3
        for j in range(n):
            for i in range(j):
                q[:, j] -= (q[:, i] @ q[:, j]) * q[:, i]
            q[:, j] /= np.linalg.norm(q[:, j])
        return np.sum(q * w)

    return f, rng.normal(size=(n, n)) / n**0.5


def householder(n):
    """QR factorisation by reflections."""

    def f(x):
        r = x + np.eye(n)
        for k in range(n - 1):
            v = r[k:, k].copy()
            v[0] += np.sign(v[0]) * np.linalg.norm(v)
            v /= np.linalg.norm(v)
            r[k:, k:] -= 2 * np.outer(v, v @ r[k:, k:])
        return np.sum(np.diag(r) ** 2)

    return f, rng.normal(size=(n, n))


def jacobi_rotations(n):
    """Sweeps of plane rotations."""

    def f(x):
        a = x + x.T + np.diag(np.arange(n) * 3.0)
        for _ in range(3):
            for p in range(n - 1):
                for q in range(p + 1, n):
                    th = 0.5 * math.atan(2 * a[p, q] / (a[q, q] - a[p, p]))
                    c, s = math.cos(th), math.sin(th)
                    ap, aq = a[:, p].copy(), a[:, q].copy()
                    a[:, p], a[:, q] = c * ap - s * aq, s * ap + c * aq
                    ap, aq = a[p].copy(), a[q].copy()
                    a[p], a[q] = c * ap - s * aq, s * ap + c * aq
        return np.sum(np.diag(a) ** 3)

    return f, rng.normal(size=(n, n)) * 0.1


def nbody(n):
    """Forces summed pair by pair in each time step."""

    def f(x0):
        x, v = x0.copy(), np.zeros((n, 3))
        for _ in range(40):
            acc = np.zeros((n, 3))
            for i in range(n):
                for j in range(i + 1, n):
                    d = x[j] - x[i]
                    g = d / (d @ d + 0.1) ** 1.5
                    acc[i] += g
                    acc[j] -= g
            v += 1e-3 * acc
            x += 1e-3 * v
        return np.sum(x * v)

    return f, rng.normal(size=(n, 3))


def pairs_by_slices(n):
    """A pair energy, one particle against all later ones."""

    def f(x):
        e = 0.0
        for i in range(n - 1):
            r2 = np.sum((x[i + 1 :] - x[i]) ** 2, axis=1)
            e += np.sum(1 / (r2 + 0.5) ** 3)
        return e

    return f, rng.normal(size=(n, 3)) * 5


def autoregression(n):
    """A moving window of the array that is being filled."""
    noise = rng.normal(size=n)

    def f(a):
        y = np.zeros(n)
        for t in range(16, n):
            y[t] = a @ y[t - 16 : t] + noise[t]
        return y @ y

    return f, rng.random(16) / 20


def moving_average(n):
    """A window that is cut short at the start."""

    def f(x):
        out = np.zeros(n)
        for t in range(n):
            out[t] = np.mean(x[max(0, t - 20) : t + 1])
        return out @ out

    return f, rng.random(n)


def assembly(n):
    """Loads added up element by element."""
    nodes = rng.integers(0, n, (3 * n, 3))

    def f(x):
        load = np.zeros(n)
        for e in nodes:
            area = x[e[0]] * x[e[1]] - x[e[2]]
            for a in range(3):
                load[e[a]] += area / 3
        return load @ load

    return f, rng.random(n)


def rows_then_entries(n):
    """Cholesky's method with `a[i][j]` and `sum`."""

    def f(x):
        a = x @ x.T / n + np.eye(n)
        low = np.zeros((n, n))
        for i in range(n):
            for j in range(i + 1):
                s = sum(low[i][k] * low[j][k] for k in range(j))
                if i == j:
                    low[i][j] = math.sqrt(a[i][i] - s)
                else:
                    low[i][j] = (a[i][j] - s) / low[j][j]
        return np.sum(np.log(np.diag(low)))

    return f, rng.normal(size=(n, n))


PROGRAMS = {
    forced_pendulum: (200, 2_000_000),
    reservoir: (200, 1_000_000),
    scalar_product: (8, 200),
    factorisation: (12, 1000),
    particles_with_a_cutoff: (20, 2000),
    ragged_rows: (50, 500_000),
    moving_window: (50, 500_000),
    stateful_elements: (40, 200_000),
    scalar_elimination: (8, 200),
    row_elimination: (8, 500),
    outer_elimination: (8, 400),
    gauss_seidel: (8, 150),
    sor_until_converged: (8, 100),
    warping: (8, 1000),
    thomas_in_time: (8, 2000),
    binomial: (8, 5000),
    neville: (8, 1500),
    volterra: (50, 20_000),
    sparse_solve: (50, 200_000),
    sparse_solve_in_place: (50, 30_000),
    sparse_columns: (50, 100_000),
    sparse_column_solve: (50, 30_000),
    counting_while: (50, 1_000_000),
    nested_counting_whiles: (8, 200),
    adaptive_steps: (1, 100),
    insertion_sort: (8, 2000),
    modified_gram_schmidt: (8, 400),
    householder: (8, 300),
    jacobi_rotations: (8, 150),
    nbody: (6, 100),
    pairs_by_slices: (8, 5000),
    autoregression: (50, 500_000),
    moving_average: (50, 200_000),
    assembly: (50, 100_000),
    rows_then_entries: (8, 200),
}
