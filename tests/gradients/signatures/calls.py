"""The calls from which variations start: those of each entry's sample, and some of functions that have no sample."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
from scipy import fftpack, interpolate, linalg, ndimage, signal, special, stats
from scipy.spatial import distance

import gradients
from gradients.sampling import Draw
from gradients.traced import map_nested


class Varied:
    """An argument that is differentiated: an array or a number."""

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"<{np.result_type(self.value)}{list(np.shape(self.value))}>"


class Call(NamedTuple):
    function: Any
    args: tuple
    kwargs: dict
    change: str = ""

    def __str__(self):
        shown = [*map(repr, self.args), *[f"{name}={x!r}" for name, x in self.kwargs.items()]]
        return f"[{self.change}] ({' '.join(', '.join(shown).split())[:200]})"


def leaves(x):
    found = []
    map_nested(found.append, x)
    return found


def _recorded(function, sample, seed, given=None):
    calls = []

    def spy(*args, **kwargs):
        calls.append(map_nested(lambda x: x.copy("K") if type(x) is np.ndarray else x, (args, kwargs)))
        return function(*args, **kwargs)

    draw = Draw(seed, np.float64, given)
    sample(spy, draw)
    return calls, draw.drawn


def sampled(function, sample, seed):
    """The calls that `sample` makes. What moves when its draws move is `Varied`."""
    calls, drawn = _recorded(function, sample, seed)
    moved = iter(leaves(_recorded(function, sample, seed, [x * 1.001 for x in drawn])[0]))

    def marked(x):
        other = next(moved)
        is_float = isinstance(x, (np.ndarray, np.floating)) and x.dtype.kind in "fc"
        return Varied(x) if is_float and not np.array_equal(x, other, equal_nan=True) else x

    return [Call(function, *call) for call in map_nested(marked, calls)]


def _then(make, use):
    """A function with the signature and the docs of `make`, which gives what `use` gets out of its object."""

    @functools.wraps(make, updated=())
    def function(*args, **kwargs):
        return use(make(*args, **kwargs))

    function.__signature__ = inspect.signature(make)
    return function


def _method(kind, name):
    """As `_then`, with the signature of a method, whose `self` is given as the arguments to build it from."""

    @functools.wraps(getattr(kind, name))
    def function(self, *args, **kwargs):
        return getattr(kind(*self), name)(*args, **kwargs)

    return function


def _curve(draw):
    return np.cumsum(draw.array(7, 0.5, 1)), draw.array(7)


def _grid(draw):
    return np.cumsum(draw.array(5, 0.9, 1.1)), np.arange(6.0), draw.array((5, 6))


def _knots(draw):
    return np.concatenate([np.zeros(4), 2 + draw.array(1, 0, 1), np.full(4, 7.0)])


_POINTS = np.array([0.1, 1.3, 2.6, 3.4, 9.0])
_PAIRS = np.array([[1.5, 0.4], [3.2, 4.1]])


def _without_samples():
    found = {}

    def add(function, arguments, name=None):
        found[name or f"{function.__module__}.{function.__qualname__}"] = function, lambda f, draw: f(*arguments(draw))

    def add_curve(make, arguments):
        add(_then(make, lambda curve: curve(_POINTS)), arguments)

    for name in [
        "argmax",
        "argmin",
        "nanargmax",
        "nanargmin",
        "argsort",
        "any",
        "all",
        "count_nonzero",
        "nonzero",
        "argwhere",
        "isposinf",
    ]:
        add(getattr(np, name), lambda draw: [draw.array((3, 4))])
    for function in (np.isclose, np.allclose, np.isin, np.array_equal):
        add(function, lambda draw: [draw.array(4), draw.array(4)])
    add(np.argpartition, lambda draw: [draw.array((3, 4)), 1])
    add(np.linalg.matrix_rank, lambda draw: [draw.array((3, 4))])
    add(np.searchsorted, _curve)
    add(np.digitize, lambda draw: _curve(draw)[::-1])

    for name in [
        "CubicSpline",
        "PchipInterpolator",
        "Akima1DInterpolator",
        "make_interp_spline",
        "InterpolatedUnivariateSpline",
        "make_smoothing_spline",
        "KroghInterpolator",
    ]:
        add_curve(getattr(interpolate, name), _curve)
    add(_then(interpolate.interp1d, lambda curve: curve(_POINTS[1:-1])), _curve)
    add_curve(interpolate.CubicHermiteSpline, lambda draw: [*_curve(draw), draw.array(7)])
    add_curve(interpolate.make_lsq_spline, lambda draw: [*_curve(draw), _knots(draw)])
    add_curve(interpolate.BSpline, lambda draw: [_knots(draw), draw.array(5), 3])
    for kind in (interpolate.PPoly, interpolate.BPoly):
        add_curve(kind, lambda draw: [draw.array((3, 6)), _curve(draw)[0]])
    add(_then(interpolate.splrep, lambda tck: interpolate.splev(_POINTS, tck)), _curve)
    add(interpolate.splev, lambda draw: [draw.array(4, -1, 8), (_knots(draw), draw.array(9), 3)])
    add(interpolate.splint, lambda draw: [draw.array((), 0, 1)[()], 5.0, (_knots(draw), draw.array(9), 3)])
    add(_then(interpolate.RectBivariateSpline, lambda surface: surface.ev(*_PAIRS.T)), _grid)
    add(
        _then(interpolate.RegularGridInterpolator, lambda table: table(_PAIRS)),
        lambda draw: [(grid := _grid(draw))[:2], grid[2]],
    )
    add(_then(interpolate.RBFInterpolator, lambda rbf: rbf(_PAIRS)), lambda draw: [draw.array((7, 2)), draw.array(7)])
    for kind, arguments in (
        (interpolate.CubicSpline, _curve),
        (interpolate.InterpolatedUnivariateSpline, _curve),
        (interpolate.BSpline, lambda draw: (_knots(draw), draw.array(5), 3)),
    ):
        name, area = f"scipy.interpolate.{kind.__name__}", "integrate" if hasattr(kind, "integrate") else "integral"
        add(_method(kind, "__call__"), lambda draw, a=arguments: [a(draw), draw.array(4, 0, 8)], f"{name}.__call__")
        add(_method(kind, area), lambda draw, a=arguments: [a(draw), 1.2, draw.array((), 2, 3)[()]], f"{name}.{area}")
    add(
        _method(interpolate.RectBivariateSpline, "__call__"),
        lambda draw: [_grid(draw), np.cumsum(draw.array(3, 0.5, 2)), np.cumsum(draw.array(3, 0.5, 2))],
        "scipy.interpolate.RectBivariateSpline.__call__",
    )

    add(_then(stats.gaussian_kde, lambda kde: (kde(_POINTS), kde.logpdf(_POINTS))), lambda draw: [draw.array(6)])
    for function in (stats.describe, stats.rankdata, stats.tmean, stats.tvar, stats.circstd, fftpack.fftshift):
        add(function, lambda draw: [draw.array((4, 3))])
    for function in (stats.pearsonr, stats.linregress, stats.ttest_ind, signal.deconvolve):
        add(function, lambda draw: [draw.array(6), draw.array(6)])
    for function in (ndimage.grey_opening, ndimage.white_tophat, ndimage.morphological_gradient):
        add(function, lambda draw: [draw.array((4, 5)), 3])
    add(signal.wiener, lambda draw: [draw.array((4, 5))])
    add(linalg.null_space, lambda draw: [draw.array((2, 3))])
    add(special.perm, lambda draw: [draw.array(3, 4, 6), draw.array(3, 1, 2)])
    for metric in [
        "minkowski",
        "seuclidean",
        "mahalanobis",
        "chebyshev",
        "cosine",
        "correlation",
        "canberra",
        "cityblock",
    ]:
        add(distance.pdist, lambda draw, metric=metric: [draw.array((5, 3)), metric], f"pdist {metric}")
    return found


SAMPLES = {
    name: (entry.function, entry.sample)
    for name, entry in gradients.table().items()
    # A solver, which is `always` called, is held to its tolerance in `tests/solvers`.
    if entry.sample and not entry.always and entry.kind != "registered" and name.startswith(("numpy", "scipy"))
} | _without_samples()
