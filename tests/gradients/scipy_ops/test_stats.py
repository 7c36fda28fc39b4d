import numpy as np
import pytest
from scipy import special, stats

import autodiff as ad

METHODS = ("pdf", "logpdf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf")
CONTINUOUS = {
    **dict.fromkeys(["norm", "cauchy", "expon", "gumbel_l", "gumbel_r", "laplace", "logistic", "uniform"], ()),
    **dict.fromkeys(["rayleigh", "halfnorm", "halfcauchy", "maxwell"], ()),
    **dict.fromkeys(["chi2", "chi", "gamma", "gennorm", "invgamma", "lognorm", "t", "weibull_min"], (1.7,)),
    **dict.fromkeys(["genpareto", "genextreme", "wrapcauchy", "fisk"], (0.3,)),
    "beta": (1.6, 2.3),
    "f": (3.0, 5.0),
    "pareto": (1.7,),
    "truncnorm": (-0.7, 1.4),
}
DISCRETE = {
    "bernoulli": lambda p: stats.bernoulli(p[0]),
    "binom": lambda p: stats.binom(4, p[0]),
    "betabinom": lambda p: stats.betabinom(4, p[0], p[1]),
    "geom": lambda p: stats.geom(p[0]),
    "nbinom": lambda p: stats.nbinom(p[1], p[0]),
    "poisson": lambda p: stats.poisson(p[1]),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_each_method_in_the_point_and_every_parameter(name, check):
    distribution, shapes = getattr(stats, name), CONTINUOUS[name]
    levels = np.array([0.15, 0.6, 0.93])
    x = distribution.ppf(levels, *shapes, 0.2, 1.3)

    def f(p):
        moved = [(levels if method in ("ppf", "isf") else x) + p[0] / 10 for method in METHODS]
        return np.stack([getattr(distribution, method)(at, *p[1:]) for method, at in zip(METHODS, moved)])

    check(f, [0, *shapes, 0.2, 1.3], order=2 if name in ("gamma", "beta", "t", "truncnorm") else 1)


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_methods_in_their_parameters(name, check):
    def f(p):
        frozen, k = DISCRETE[name](p), np.array([-1, 0, 1, 2.5, 3, 9])
        inside = k[2:3] if name != "bernoulli" else k[1:2]
        return np.concatenate([frozen.pmf(k), frozen.cdf(k), frozen.sf(k), frozen.logpmf(inside), frozen.logsf(inside)])

    check(f, [0.4, 2.3])


@pytest.mark.parametrize(
    "f",
    [
        lambda p: stats.vonmises.logpdf([0.3, -2], p[0], p[1]) + stats.vonmises.pdf([0.3, -2], p[0], p[1]),
        lambda p: stats.poisson.entropy(p[0]),
        lambda p: stats.gamma(p[0], scale=p[1]).entropy(),
        lambda p: stats.gamma(p[0], scale=p[1]).mean() + stats.lognorm.var(p[1]),
        lambda p: stats.norm.interval(0.9, p[0], p[1])[0],
        lambda p: stats.gamma.pdf([-1, 0.5, 2], p[0], scale=p[1]) + stats.uniform.cdf([-1, 1.9, 9], p[0], p[1]),
        lambda p: stats.truncnorm.logpdf([2, 3], (1 - p[0]) / p[1], np.inf, p[0], p[1]),
        lambda p: stats.truncnorm.logcdf(41.0, 39 + p[0], 45 + p[1]),
        lambda p: stats.gennorm.cdf(p[0], 2.0, loc=1.5),
        lambda p: stats.multivariate_normal([p[0], 0, 1], p[1] * np.eye(3)).logpdf(np.tri(3)),
        lambda p: stats.multivariate_normal.logpdf([1.0, 2.0], [0, 0], p),
        lambda p: stats.gaussian_kde(np.array([0.1, 0.7, 2]) ** p[0])([0.3, p[1]]),
        lambda p: stats.gaussian_kde([[0, 1, 3, 2], [1, 0, 2, 5]], p[1], [1, 2, 1, p[0]]).logpdf([[0.5], [1]]),
        lambda p: stats.gaussian_kde([0.1, 0.7, 2]).pdf(p),
        lambda p: stats.pearsonr([1, p[0], 4, 2], [p[1], 2, 1, 5]).statistic,
        lambda p: stats.linregress([1, p[0], 4, 2], [p[1], 2, 1, 5]).slope,
        lambda p: stats.boxcox(np.array([1, 2, 3]) * p[0], p[1]),
    ],
)
def test_other_uses(f, check):
    check(f, [1.5, 0.8])


def test_a_users_own_distribution_is_followed(check):
    class Ramp(stats.rv_continuous):
        def _pdf(self, x, power):
            return (power + 1) * x**power

    ramp = Ramp(a=0, b=1)
    check(lambda p: ramp.pdf([0.3, 0.8, 5], p[0], scale=p[1]), [1.5, 1.2])


def test_bad_parameters_give_nan_as_in_scipy():
    def f(scale):
        return stats.gamma.logpdf([1.0, -1.0, np.nan], 2.0, scale=scale[:, None])

    scale = np.array([2.0, -1.0])
    np.testing.assert_allclose(ad.vjp(f, scale)[0], f(scale))


def test_curvature_at_the_centre_of_a_smooth_density():
    assert ad.hessian(stats.logistic.logpdf)(0.0) == pytest.approx(-0.5)
    assert ad.hessian(stats.cauchy.logpdf)(0.0) == pytest.approx(-2)


def test_a_mass_has_a_slope_at_the_end_of_its_range():
    assert ad.grad(lambda p: stats.binom.pmf(3, 3, p))(1.0) == pytest.approx(3)


def test_densities_compile_once_wherever_the_points_fall():
    x = np.linspace(-1, 3, 9)

    def loss(p):
        terms = stats.gamma.pdf(x, p[0], p[1]) + stats.t.logpdf(x, p[0], p[1]) + stats.lognorm.pdf(x, p[0], p[1])
        return np.sum(terms + stats.norm.logcdf(x, p[1], p[0]) + stats.poisson.logpmf(2, p[0]))

    fast = ad.jit(ad.grad(loss))
    for p in np.array([[2.5, 0.1], [1.5, 1.2], [3.0, -2.2]]):
        np.testing.assert_allclose(fast(p), ad.grad(loss)(p), rtol=1e-9)
    plan = fast.explain(p)
    assert plan.compiled and plan.traces == 1


@pytest.mark.parametrize(
    ("name", "shapes", "methods"),
    [
        ("ncx2", (4.0, 1.5), "logpdf cdf isf"),
        ("nct", (6.0, 0.5), "pdf sf ppf mean"),
        ("ncf", (5.0, 9.0, 0.7), "pdf cdf var"),
        ("rice", (0.8,), "cdf ppf"),
        ("vonmises", (3.0,), "cdf"),
        ("tukeylambda", (0.4,), "logpdf cdf"),
        ("invgauss", (0.6,), "ppf entropy"),
        ("skewnorm", (2.0,), "isf entropy"),
        ("geninvgauss", (2.3, 1.5), "logpdf cdf"),
        ("genhyperbolic", (0.5, 1.5, -0.5), "pdf sf"),
        ("gausshyper", (2.0, 3.0, 1.5, 0.5), "logpdf"),
        ("kappa4", (0.2, 0.1), "logpdf cdf ppf"),
        ("norminvgauss", (1.25, 0.5), "sf"),
        ("zipf", (2.5,), "logpmf"),
        ("skellam", (3.0, 2.0), "pmf cdf"),
    ],
)
def test_methods_that_rest_on_compiled_code(check, name, shapes, methods):
    points = np.array([1, 2]) if name in ("zipf", "skellam") else np.array([0.3, 0.8])
    for method in methods.split():
        at = () if method in ("mean", "var", "entropy") else (points,)
        check(lambda p, method=method, at=at: getattr(getattr(stats, name), method)(*at, *p), shapes, tolerance=1e-5)


def test_a_users_formula_gets_its_parameters_broadcast(check):
    class Looping(stats.rv_continuous):
        def _pdf(self, x, rate):
            return np.array([b * np.exp(-b * a) for a, b in zip(x, rate)])

    law = Looping(a=0)
    check(lambda rate: law.pdf(np.array([0.5, 2.0]), rate), 1.5)


def test_the_normal_probability_of_a_box(check):
    def probability(p):
        cov = np.array([[p[0], p[1]], [p[1], 2.0]])
        return stats.multivariate_normal(p[2:4], cov).cdf([[0.5, p[4]], [np.inf, 0.2]], lower_limit=[-1.0, -np.inf])

    check(probability, [1.5, 0.6, 0.1, -0.3, 0.8], order=2, compiled=True)


def test_an_orthant_in_three_dimensions_has_exact_slopes_and_takes_the_plain_draws():
    def orthant(r, rng):
        cov = np.array([[1, r[0], r[1]], [r[0], 1, r[2]], [r[1], r[2], 1]])
        return stats.multivariate_normal(cov=cov, seed=rng).cdf(np.zeros(3))

    r, ours, plain = np.array([0.5, -0.2, 0.3]), np.random.default_rng(0), np.random.default_rng(0)
    value, gradient = ad.value_and_grad(orthant)(r, ours)
    assert value == pytest.approx(orthant(r, plain), abs=1e-4) and ours.random() == plain.random()
    np.testing.assert_allclose(gradient, 1 / (4 * np.pi * np.sqrt(1 - r * r)), rtol=1e-12)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize(
    ("name", "shapes", "power", "moment"),
    [
        ("gamma", (2.5, 1.5), 1, lambda a, scale: a * scale),
        ("standard_gamma", (0.3,), 1, lambda a: a),
        ("beta", (2.0, 0.7), 1, lambda a, b: a / (a + b)),
        ("chisquare", (3.0,), 1, lambda df: df),
        ("standard_t", (12.0,), 2, lambda df: df / (df - 2)),
        ("weibull", (0.8,), 1, lambda a: special.gamma(1 + 1 / a)),
        ("power", (2.0,), 1, lambda a: a / (a + 1)),
        ("pareto", (6.0,), 1, lambda a: 1 / (a - 1)),
    ],
)
def test_draws_are_the_plain_ones_and_give_the_slope_of_a_moment(make, name, shapes, power, moment):
    def estimate(p, rng):
        return np.mean(getattr(rng, name)(*p, size=8000) ** power)

    p, ours, plain = np.array(shapes), make(0), make(0)
    value, gradient = ad.value_and_grad(estimate)(p, ours)
    assert value == pytest.approx(estimate(p, plain), rel=1e-12) and ours.random() == plain.random()
    np.testing.assert_allclose(gradient, ad.grad(lambda p: moment(*p))(p), rtol=0.15)


def test_dirichlet_draws_give_the_slope_of_their_mean():
    def first(alpha):
        return np.random.default_rng(0).dirichlet(alpha, 8000)[:, 0].mean()

    value, gradient = ad.value_and_grad(first)(np.array([1.0, 2.0, 0.5]))
    assert value == pytest.approx(first(np.array([1.0, 2.0, 0.5])), rel=1e-12)
    np.testing.assert_allclose(gradient, np.array([2.5, -1, -1]) / 3.5**2, rtol=0.05)
