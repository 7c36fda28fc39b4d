"""Models that are built once: a loss writes into their arrays and attributes, and leaves plain values there."""

import copy
import dataclasses
import json
import operator
import pickle
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import autodiff as ad

POINT = np.array([0.63, 1.27, 0.38])


@pytest.mark.parametrize(
    "write",
    [
        lambda a, x: operator.setitem(a, 0, x[0]),
        lambda a, x: operator.setitem(a[1:], slice(None), [x[0], 1.0]),
        lambda a, x: operator.iadd(a, x),
        lambda a, x: np.multiply(x, 2, out=a),
        lambda a, x: np.multiply(x, a, a),
        lambda a, x: np.add.at(a, [0, 0], x[1:]),
        lambda a, x: np.copyto(a, x),
        lambda a, x: a.fill(x[0]),
        lambda a, x: setattr(a, "real", x),
        lambda a, x: operator.setitem(a.flat, 0, x[0]),
        lambda a, x: operator.setitem(np.asarray(a), 0, x[0]),
    ],
)
def test_an_old_array_takes_differentiated_values(agrees, write):
    old = np.zeros(3)

    def f(x):
        old[:] = 2
        write(old, x)
        return np.sum(old**2)

    agrees(f)
    f(POINT)
    expected = old.copy()
    ad.grad(f)(POINT)
    assert np.array_equal(old, expected)


@pytest.mark.parametrize(
    "read",
    [
        lambda a, x: a[1] * x[0] + a.sum() + (a @ a) + (-a)[0] + abs(a)[1] + (x * a)[1] + (a * x)[2],
        lambda a, x: sum(a) + max(a) + list(a)[1] + sorted(a)[0] + next(iter(a)) + a.tolist()[2] + a.item(0),
        lambda a, x: np.array([a, a]).sum() + np.concatenate([a, [1.0]]).sum() + np.ones(3).dot(a) + a.flat[1],
        lambda a, x: copy.copy(a)[0] + copy.deepcopy({"a": a})["a"][1] + a.copy()[2] + a.astype(complex).real[0],
        lambda a, x: sum(u * v for u, v in zip(a, a)) + [*a][0] + a[a > 0.5].sum() + a[[0, 2]].sum(),
        lambda a, x: x[0] * (a[0] in a) * bool(a[:1]) * ("nan" not in f"{a} {a!r}" + str(a) + "%s" % a),  # noqa: UP031
        lambda a, x: ad.grad(lambda y: np.sum(y**3))(a)[0] + np.linalg.norm(a) + np.ma.array(a, mask=[0, 1, 0]).sum(),
    ],
)
def test_every_read_sees_the_write(agrees, read):
    old = np.zeros(3)
    agrees(lambda x: (operator.setitem(old, ..., x * x), read(old, x))[1])


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a[1:, ::-2],
        lambda a: a[2],
        lambda a: a[1, 1, ...],
        lambda a: a.T,
        lambda a: a.T[1:3, None],
        lambda a: a.ravel("K")[2:8].reshape(3, 2),
        lambda a: a.ravel("K")[1::5],
        lambda a: a.ravel("K").view(complex),
        lambda a: as_strided(a, (2, 3), (40, 8)),
    ],
)
def test_views_that_are_older_than_the_call_stay_views(agrees, compiles, order, view):
    whole = np.zeros((3, 4), order=order)
    part, diagonal = view(whole), whole.diagonal()

    def f(x):
        whole[...] = np.arange(12.0).reshape(3, 4)
        part[...] = part * x[0] + x[1]
        whole[1] *= x[2]
        return np.sum(np.abs(part) ** 2) + np.sum(np.sin(whole) * np.arange(4)) + diagonal @ x

    agrees(f)
    if part.dtype == whole.dtype:
        compiles(f)


def test_a_loop_over_an_array_sees_its_own_writes(agrees):
    old = np.zeros(4)

    def f(x):
        old[:] = 1
        for at, level in enumerate(old[:3]):
            old[at + 1] = level * x[at]
        return old.sum()

    agrees(f)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


Pair = namedtuple("Pair", "first second")
LAST = None


class Model:
    def __init__(self):
        self.state, self.history, self.settings = np.ones(3), [], {"nested": {}}
        self.recent, self.ordered, self.cache = deque(maxlen=2), OrderedDict(), None

    def run(self, x):
        global LAST
        if self.cache is None:
            self.cache = np.arange(3.0)
        self.state *= 0
        self.state += x * self.cache
        self.rate, self.scaled = x[0], x * 2
        self.tail, self.masked = self.scaled[1:], np.ma.array(x, mask=[0, 1, 0])
        self.history.append((x[1], [x * 3]))
        self.settings["nested"]["gain"] = self.ordered["gain"] = LAST = x[2]
        self.settings.update(other=Pair(x[0], SimpleNamespace(inner=Frozen(x + 1))))
        self.recent.append(x[0])
        return np.sum(self.state**2)


@pytest.mark.parametrize(
    "transform",
    [ad.grad, ad.jacobian, ad.hessian, lambda f: lambda x: ad.vjp(f, x), lambda f: lambda x: ad.jvp(f, (x,), (x,))],
)
def test_a_model_is_left_as_a_plain_call_leaves_it(transform):
    plain, model = Model(), Model()
    state = model.state
    plain.run(POINT.copy())
    transform(model.run)(POINT)
    assert repr(vars(model)) == repr(vars(plain))
    assert b"autodiff" not in pickle.dumps(model) and type(LAST) is np.float64
    assert model.state is state and np.shares_memory(model.tail, model.scaled)


def test_a_model_is_left_plain_after_an_exception():
    model = Model()
    with pytest.raises(ZeroDivisionError):
        ad.grad(lambda x: model.run(x) + 1 / 0)(POINT)
    assert type(model.rate) is np.float64 and np.array_equal(model.state, POINT * [0, 1, 2])


def test_second_derivatives_pass_through_an_old_array():
    assert np.allclose(ad.hessian(Model().run)(POINT), np.diag([0, 2, 8]))
    assert np.allclose(ad.jacobian(ad.grad(Model().run))(POINT), np.diag([0, 2, 8]))


@pytest.mark.parametrize("access", [lambda raw: raw[0], lambda raw: raw.__setitem__(1, 5.0) or 1.0])
def test_an_access_that_is_not_followed_is_refused(access):
    old = np.zeros(3)
    raw = np.ctypeslib.as_ctypes(old)
    with pytest.raises(ad.LostGradientError, match="cannot be followed"):
        ad.grad(lambda x: (operator.setitem(old, ..., x), access(raw) * x[0])[1])(POINT)
    assert old[0] == POINT[0]


def test_a_batch_leaves_its_last_example():
    model, batch = Model(), np.stack([2 * POINT, POINT])
    assert np.allclose(ad.vmap(ad.grad(model.run))(batch), batch * [0, 2, 8])
    assert np.array_equal(model.state, POINT * [0, 1, 2])


def test_a_plan_guards_the_files_that_were_read(tmp_path):
    def f(x):
        with open(tmp_path / "settings.json") as file, np.load(tmp_path / "data.npz") as data:
            return json.load(file)["gain"] * data["weights"] @ x * (tmp_path / "data.npz").exists()

    fast = ad.jit(ad.grad(f))
    for gain, weights in ((2.0, POINT), (3.0, POINT), (3.0, 2 * POINT)):
        (tmp_path / "settings.json").write_text(json.dumps({"gain": gain}))
        np.savez(tmp_path / "data.npz", weights=weights)
        assert np.allclose(fast(POINT), gain * weights) and fast.explain(POINT).compiled


def test_a_function_that_silences_numpy_for_a_while_compiles(compiles):
    def f(x):
        old = np.seterr(invalid="ignore")
        total = np.sum(np.sqrt(x))
        np.seterr(**old)
        return total

    compiles(f)
