"""Model-written, model-labelled (function, claim) pairs that defeat fixed-step checkers.

Each builder takes a generator and returns `f`, the right gradient, a wrong one and the point, so it gives two
pairs. `undecidable` names the claims ("right", "wrong") for which values of f may be unable to tell: there, and
only there, "inconclusive" is a fair answer. The opposite verdict never is.
"""

import numpy as np

F32 = np.float32
BUILDERS = {}


def pair(*undecidable):
    def add(build):
        BUILDERS[build.__name__] = (build, undecidable)

    return add


def cases(draw=0):
    for name, (build, undecidable) in BUILDERS.items():
        f, right, wrong, x = build(np.random.default_rng([draw, *name.encode()]))
        for label, grad in (("right", right), ("wrong", wrong)):
            yield {
                "name": f"{name}-{label}",
                "f": f,
                "grad": grad,
                "x": x,
                "right": label == "right",
                "decidable": label not in undecidable,
            }


def scaled(grad, factor, where=slice(None)):
    """`grad` with the entries `where` multiplied by `factor`."""

    def wrong(x):
        g = np.array(grad(x))
        g.reshape(-1)[where] *= factor
        return g

    return wrong


def softmax(z):
    e = np.exp(z - z.max())
    return e / e.sum()


# Rounded values: staircases, whose right gradient is that of the unrounded function.


@pair()
def output_printed_to_six_decimals(r):
    return lambda x: np.round(np.sum(np.sin(x)), 6), np.cos, scaled(np.cos, 1.02, 1), r.uniform(0, 1, 4)


@pair()
def output_printed_to_five_digits(r):
    return lambda x: float(f"{np.sum(np.exp(x)):.4e}"), np.exp, scaled(np.exp, 1.1, 0), r.uniform(0, 0.5, 3)


@pair()
def inputs_written_to_seven_decimals(r):
    return lambda x: np.sum(np.exp(np.round(x, 7))), np.exp, scaled(np.exp, 1.001, 2), r.normal(size=5)


@pair()
def rounded_term_beside_a_smooth_one(r):
    return lambda x: x @ x + np.sum(np.round(x, 5)), lambda x: 2 * x + 1, lambda x: 2 * x, r.uniform(0.5, 2, 4)


@pair()
def one_input_on_a_coarse_grid(r):
    def right(x):
        return np.cos(x) + [0, 0.3, 0]

    return lambda x: np.sum(np.sin(x)) + 0.3 * np.round(x[1], 4), right, np.cos, r.uniform(0.2, 1, 3)


@pair()
def float32_term_inside_float64(r):
    def right(x):
        return 2 * x + 0.01 * np.cos(x)

    return lambda x: x @ x + 0.01 * float(np.sum(np.sin(x.astype(F32)))), right, lambda x: 2 * x, r.uniform(0.3, 1, 5)


@pair()
def float16_inside(r):
    def f(x):
        return np.sum(np.exp(x.astype(np.float16).astype(float)))

    return f, np.exp, scaled(np.exp, 1.2, 1), r.uniform(0.1, 0.5, 3)


@pair()
def table_lookup_without_interpolation(r):
    table = np.tanh(np.arange(200_000) / 100_000)

    def right(x):
        return 1 / np.cosh(x) ** 2

    return lambda x: np.sum(table[(x * 100_000).astype(int)]), right, np.zeros_like, r.uniform(0.3, 1, 3)


@pair()
def whole_part_is_a_true_step(r):
    x = np.array([0.9991, 2.5, 3.0004])
    return lambda x: np.sum(x * x + np.floor(x)), lambda x: 2 * x, lambda x: 2 * x + 1, x


# Solvers stopped at a tolerance.


def newton_root(p, tolerance):
    u = np.ones_like(p)
    while np.max(np.abs(step := (u**3 + u - p) / (3 * u * u + 1))) > tolerance:
        u = u - step
    return u


@pair()
def newton_stopped_early(r):
    def right(p):
        return 1 / (3 * newton_root(p, 1e-14) ** 2 + 1)

    return lambda p: np.sum(newton_root(p, 1e-7)), right, scaled(right, 1.01, 0), r.uniform(1, 5, 4)


@pair()
def slow_fixed_point(r):
    def solve(p, tolerance):
        u, old = np.zeros_like(p), np.inf
        while np.max(np.abs(u - old)) > tolerance:
            u, old = 0.9 * np.sin(u) + p, u
        return u

    def right(p):
        return 1 / (1 - 0.9 * np.cos(solve(p, 1e-14)))

    return lambda p: np.sum(solve(p, 1e-6)), right, scaled(right, 0.97), r.uniform(0.1, 0.3, 3)


@pair()
def bisection_term_omitted(r):
    def root(p):
        low, high = np.zeros_like(p), np.full_like(p, 4.0)
        for _ in range(20):
            middle = (low + high) / 2
            low, high = np.where(middle**2 < p, middle, low), np.where(middle**2 < p, high, middle)
        return low

    return lambda p: np.sum(root(p) + p**2), lambda p: 0.5 / np.sqrt(p) + 2 * p, lambda p: 2 * p, r.uniform(1, 3, 3)


@pair()
def series_cut_at_a_tolerance(r):
    def f(x):
        total, term, n = 0.0, np.ones_like(x), 0
        while np.max(np.abs(term)) > 1e-6:
            total, n = total + np.sum(term), n + 1
            term = term * x / n
        return total

    return f, np.exp, scaled(np.exp, 1.005, 1), r.uniform(1, 2, 3)


# Random noise: f gives another value at each call.


def noisy(r, level, size, factor, where):
    def f(x):
        return np.sum(np.sin(x)) + level * r.normal()

    return f, np.cos, scaled(np.cos, factor, where), r.uniform(0, 1, size)


@pair()
def noise_1e_12(r):
    return noisy(r, 1e-12, 6, 1.0001, 3)


@pair()
def noise_1e_8(r):
    return noisy(r, 1e-8, 20, 1.01, 7)


@pair()
def noise_1e_4(r):
    return noisy(r, 1e-4, 3, 1.15, 0)


@pair()
def heavy_tailed_noise(r):
    return lambda x: x @ x + 1e-9 * r.standard_t(2), lambda x: 2 * x, lambda x: 2.02 * x, r.uniform(1, 2, 5)


@pair()
def sum_in_random_order_f32(r):
    a = r.normal(size=(500, 3)).astype(F32)

    def right(w):
        return 2 * a.T @ (a @ w)

    return lambda w: np.cumsum(r.permutation((a @ w) ** 2))[-1], right, scaled(right, 1.05, 1), F32([1, -2, 1.5])


# Ripples: fine structure that is real.


def rippled(r, height, frequency):
    def f(x):
        return np.sum(x * x + height * np.sin(frequency * x))

    return f, lambda x: 2 * x + height * frequency * np.cos(frequency * x), lambda x: 2 * x, r.uniform(0.5, 1.5, 4)


@pair()
def ripple_at_1e4(r):
    return rippled(r, 1e-6, 1e4)


@pair()
def ripple_at_1e7(r):
    return rippled(r, 1e-8, 1e7)


@pair()
def ripple_at_1e9(r):
    return rippled(r, 1e-9, 1e9)


@pair()
def sawtooth_without_jumps(r):
    def f(x):
        return np.sum(x + 1e-6 * np.abs((1e5 * x) % 2 - 1))

    return f, lambda x: 1 + 0.1 * np.sign((1e5 * x) % 2 - 1), np.ones_like, r.uniform(0, 1, 3)


@pair()
def steep_smooth_step_at_the_point(r):
    x = r.uniform(0.5, 1, 3)

    def right(p):
        return 1 + 1 / np.cosh((p - x) / 1e-9 + 0.3) ** 2

    return lambda p: np.sum(p + 1e-9 * np.tanh((p - x) / 1e-9 + 0.3)), right, np.ones_like, x


@pair()
def narrow_dead_zone(r):
    def f(x):
        return np.sum(np.maximum(x - 1e-7, 0) + np.minimum(x + 1e-7, 0))

    return f, lambda x: 1.0 * (np.abs(x) > 1e-7), np.ones_like, np.array([0.7, 2e-8, -1.3])


@pair()
def chaotic_map(r):
    def both(x):
        slope = np.ones_like(x)
        for _ in range(25):
            x, slope = 3.9 * x * (1 - x), slope * 3.9 * (1 - 2 * x)
        return np.sum(x), slope

    return lambda x: both(x)[0], lambda x: both(x)[1], scaled(lambda x: both(x)[1], 1.01, 1), r.uniform(0.2, 0.4, 3)


# On an edge of the domain.


@pair()
def power_three_halves_at_zero(r):
    def right(x):
        return 1.5 * np.sqrt(x) + 1

    return lambda x: np.sum(x**1.5 + x), right, scaled(right, 1.1, 0), np.array([0.0, 0.4, 2.0])


@pair()
def raises_above_one(r):
    def f(x):
        if np.any(x > 1):
            raise ValueError("not a probability")
        return np.sum(np.exp(x))

    return f, np.exp, scaled(np.exp, 1.001, 1), np.array([0.2, 1.0, 0.5, 1.0])


@pair()
def on_both_bounds(r):
    def f(x):
        return np.sum(np.sin(x)) if np.all((x >= 0) & (x <= 1)) else np.inf

    return f, np.cos, scaled(np.cos, 0.99, 3), np.array([0.0, 1.0, 0.3, 1.0, 0.0])


@pair()
def two_hundred_inputs_on_the_edge(r):
    w = r.uniform(1, 2, 200)

    def right(x):
        return w + 2.5 * x**1.5

    return lambda x: w @ x + np.sum(x**2.5), right, scaled(right, 1.01, 150), np.zeros(200)


@pair()
def logarithm_of_1e_200(r):
    return lambda x: np.sum(np.log(x)), np.reciprocal, scaled(np.reciprocal, 1.001, 1), np.array([1e-200, 1e-30, 3.0])


@pair()
def arcsine_a_hair_from_one(r):
    def right(x):
        return 1 / np.sqrt((1 - x) * (1 + x))

    return lambda x: np.sum(np.arcsin(x)), right, scaled(right, 1.1, 1), np.array([0.1, 1 - 1e-11, -0.9])


@pair()
def beside_a_pole(r):
    def right(x):
        return 1 / np.cos(x) ** 2

    return lambda x: np.sum(np.tan(x)), right, scaled(right, 2, 0), np.array([0.4, np.pi / 2 - 1e-7, 1.0])


@pair("right")
def infinite_slope_at_zero(r):
    def right(x):
        return 0.5 / np.sqrt(x)

    return lambda x: np.sum(np.sqrt(x)), right, scaled(right, 1.01, 1), np.array([0.0, 2.0])


# At a minimum, where the claim is all rounding.


@pair()
def least_squares_solution(r):
    a, y = r.normal(size=(50, 4)), r.normal(size=50)

    def right(w):
        return 2 * a.T @ (a @ w - y)

    return lambda w: np.sum((a @ w - y) ** 2), right, lambda w: right(w) + 1e-6 * w, np.linalg.lstsq(a, y)[0]


@pair()
def least_squares_solution_f32(r):
    a, y = r.normal(size=(50, 4)).astype(F32), r.normal(size=50).astype(F32)

    def right(w):
        return 2 * a.T @ (a @ w - y)

    return lambda w: np.sum((a @ w - y) ** 2), right, lambda w: right(w) + F32(0.05), np.linalg.lstsq(a, y)[0]


@pair()
def where_an_optimiser_stopped(r):
    c = r.normal(size=5)
    return lambda x: np.sum(np.cosh(x - c)), lambda x: np.sinh(x - c), lambda x: np.sinh(x - c) / 2, c + 1e-8


@pair()
def flat_inflection(r):
    return lambda x: np.sum(x**3), lambda x: 3 * x * x, lambda x: 3 * x * x + 1e-9, np.zeros(3)


# Float32, with and without kinks.


def relu_layer(r):
    inputs, c = r.normal(size=(8, 5)).astype(F32), r.normal(size=(8, 4)).astype(F32)

    def right(w):
        return inputs.T @ (c * (inputs @ w > 0))

    return lambda w: np.sum(c * np.maximum(inputs @ w, 0)), right, r.normal(size=(5, 4)).astype(F32)


@pair()
def relu_layer_f32(r):
    f, right, w = relu_layer(r)
    return f, right, scaled(right, 1.05, np.argmax(np.abs(right(w)))), w


@pair()
def relu_layer_smallest_entry_f32(r):
    f, right, w = relu_layer(r)
    sizes = np.abs(right(w))
    return f, right, scaled(right, 1.1, np.argmin(np.where(sizes > 0, sizes, np.inf))), w


@pair()
def three_hundred_absolute_values_f32(r):
    x = (r.choice([-1, 1], 300) * r.uniform(0.005, 2, 300)).astype(F32)
    return lambda x: np.sum(np.abs(x)), np.sign, scaled(np.sign, 1.2, np.argmax(x)), x


@pair()
def claim_computed_in_float32(r):
    a = r.normal(size=(30, 6))

    def right(x):
        return (a.astype(F32).T @ np.cos(a.astype(F32) @ x.astype(F32))).astype(float)

    return lambda x: np.sum(np.sin(a @ x)), right, scaled(right, 1.002), r.normal(size=6)


@pair()
def complex64_modulus(r):
    z = (r.uniform(0.5, 1, 5) + 1j * r.uniform(0.5, 1, 5)).astype(np.complex64)
    return lambda z: np.sum(np.abs(z)), lambda z: z / np.abs(z), lambda z: z.conj() / np.abs(z), z


# Exactly on a kink or a jump: no derivative exists, yet some claims are beyond defence.


@pair("right")
def absolute_value_at_zero(r):
    return lambda x: np.sum(np.abs(x)), np.sign, lambda x: np.where(x == 0, 2, np.sign(x)), np.array([1.0, 0, -2])


@pair("right")
def tie_for_the_maximum(r):
    def right(x):
        return (x == x.max()) / np.sum(x == x.max())

    return np.max, right, scaled(right, 3), np.array([1.5, 0.2, 1.5])


@pair("right")
def opposite_kinks(r):
    def right(x):
        return np.where(x >= 0, 1, -1) * np.array([1.0, -1, 1])

    return lambda x: np.abs(x) @ [1, -1, 1], right, scaled(right, 1.01, 2), np.array([0, 0, 0.5])


@pair()
def special_case_at_zero(r):
    def f(x):
        return np.sum(np.where(x == 0, 1, np.expm1(x) / x))

    def claim(at_zero):
        return lambda x: np.where(
            np.abs(x) < 1e-4, np.where(x == 0, at_zero, 0.5 + x / 3), (np.exp(x) - np.expm1(x) / x) / x
        )

    return f, claim(0.5), claim(0.0), np.array([0.0, 1.0])


# Errors that hide: under an offset, behind each other, or in entries far smaller than the rest.


@pair("right", "wrong")
def drowned_by_an_offset(r):
    return lambda x: 1e20 + np.sum(np.sin(x)), np.cos, np.zeros_like, r.uniform(0, 1, 3)


@pair("right", "wrong")
def weak_term_under_an_offset(r):
    w = np.array([1, 1e-7, 1])

    def right(x):
        return w * np.cos(x)

    return lambda x: 1e10 + w @ np.sin(x), right, scaled(right, 3, 1), r.uniform(0, 1, 3)


@pair()
def equal_and_opposite_errors(r):
    return np.sum, np.ones_like, lambda x: 1 + 1e-5 * np.array([1, -1, 0, 0]), r.uniform(1, 2, 4)


@pair()
def softmax_tail(r):
    x = np.array([0.0, -3, -12, -18, -60, 1])
    return lambda x: np.log(np.sum(np.exp(x))), softmax, scaled(softmax, 1.01, 3), x


@pair()
def weak_term_claimed_zero(r):
    w = np.array([1, 2, 1e-9])
    return lambda x: w @ np.sin(x), lambda x: w * np.cos(x), lambda x: w * np.cos(x) * [1, 1, 0], r.uniform(0, 1, 3)


@pair()
def near_overflow(r):
    return lambda x: np.sum(np.exp(x)), np.exp, scaled(np.exp, 1.001, 2), r.uniform(600, 603, 4)


@pair()
def near_underflow(r):
    return lambda x: np.sum(np.exp(x)), np.exp, scaled(np.exp, 1.001, 2), r.uniform(-603, -600, 4)


@pair()
def thousands_of_kinks_nearby(r):
    data = r.normal(size=200_000) * 1e-2

    def right(x):
        return np.array([np.sum(np.sign(x[0] - data)), 2e4 * x[1]])

    return lambda x: np.sum(np.abs(x[0] - data)) + 1e4 * x[1] ** 2, right, scaled(right, 1.001, 0), np.array([0.003, 1])
