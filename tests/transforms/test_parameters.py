import functools
import warnings
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad


@dataclass(frozen=True)
class Record:
    a: float
    b: np.ndarray
    n: int = 2
    name: str = "fit"
    activation: object = np.tanh
    sizes: tuple[int, ...] = (1, 2)
    rng: np.random.Generator = field(default_factory=np.random.default_rng)


class Plain:
    def __init__(self, a, b, n: int = 2):
        self.a, self.b, self.n, self.name, self.verbose = a, b, n, "fit", False


class Slotted:
    __slots__ = ("a", "b", "n", "name")
    n: int

    def __init__(self, a, b):
        self.a, self.b, self.n, self.name = a, b, 2, "fit"


def namespace(a, b):
    return SimpleNamespace(a=a, b=b, name="fit", activation=np.tanh)


def loss(p):
    total = 0.0
    for _ in range(getattr(p, "n", 2)):
        total += p.a**2 * np.sum(p.b**3) / 2
    return total


def flat_loss(v):
    return loss(namespace(v[0], v[1:]))


V = np.array([1.5, 1.0, 2.0])
KINDS = pytest.mark.parametrize("kind", [Record, Plain, Slotted, namespace])


def make(kind, v=V):
    return kind(float(v[0]), v[1:].copy())


def flat(tree):
    return ad.tree.ravel(tree)[0]


def compiled(f):
    def call(*args):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ad.NotCompiledWarning)
            return fast(*args)

    fast = ad.jit(f)
    return call


@KINDS
@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_the_gradient_is_an_object_of_the_same_kind_and_follows_its_values(kind, wrap):
    slope, p = wrap(ad.grad(loss)), make(kind)
    for v in (V, V + 1):
        object.__setattr__(p, "a", float(v[0]))
        p.b[:] = v[1:]
        for found in (slope(p), slope(make(kind, v))):
            assert type(found) is type(p) and found.name == "fit" and type(getattr(found, "n", 2)) is int
            assert_allclose(flat(found), ad.grad(flat_loss)(v))
    assert type(p.b) is np.ndarray


@KINDS
def test_every_transform_takes_objects(kind):
    p, v, hessian = make(kind), make(kind, np.array([1.0, -1.0, 0.5])), ad.hessian(flat_loss)(V)
    assert_allclose(flat(ad.hvp(loss)(p, v)), hessian @ flat(v))
    assert_allclose(ad.jvp(loss, (p,), (v,))[1], ad.grad(flat_loss)(V) @ flat(v))
    assert_allclose(flat(ad.vjp(ad.grad(loss), p)[1](v)), hessian @ flat(v))
    assert_allclose(ad.hessian(loss)(p).b.b, hessian[1:, 1:])
    assert_allclose(ad.jacobian(lambda p: p.a * p.b)(p).b, 1.5 * np.eye(2))
    assert_allclose(ad.vmap(ad.grad(lambda p, x: x * loss(p)), (None, 0))(p, np.arange(3.0)).a, [0, 27, 54])
    assert not flat(ad.grad(lambda p: loss(ad.stop_gradient(p)))(p)).any()
    assert ad.check_gradient(loss, p)
    total = ad.data_parallel(ad.grad(lambda p, x: x * loss(p)), ad.ParallelDevice(2), [1.0, 2.0], compile=False)(p)
    assert_allclose(flat(total), 3 * ad.grad(flat_loss)(V))
    assert getattr(total, "n", 2) == 2
    with ad.Tape() as tape:
        watched = tape.watch(p)
        y = loss(watched)
    assert_allclose(flat(tape.gradient(y, watched)), ad.grad(flat_loss)(V))


def test_vmap_maps_over_an_object_and_hands_any_other_on_as_it_is():
    batch, other = Plain(np.array([1.5, 1.0]), np.array([[1.0, 2.0], [1.0, 1.0]])), Plain(0.0, V)
    assert list(ad.vmap(lambda p, q: loss(p) * (q is other), (0, None))(batch, other)) == [20.25, 2]


def test_auxiliary_objects_come_back_as_themselves():
    note = Plain(1.0, V)
    assert ad.grad(lambda x: (x * x, note), has_aux=True)(1.0)[1] is note


class Tangled:
    def __init__(self):
        self.w, self.first = 3.0, SimpleNamespace(k=2.0)
        self.second, self.first.owner = self.first, self
        self.method, self.closure = self.square, lambda: self.w**3
        self.partial = functools.partial(Tangled.square, self)

    def square(self):
        return self.w**2

    @functools.cached_property
    def fourth(self):
        return self.w**4


@pytest.mark.parametrize("wrap", [lambda f: f, ad.jit])
def test_every_way_back_to_an_object_leads_to_its_parameters(wrap):
    def f(m):
        return m.method() + m.closure() + m.partial() + m.fourth + m.first.owner.w + m.first.k * m.second.k

    model = Tangled()
    assert f(model) == 133
    found = wrap(ad.grad(f))(model)
    assert (found.w, found.first.k) == (6 + 27 + 6 + 108 + 1, 4) and found.second is found.first


def test_one_object_given_twice_has_two_gradients():
    p = Plain(2.0, V)
    assert [g.a for g in ad.grad(lambda p, q: p.a * q.a**2, (0, 1))(p, p)] == [4, 8]


def test_a_named_tuple_declares_its_integers_too():
    class Named(NamedTuple):
        a: float
        b: np.ndarray
        n: int = 2

    found = ad.grad(loss)(make(Named))
    assert (found.a, type(found.n)) == (27, int) and ad.hvp(loss)(make(Named), found).n == 2


def test_a_declaration_does_not_freeze_a_fraction():
    assert ad.grad(lambda p: p.n**2)(Plain(1.0, V, 2.5)).n == 5


@pytest.mark.parametrize("thing", ["text", np.tanh, SimpleNamespace(name="a"), {"a": scipy.sparse.eye_array(2)}])
def test_what_has_no_numbers_to_differentiate_is_refused(thing):
    for call in (lambda: ad.grad(lambda p: 1.0)(thing), lambda: ad.grad(lambda x, p: x, (0, 1))(1.0, thing)):
        with pytest.raises(ad.Error, match="not a number|no numbers"):
            call()


def test_an_undeclared_integer_that_counts_is_explained():
    with pytest.raises(TypeError) as caught:
        ad.grad(loss)(SimpleNamespace(a=1.0, b=V, n=2))
    assert "['n']" in caught.value.__notes__[0] and "int" in caught.value.__notes__[0]


def test_map_and_ravel():
    tree = {"p": make(Record), "z": np.complex64([1 + 2j]), "k": [3, None, "text"], "m": np.ones((2, 2), np.float32)}
    vector, unravel = ad.tree.ravel(tree)
    assert vector.tolist() == [1.5, 1, 2, 1, 2, 3, 1, 1, 1, 1]
    back, doubled = unravel(2 * vector), ad.tree.map(lambda x, y: x + y, tree, dict(reversed(tree.items())))
    assert (back["z"].dtype, back["m"].dtype, back["k"], back["p"].n) == (
        np.complex64,
        np.float32,
        [6, None, "text"],
        2,
    )
    assert_array_equal(flat(back), flat(doubled))
    assert not np.shares_memory(unravel(vector)["p"].b, vector)
    for misuse in (lambda: unravel(vector[1:]), lambda: ad.tree.map(np.add, tree, {"p": 1})):
        with pytest.raises(ad.Error):
            misuse()


@KINDS
@pytest.mark.parametrize("wrap", [lambda f: f, compiled])
def test_scipy_fits_an_object_through_its_vector(kind, wrap):
    start, unravel = ad.tree.ravel(make(kind))
    objective = wrap(ad.value_and_grad(lambda v: (unravel(v).a - 3) ** 2 + np.sum((unravel(v).b + 1) ** 2)))
    assert_allclose(flat(unravel(scipy.optimize.minimize(objective, start, jac=True).x)), [3, -1, -1], atol=1e-6)


@KINDS
def test_a_whole_step_of_descent_compiles(kind):
    step, p, v = compiled(lambda p: ad.tree.map(lambda x, g: x - 0.01 * g, p, ad.grad(loss)(p))), make(kind), V
    for _ in range(3):
        p, v = step(p), v - 0.01 * ad.grad(flat_loss)(v)
    assert_allclose(flat(p), v)


def labelled(name):
    pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")
    array = xr.DataArray(V[1:], coords={"k": ["u", "v"]})
    return {
        "Series": (pd.Series(V, ["a", "u", "v"], name="p"), lambda p: p["a"] ** 2 * (p[["u", "v"]] ** 3).sum()),
        "DataFrame": (pd.DataFrame([V], ["row"], ["a", "u", "v"]), lambda p: (p.a**2 * (p.u**3 + p.v**3)).sum()),
        "DataArray": (xr.DataArray(V, coords={"k": ["a", "u", "v"]}), lambda p: p.sel(k="a") ** 2 * (p[1:] ** 3).sum()),
        "Dataset": (xr.Dataset({"a": 1.5, "b": array, "note": "text"}), lambda p: p.a**2 * (p.b**3).sum("k")),
    }[name]


@pytest.mark.filterwarnings("ignore::autodiff.NotCompiledWarning")
@pytest.mark.parametrize("name", ["Series", "DataFrame", "DataArray", "Dataset"])
def test_labelled_arrays_keep_their_labels(name):
    p, f = labelled(name)
    vector, unravel = ad.tree.ravel(p)
    fast = ad.jit(ad.grad(f))
    for v in (vector, vector + 1):
        expected = unravel(ad.grad(flat_loss)(v))
        assert (
            type(expected) is type(p) and ad.grad(f)(unravel(v)).equals(expected) and fast(unravel(v)).equals(expected)
        )
    assert_allclose(flat(ad.hvp(f)(p, p)), ad.hessian(flat_loss)(V) @ V)
    assert_allclose(ad.jvp(f, (p,), (p,))[1], ad.grad(flat_loss)(V) @ V)
    assert_allclose(ad.grad(lambda v: f(unravel(v)))(vector), ad.grad(flat_loss)(V))
    assert_allclose(flat(ad.tree.map(lambda x, y: x + y, {"p": p}, {"p": p})), 2 * V)
    assert ad.check_gradient(f, p)


def test_a_tangent_with_other_labels_is_refused():
    p, f = labelled("Series")
    with pytest.raises(ad.Error, match="other labels"):
        ad.jvp(f, (p,), (p[::-1],))
    assert_allclose(ad.hessian(f)(p), ad.hessian(flat_loss)(V))
