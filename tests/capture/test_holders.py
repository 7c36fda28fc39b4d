"""Other libraries' arrays keep their own arithmetic. The plain call says what that is."""

import importlib
import warnings
from functools import cache

import numpy as np
import pytest

import autodiff as ad
import gradients
from autodiff import capture
from gradients.sampling import Draw
from gradients.traced import map_nested


class Tagged(np.ndarray):
    """A library's own subclass. Its tag is passed on to results, and weighs them in the end."""

    def __new__(cls, values, tag=1.0):
        self = np.asarray(values).view(cls)
        self.tag = tag
        return self

    def __array_finalize__(self, parent):
        self.tag = getattr(parent, "tag", 1.0)

    def __getitem__(self, key):
        return super().__getitem__(key)


def library(name):
    pytest.importorskip(name.partition(".")[0])
    return importlib.import_module(name)


@cache
def units():
    return library("pint").UnitRegistry()


def with_gap(x):
    return x + np.where(np.arange(x.size).reshape(x.shape) == 1, np.nan, 0)


def frame(x):
    pd = library("pandas")
    return (pd.Series if x.ndim == 1 else pd.DataFrame)(x, index=np.arange(len(x))[::-1])


HOLDERS = {
    "subclass": lambda x: Tagged(x, 3.0),
    "masked": lambda x: np.ma.array(x, mask=np.arange(x.size).reshape(x.shape) == 1),
    "matrix": np.asmatrix,
    "astropy": lambda x: x * library("astropy.units").percent * 100,
    "pint": lambda x: units().Quantity(100 * x, "percent"),
    "xarray": lambda x: library("xarray").DataArray(x),
    "xarray with a gap": lambda x: library("xarray").DataArray(with_gap(x)),
    "pandas": frame,
    "pandas with a gap": lambda x: frame(with_gap(x)),
}
ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample and entry.kind != "registered"}
UNDEFINED = {
    ("matrix", "scipy.linalg.circulant"),  # The plain call reads past the end of the array.
    ("matrix", "scipy.linalg.eigh_tridiagonal"),  # A batch of diagonals, with one row beside it for all.
    ("masked", "numpy.poly"),  # The masked root turns into NaN.
    # In percent the point lies 36 deviations out, where the plain value is rounding error.
    *[
        (unit, f"scipy.stats.multivariate_normal_gen.{name}")
        for unit in ("astropy", "pint")
        for name in ("cdf", "logcdf")
    ],
}


def numbers_in(y):
    """The entries of a result, such that its class, mask, tag and units count too."""
    if not (hasattr(y, "__array__") or isinstance(y, float)):
        return y
    if hasattr(y, "magnitude") or hasattr(y, "unit"):
        return y.magnitude * len(f"{y.units}..") if hasattr(y, "magnitude") else y.value * len(f"{y.unit}..")
    entries = y.filled(7) if isinstance(y, np.ma.MaskedArray) else np.asarray(y)
    return (
        entries * getattr(y, "tag", 1.0 if isinstance(y, (np.ndarray, np.generic, float)) else 2.0)
        if entries.dtype.kind in "fc"
        else entries
    )


def on_holder(function, hold, args, kwargs):
    """Call `function` with its first array of floats in a holder."""
    at = next(at for at, x in enumerate(args) if isinstance(x, np.ndarray) and x.ndim and x.dtype.kind in "fc")
    result = function(*args[:at], hold(args[at].copy()), *args[at + 1 :], **kwargs)
    return type(result)._make(map(numbers_in, result)) if hasattr(result, "_make") else numbers_within(result)


def numbers_within(y):
    return type(y)([numbers_within(part) for part in y]) if type(y) in (list, tuple) else numbers_in(y)


def outcome(entry, hold):
    """ "right" or "refused", or None if the plain call fails, is random or is not smooth. A wrong result raises."""

    def f(*arrays, run=lambda function, *args: function(*args)):
        results = []
        call = lambda *args, **kwargs: run(on_holder, entry.function, hold, args, kwargs)  # noqa: E731
        map_nested(results.append, entry.sample(call, Draw(0, float, [x.copy() for x in arrays])))
        results = [capture.entries_of(x) for x in results]
        flat = np.concatenate([np.ravel(x) for x in results if hasattr(x, "dtype") and x.dtype.kind in "fc"])
        return np.where(np.isfinite(flat), flat, 11)

    entry.sample(entry.function, draw := Draw(0, float))
    rng, point = np.random.default_rng(0), draw.drawn
    direction = [rng.normal(size=x.shape) for x in point]
    try:
        plain, *nearby = [f(*[x + t * v for x, v in zip(point, direction)]) for t in (0, 1e-5, -1e-5)]
        slope, bend = (nearby[0] - nearby[1]) / 2e-5, (nearby[0] + nearby[1] - 2 * plain) / 1e-5
    except Exception:
        return None
    scale = np.max(np.abs(slope), initial=0) + np.max(np.abs(plain), initial=0)
    if np.any(np.abs(bend) > 3e-3 * scale) or not np.array_equal(plain, f(*point)):
        return None
    try:
        value, pullback = ad.vjp(lambda *arrays: f(*arrays, run=capture.call), *point)
        pulled = (
            pullback(weights := rng.normal(size=plain.shape).astype(value.dtype))
            if value.shape == plain.shape
            else None
        )
    except ad.Error:
        return "refused"
    np.testing.assert_allclose(value, plain, rtol=1e-7, atol=1e-9 * scale)
    found = sum(np.vdot(g, v).real for g, v in zip(pulled, direction))
    assert found == pytest.approx(np.vdot(weights, slope).real, abs=1e-5 * scale * np.abs(weights).sum())
    return "right"


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_entry_of_the_table_on_a_holder(holder):
    HOLDERS[holder](np.ones(2))
    outcomes = {}
    with warnings.catch_warnings(action="ignore"):
        for name, entry in ENTRIES.items():
            if "gap" in holder and not name.startswith(("numpy", "scipy.stats", "scipy.integrate")):
                continue  # The others take no NaN.
            if (holder, name) in UNDEFINED:
                continue
            try:
                outcomes[name] = outcome(entry, HOLDERS[holder])
            except Exception as error:
                outcomes[name] = " ".join(f"{type(error).__name__}: {error}".split())[:150]
    assert {name: x for name, x in outcomes.items() if x not in (None, "right", "refused")} == {}
    found = list(outcomes.values())
    assert found.count("right") > max(100, 9 * found.count("refused"))


DATA = np.array([1.0, 2.0, 4.0])


def weighed(y):
    return np.sum(numbers_in(y))


@pytest.mark.parametrize("holder", [name for name in HOLDERS if "gap" not in name])
@pytest.mark.parametrize(
    "use",
    [
        lambda old, x: weighed(np.multiply(old, x) + x[0] * old),
        lambda old, x: weighed(np.exp(np.multiply(old, x[1] / 4)).sum()),
        lambda old, x: weighed((old - x[0] * old).std()) + weighed(np.mean(abs(-old * x[1]))),
    ],
)
def test_a_holder_from_outside_on_the_tape_and_compiled(agrees, compiles, holder, use):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the matrix subclass|The unit of the quantity")
        old = HOLDERS[holder](DATA.copy())
        agrees(lambda x: use(old, x))
        compiles(lambda x: use(old, x))


def test_a_plan_sees_a_change_of_entries_masks_and_attributes(tmp_path):
    masked, tagged = np.ma.array(DATA.copy(), mask=[0, 1, 0]), Tagged(DATA.copy(), 2.0)
    mapped = np.memmap(tmp_path / "data", float, "w+", shape=3)

    def f(x):
        return (masked * x).sum() + (tagged * x)[1:].tag * x + mapped[1] * x

    fast = ad.jit(ad.grad(f))
    assert fast(1.0) == 7
    masked[0], masked.mask[1], tagged.tag, mapped[1] = 10, False, 3.0, 100
    assert fast(1.0) == 119 and fast.explain(1.0).compiled


def test_an_outer_labelled_mask_is_guarded():
    mask = library("xarray").DataArray([True, False, True])
    fast = ad.jit(lambda x: x[mask].sum())
    assert fast(DATA) == 5
    mask[0] = False
    assert fast(DATA) == 4


@pytest.mark.parametrize("holder", ["subclass", "masked", "astropy", "xarray", "pint"])
def test_an_old_holder_is_written_to(agrees, holder):
    old = HOLDERS[holder](DATA.copy())
    unit = HOLDERS[holder](np.ones(3))[0] if holder in ("astropy", "pint") else 1

    def f(x):
        old[2] = x[0] * x[1] * unit
        return weighed((old * old).sum())

    agrees(f)
    ad.grad(f)(DATA)
    assert type(capture.entries_of(old)) is np.ndarray and np.isfinite(capture.entries_of(old)).all()


def test_a_sparse_matrix_gives_its_sums_as_a_vector(agrees):
    agrees(lambda x: library("scipy.sparse").csr_matrix(np.outer(x, x)).sum(axis=1).A1 @ DATA)


class Pair(np.ndarray):
    def __new__(cls, values):
        return super().__new__(cls, values.shape, float, values)

    def gap(self):
        return self[1] - self[0]


def test_a_subclass_is_made_on_a_buffer(agrees):
    agrees(lambda x: Pair(x[:2] ** 2).gap() + Pair(np.ones(2)).gap())


def test_a_ufunc_calls_the_method_of_an_object(agrees):
    agrees(lambda x: np.conj(library("scipy.sparse").csr_matrix(np.outer(x, x) * 1j)).toarray().imag.sum())


def test_a_solution_takes_the_class_of_its_right_hand_side():
    def f(b):
        solution = np.linalg.solve(2 * np.eye(2), Tagged(b, 3.0))
        return solution.tag * np.asarray(solution).sum()

    np.testing.assert_allclose(ad.grad(f)(np.ones(2)), [1.5, 1.5])
