"""Gradients through SciPy's solvers under jit, in CPU time, beside other ways to get them.

    python benchmarks/solvers.py odes      # beside diffrax, and the stiff ones beside CasADi's CVODES too
    python benchmarks/solvers.py sparse    # beside an adjoint written by hand with splu
    python benchmarks/solvers.py scalars   # beside SciPy's value alone

A second argument keeps the cases whose names contain it. No timed call repeats the arguments of an earlier one.
"""

import statistics
import sys
import time

import numpy as np
from scipy import integrate, optimize, sparse
from scipy.sparse import linalg

import autodiff as ad

rng = np.random.default_rng(0)
ATOL = 1e-10


def epidemic(xp, t, y, p):
    infections = p[0] * (1 + 0.3 * xp.cos(t / 9)) * y[0] * y[2]
    return xp.array([-infections, infections - p[1] * y[1], p[1] * y[1] - p[2] * y[2], p[2] * y[2]])


def neuron(xp, t, y, p):
    return xp.array([p[2] * (y[0] - y[0] ** 3 / 3 + y[1]), (p[0] - y[0] - p[1] * y[1]) / p[2]])


def repressors(xp, t, y, p):
    return xp.concatenate([p[:3] / (1 + xp.roll(y[3:], 1) ** p[3]) + p[4] - y[:3], p[5:] * (y[:3] - y[3:])])


def orbit(xp, t, y, p):
    return xp.concatenate([y[2:], -p[0] * y[:2] / xp.sum(y[:2] ** 2) ** 1.5 - p[1] * y[2:]])


def springs(xp, t, y, p):
    stretch = xp.diff(xp.concatenate([xp.zeros(1), y[:64], xp.zeros(1)]))
    return xp.concatenate([y[64:], xp.diff(p * stretch + stretch**3)])


def network(xp, t, y, p):
    return p[1024:2048].reshape(8, 128) @ xp.tanh(p[:1024].reshape(128, 8) @ y + p[2048:])


def plate(xp, t, y, p):
    u = y.reshape(48, 48)
    around = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1)
    return (p[0] * (around - 4 * u) + p[1] * u - p[2] * u**3).reshape(-1)


def relaxation(xp, t, y, p):
    return xp.array([y[1], 300 * p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]])


def enzyme(xp, t, y, p):
    binding, turnover = 1e6 * p[0] * y[0] * y[1] - 1e4 * p[1] * y[2], 10 * p[2] * y[2]
    return xp.array([-binding, turnover - binding, binding - turnover, turnover - p[3] * y[3]])


def brusselator(xp, t, y, p):
    u, v = y[:40], y[40:]

    def spread(w):
        return 32 * p[2] * (xp.concatenate([w[1:], w[39:]]) - 2 * w + xp.concatenate([w[:1], w[:39]]))

    return xp.concatenate([p[0] + u * u * v - (p[1] + 1) * u + spread(u), p[1] * u - u * u * v + spread(v)])


def until(end, count):
    return np.linspace(end / count, end, count)


ODES = {  # The start, the parameters, the times, SciPy's method and the relative tolerance.
    epidemic: ([0.99, 0, 0.01, 0], [0.5, 0.3, 0.1], until(120, 120), "RK45", 1e-6),
    neuron: ([-1, 1], [0.2, 0.2, 3], until(20, 40), "RK45", 1e-7),
    repressors: ([1, 2, 3, 1, 2, 4], [20, 22, 24, 2.5, 0.1, 1, 1.2, 0.8], until(30, 30), "RK45", 1e-6),
    orbit: ([1, 0, 0, 0.7], [1, 0.01], until(20, 10), "DOP853", 1e-9),
    springs: (0.3 * np.sin(np.arange(128) / 7), 1 + rng.random(65), until(20, 10), "DOP853", 1e-7),
    network: (rng.normal(size=8), rng.normal(size=2176) / 6, until(3, 15), "RK45", 1e-6),
    plate: (rng.normal(size=48 * 48), [0.5, 1, 1], until(5, 5), "RK45", 1e-6),
    relaxation: ([2, 0], [1, 1], until(400, 10), "Radau", 1e-6),
    enzyme: ([1, 0.01, 0, 0], [1, 1, 1, 0.1], until(20, 20), "BDF", 1e-6),
    brusselator: (np.append(1 + np.sin(np.arange(40) / 6), np.full(40, 3)), [1, 3, 1], until(10, 10), "BDF", 1e-6),
}


def with_autodiff(rates, start, times, method, rtol):
    def loss(p):
        path = integrate.solve_ivp(
            lambda t, y: rates(np, t, y, p), (0, times[-1]), start, method, times, rtol=rtol, atol=ATOL
        )
        return np.sum(path.y**2)

    return ad.jit(ad.grad(loss))


def with_diffrax(rates, start, times, method, rtol):
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    stepper = {"RK45": diffrax.Dopri5, "DOP853": diffrax.Dopri8}.get(method, diffrax.Kvaerno5)()
    term = diffrax.ODETerm(lambda t, y, p: rates(jax.numpy, t, y, p))
    options = {"saveat": diffrax.SaveAt(ts=times), "stepsize_controller": diffrax.PIDController(rtol, ATOL)}
    gradient = jax.jit(
        jax.grad(lambda p: (diffrax.diffeqsolve(term, stepper, 0, times[-1], None, start, p, **options).ys ** 2).sum())
    )
    return lambda p: np.asarray(gradient(p))


def with_cvodes(rates, start, times, method, rtol):
    import casadi

    class Columns:
        array = concatenate = staticmethod(casadi.vcat)

    y, p = casadi.SX.sym("y", len(start)), casadi.SX.sym("p", len(ODES[rates][1]))
    options = {"reltol": rtol, "abstol": ATOL, "max_num_steps": 10**6}
    solve = casadi.integrator("solve", "cvodes", {"x": y, "p": p, "ode": rates(Columns, 0, y, p)}, 0, times, options)
    p = casadi.MX.sym("p", p.numel())
    gradient = casadi.Function("gradient", [p], [casadi.gradient(casadi.sumsqr(solve(x0=start, p=p)["xf"]), p)])
    return lambda p: np.ravel(gradient(p))


def timed(f, x):
    """The result, and the seconds of the first call and of a later one."""
    seconds = []
    while len(seconds) < 6 or sum(seconds[2:]) < 0.2:
        point, start = x * (1 + 1e-4 * rng.random()), time.process_time()
        f(point)
        seconds.append(time.process_time() - start)
    return f(x), seconds[0], statistics.median(seconds[2:])


def compare(name, ours, peer, theirs):
    gap = np.max(np.abs(ours[0] - theirs[0])) / np.max(np.abs(theirs[0]))
    print(
        f"{name:12} ours {ours[2] * 1e3:8.3f} ms (first {ours[1]:.2f} s)  {peer:8}{theirs[2] * 1e3:9.3f} ms "
        f"(first {theirs[1]:.2f} s) {theirs[2] / ours[2]:7.2f}x  they differ by {gap:.0e}",
        flush=True,
    )
    return theirs[2] / ours[2]


def odes(only):
    ratios = []
    for rates, (start, p, times, method, rtol) in ODES.items():
        if only in rates.__name__:
            problem, p = (rates, np.array(start, float), times, method, rtol), np.array(p, float)
            ours = timed(with_autodiff(*problem), p)
            try:
                ratios.append(compare(rates.__name__, ours, "diffrax", timed(with_diffrax(*problem), p)))
            except RuntimeError as error:
                print(f"{rates.__name__:12} diffrax failed with {type(error).__name__}")
            if method in ("BDF", "Radau"):
                compare(rates.__name__, ours, "CVODES", timed(with_cvodes(*problem), p))
    print(f"{statistics.geometric_mean(ratios):.1f}x diffrax in geometric mean, and {min(ratios):.1f}x at worst")


def conduction(side):
    """The gradient in the conductances of a square grid, by autodiff and by hand."""
    nodes = np.arange(side**2).reshape(side, side)
    one, other = np.append(nodes[1:], nodes[:, 1:]), np.append(nodes[:-1], nodes[:, :-1])
    rows, columns = (np.concatenate([one, other, *pair, nodes.ravel()]) for pair in [(one, other), (other, one)])
    source = np.ones(side**2)

    def matrix(k):
        return sparse.csc_array((np.concatenate([k, k, -k, -k, source / 100]), (rows, columns)))

    def by_hand(k):
        factors = linalg.splu(matrix(k))
        u = factors.solve(source * np.cos(nodes.ravel()))
        adjoint = factors.solve(2 * u, "T")
        return -(adjoint[one] - adjoint[other]) * (u[one] - u[other])

    return ad.grad(lambda k: np.sum(linalg.spsolve(matrix(k), source * np.cos(nodes.ravel())) ** 2)), by_hand, len(one)


def sparse_solves(only):
    for side in (20, 200):
        gradient, by_hand, count = conduction(side)
        theirs = timed(by_hand, k := 1 + rng.random(count))
        for name, way in {"jit": ad.jit(gradient), "eager": gradient}.items():
            if only in name:
                compare(f"{side**2} {name}", timed(way, k), "by hand", theirs)


def kepler(p):
    return optimize.brentq(lambda x: x - p * np.sin(x) - 1, 0, np.pi)


def anomalies(p):
    total = 0.0
    for mean in np.linspace(0.1, 3, 1000):
        total += optimize.newton(lambda x, m: x - p * np.sin(x) - m, mean, lambda x, m: 1 - p * np.cos(x), (mean,))
    return total


def distance(p):
    return integrate.quad(lambda z: 1 / np.sqrt(p * (1 + z) ** 3 + 1 - p), 0, 3)[0]


def planck(p):
    return integrate.quad(lambda x: x**3 * np.exp(-x / p) / (1 - np.exp(-x / p)), 0, np.inf)[0]


def lsoda(p):
    return integrate.odeint(lambda y, t: [y[1], -np.sin(y[0]) - p * y[1]], [1, 0], until(20, 50))[-1, 0]


def scalars(only):
    for f in (kepler, anomalies, distance, planck, lsoda):
        if only in f.__name__:
            ours, eager, plain = (timed(way, 0.3) for way in (ad.jit(ad.grad(f)), ad.grad(f), f))
            print(
                f"{f.__name__:10} gradient {ours[2] * 1e6:8.1f} us (first {ours[1]:.2f} s), without jit "
                f"{eager[2] * 1e6:9.0f} us; SciPy's value alone {plain[2] * 1e6:8.1f} us"
            )


if __name__ == "__main__":
    {"odes": odes, "sparse": sparse_solves, "scalars": scalars}[sys.argv[1]](sys.argv[2] if sys.argv[2:] else "")
