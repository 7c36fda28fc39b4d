import pickle
import threading

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad
import gradients
from autodiff.parallel import ParallelDevice
from gradients.base.arithmetic import multiply


@pytest.fixture
def device():
    return ParallelDevice(2)


def values(device, packed):
    return [np.asarray(x).tolist() for x in device.unpack(packed)]


def test_pack_and_unpack_keep_order_and_containers(device):
    assert device.unpack(device.pack([1.0, 2.0])) == [1, 2]
    packed = device.pack([{"a": 1.0, "b": [np.ones(2), 3]}, {"b": [np.zeros(2), 4], "a": 2.0}])
    assert values(device, packed["a"]) == [1, 2] and values(device, packed["b"][0]) == [[1, 1], [0, 0]]
    assert [(part["a"], part["b"][1]) for part in device.unpack(packed)] == [(1, 3), (2, 4)]


def test_pack_and_unpack_copy(device):
    x = np.ones(2)
    packed = device.pack([x, x])
    x[0] = 5
    device.unpack(packed)[0][1] = 7
    assert values(device, packed) == [[1, 1], [1, 1]]


def test_one_component():
    device = ParallelDevice(1)
    assert device.unpack(device.all_sum(device.pack([2.0]) * 3)) == [6]


def test_each_component_runs_forward_and_backward_on_its_own_thread(device, monkeypatch):
    threads, together = [], threading.Barrier(2, timeout=20)

    def spying(function):
        def spy(*args):
            together.wait()
            threads.append(threading.get_ident())
            return function(*args)

        return spy

    packed = device.pack([1.0, 2.0])
    monkeypatch.setattr(multiply, "evaluate", spying(multiply.evaluate))
    monkeypatch.setattr(multiply, "pull", spying(multiply.pull))
    packed * 3
    assert device.unpack(ad.grad(lambda p: p * 3)(packed)) == [3, 3]
    assert len(threads) == 6 and len(set(threads) - {threading.get_ident()}) == 2


@pytest.mark.parametrize(
    "parts, message",
    [
        ([1.0], "1 value for 2 components"),
        ([1.0, 2.0, 3.0], "3 values for 2"),
        (1.0, "1 value for 2"),
        ([1.0, np.float32(2)], "Value 1 .* float32"),
        ([{"a": 1}, {"b": 1}], "structure"),
        (["a", "b"], "not a number"),
    ],
)
def test_pack_refuses(device, parts, message):
    with pytest.raises(ad.Error, match=message):
        device.pack(parts)


def test_pack_names_a_value_that_is_packed_already(device):
    packed = device.pack([1.0, 2.0])
    with pytest.raises(ad.Error, match="Value 1 .* already packed"):
        device.pack([1.0, packed])
    with pytest.raises(ad.Error, match="already packed"):
        device.pack(packed)


@pytest.mark.parametrize("components", [0, -1, 1.5, "two", None])
def test_bad_device(components):
    with pytest.raises(ad.Error, match="positive number of threads"):
        ParallelDevice(components)


def test_unpack_refuses_a_plain_array(device):
    with pytest.raises(ad.Error, match="not packed"):
        device.unpack(np.ones(2))


def test_devices_do_not_mix(device):
    p, q = device.pack([1.0, 2.0]), ParallelDevice(2).pack([1.0, 2.0])
    for mix in (lambda: p + q, lambda: np.stack([p, q]), lambda: device.unpack(q), lambda: device.all_sum(q)):
        with pytest.raises(ad.Error, match="two devices|another device"):
            mix()


def test_plain_operands_are_shared(device):
    packed = device.pack([1, 2])
    assert device.unpack(packed * 3) == [3, 6]
    assert values(device, np.array([1, 10]) * packed) == [[1, 10], [2, 20]]


@pytest.mark.parametrize("convert", [np.asarray, float, bool, int, pickle.dumps])
def test_a_packed_value_is_not_one_array(device, convert):
    with pytest.raises(ad.Error, match="unpack"):
        convert(device.pack([1.0, 2.0]))


def test_it_prints_even_under_a_tape(device):
    with ad.Tape():
        assert "Packed(1.0, 2.0)" in repr(device.pack([1.0, 2.0]))


def test_collectives(device):
    packed = device.pack([1.0, 2.0])
    assert device.unpack(device.all_sum(packed)) == [3, 3]
    assert device.unpack(device.all_sum({"a": packed})) == [{"a": 3}, {"a": 3}]
    assert device.unpack(device.all_prod(device.pack([7, 9]))) == [63, 63]
    assert device.unpack(device.broadcast(packed, 1)) == [2, 2]
    assert device.unpack(device.index()) == [0, 1]
    with pytest.raises(ad.Error, match="one shape"):
        device.all_sum(device.pack([[1.0, 2.0], [5.0]]))
    with pytest.raises(ad.Error, match="no component 2"):
        device.broadcast(packed, 2)


@pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
def test_all_sum_inside_a_compiled_function(device):
    fast = ad.jit(lambda p: device.all_sum(p))
    whole = ad.jit(ad.grad(lambda x: device.unpack(device.all_sum(device.pack(x) ** 2))[0]))
    for a in (1.0, 5.0):
        assert device.unpack(fast(device.pack([a, 2.0]))) == [a + 2, a + 2]
        assert_array_equal(whole(np.array([a, 2.0])), [2 * a, 4])


def test_components_may_differ_in_shape(device):
    packed = device.pack([[1, 2], [5]]) * 2
    assert values(device, packed) == [[2, 4], [10]] and packed.shape == (None,)


def test_components_may_differ_in_rank(device):
    packed = np.sin(device.pack([np.zeros((1, 2)), np.zeros(1)])) + 1
    assert values(device, packed) == [[[1, 1]], [1]] and device.unpack(np.sum(packed)) == [2, 1]
    with pytest.raises(ad.Error, match="rank"):
        _ = packed.shape


def test_writes_reach_every_component(device):
    packed = device.pack([np.zeros(3), np.ones(3)])
    before, view = packed.copy(), packed[1:]
    view[0] = device.pack([5.0, 6.0])
    packed += 1
    assert values(device, packed) == [[1, 6, 1], [2, 7, 2]] and values(device, before) == [[0, 0, 0], [1, 1, 1]]


def test_ragged_components_take_whole_updates_only(device):
    packed = device.pack([[1.0, 2.0], [5.0]])
    with pytest.raises(ad.Error, match="one shape"):
        packed[0] = 3.0


def test_devices_nest(device):
    inner = ParallelDevice(2)
    first, second = device.unpack(device.pack([inner.pack([1, 2]), 3]) * 3)
    assert inner.unpack(first) == [3, 6] and second == 9

    def total(w):
        first, second = device.unpack(device.pack([inner.pack([1, 2]), 3]) * w)
        return sum(inner.unpack(first)) + second

    assert ad.grad(total)(1.0) == 6


def test_an_error_names_its_component_and_leaves_the_device_usable(device):
    matrices = device.pack([np.eye(2), np.zeros((2, 2))])
    for run in (lambda f: f, ad.grad):
        with pytest.raises(np.linalg.LinAlgError, match="component 1"):
            run(lambda a: device.all_sum(np.sum(np.linalg.inv(a))))(matrices)
        assert device.unpack(device.all_sum(device.pack([1, 2]) * 2)) == [6, 6]


def test_an_error_does_not_wait_for_the_other_components(device):
    release, finished = threading.Event(), threading.Event()

    def stall_or_fail(x):
        if x == 2:
            raise KeyError("missing")
        release.wait(20)
        finished.set()
        return x

    gradients.register(stall_or_fail, None)
    try:
        with pytest.raises(KeyError, match="component 1") as caught, ad.Tape() as tape:
            device.all_sum(tape.call(stall_or_fail, device.pack([1.0, 2.0])))
        assert not finished.is_set() and caught.value.args == ("missing",)
    finally:
        release.set()
        gradients.registry.remove(stall_or_fail)
    assert device.unpack(device.all_sum(device.pack([1, 2]) + 1)) == [5, 5]


def test_errstate_reaches_the_components(device):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="component 0"):
        1 / device.pack([0.0, 1.0])


def test_gradients_are_per_component(device):
    packed = device.pack([1.0, 2.0])
    with ad.Tape() as tape:
        p = tape.watch(packed)
        y = p * p
    assert device.unpack(tape.gradient(y, p)) == [2, 4]
    assert device.unpack(ad.grad(lambda p: p * p)(packed)) == [2, 4]
    assert device.unpack(ad.grad(ad.grad(lambda p: p**3))(packed)) == [6, 12]
    assert device.unpack(ad.jvp(lambda p: p**3, (packed,), (device.pack([1.0, 10.0]),))[1]) == [3, 120]


def test_pack_and_unpack_reverse_each_other(device):
    with ad.Tape() as tape:
        a, b = tape.watch((2.0, 3.0))
        y = device.pack([a, b]) ** 2
    first, second = device.unpack(y)
    assert tape.gradient([first, second], [a, b], [1.0, 10.0]) == [4, 60]


def test_all_sum_reverses_to_itself(device):
    _, pullback = ad.vjp(device.all_sum, device.pack([1.0, 2.0]))
    assert device.unpack(pullback(device.pack([10.0, 1.0]))[0]) == [11, 11]


def test_a_shared_operand_gets_the_sum(device):
    assert ad.grad(lambda w: device.pack([1.0, 2.0]) * w)(5.0) == 3
    with ad.Tape() as tape:
        w = tape.watch(5.0)
        y = device.pack([1.0, 2.0]) * w
    assert tape.gradient(y, w) == 3


def test_a_branch_on_an_unpacked_tie_is_not_believed(device):
    def f(x):
        flag, _ = device.unpack(device.pack([x, x + 1]) == 0)
        return 0.0 * x if flag else x

    assert ad.grad(f)(0.0) == 1


def test_a_nan_gradient_is_refused_and_a_masked_one_is_not(device):
    packed = device.pack([[0.0, 4.0], [1.0]])
    assert values(device, ad.grad(lambda p: np.sum(np.where(p > 0, np.sqrt(p), 0)))(packed)) == [[0, 0.25], [0.5]]
    with pytest.raises(ad.NaNGradientError, match="sqrt"):
        ad.grad(lambda p: np.sum(np.cos(np.sqrt(p))))(packed)


def test_an_even_op_at_its_centre_stops_an_infinite_slope(device):
    gradient = ad.grad(lambda p: np.sqrt(np.sum(np.square(p))))(device.pack([[0.0, 0.0], [5.0]]))
    assert values(device, gradient) == [[0, 0], [1]]


def test_checkpoint_and_custom_gradient_pass_through(device):
    packed, kept = device.pack([1.0, 2.0]), []

    def keep(w):
        ad.checkpoint(ad.checkpoint(lambda q: kept.append(q * q * packed)))(w)
        return kept.pop()

    assert ad.grad(keep)(1.0) == ad.grad(ad.checkpoint(lambda q: q * q * packed))(1.0) == 6
    assert device.unpack(ad.grad(ad.checkpoint(lambda p: p**3))(packed)) == [3, 12]
    assert ad.grad(lambda w: ad.custom_gradient(lambda x: (x, lambda g: 7 * g))(w * packed))(1.0) == 21


def test_a_result_shares_nothing_with_a_plain_operand(device):
    shared = np.ones(2)
    _, spread = np.broadcast_arrays(device.pack([[1.0, 2.0], [5.0]]), shared)
    shared[0] = 7
    assert values(device, spread) == [[1, 1], [1, 1]]


def written(x, w):
    out = x * w
    out[0] = out[1] ** 2
    return out


PROGRAMS = {
    "product": lambda x, w: np.tanh(x @ w),
    "mean": lambda x, w: np.mean((x * w) ** 2, axis=0),
    "reshape": lambda x, w: np.cumsum((x * w).reshape(-1)) * np.ravel(x.T) * x.copy().flatten(),
    "slices": lambda x, w: x[1:, 0] * x[:-1][:, 1] * w[2],
    "indices": lambda x, w: (x * w)[np.array([0, 0, 2])] ** 2,
    "mask": lambda x, w: (x * w)[x > 0] ** 3,
    "joined": lambda x, w: np.concatenate([x, w[None]]) ** 3,
    "solve": lambda x, w: np.linalg.solve(x.T @ x + np.eye(3), w),
    "slogdet": lambda x, w: np.linalg.slogdet(x.T @ x + np.diag(w * w))[1],
    "logsumexp": lambda x, w: scipy.special.logsumexp(x * w),
    "sort": lambda x, w: np.diff(np.sort(x @ w)) ** 2,
    "unique": lambda x, w: np.unique(x @ w) ** 2,
    "kinks": lambda x, w: np.maximum(np.abs(x * w), 0.3).max(axis=1) ** 2,
    "like": lambda x, w: (np.ones_like(x) * w + x) ** 3,
    "written": written,
}


@pytest.mark.parametrize(
    "name, rows", [(name, rows) for name in PROGRAMS for rows in (4, 6) if (name, rows) != ("written", 6)]
)
def test_values_and_derivatives_match_the_serial_program(device, name, rows):
    program, rng = PROGRAMS[name], np.random.default_rng(0)
    point = rng.normal(size=(4, 3)), rng.normal(size=(rows, 3)), rng.normal(size=3)

    def serial(point):
        return sum(np.sum(np.sin(program(x, point[2]))) for x in point[:2]) ** 2

    def parallel(point):
        total = device.all_sum(np.sum(np.sin(program(device.pack(point[:2]), point[2]))))
        return device.unpack(total**2)[1]

    assert_allclose(ad.Tape().call(parallel, point), serial(point), rtol=1e-13)
    for derive in (lambda f: ad.grad(f)(point), lambda f: ad.hvp(f)(point, point)):
        for found, expected in zip(derive(parallel), derive(serial)):
            assert_allclose(found, expected, rtol=1e-10, atol=1e-12)
    assert_allclose(ad.jvp(parallel, (point,), (point,)), ad.jvp(serial, (point,), (point,)), rtol=1e-10)


def test_hessian_and_vmap_pass_through(device):
    def f(w):
        return sum(device.unpack(np.sum((device.pack([[1.0, 2.0], [3.0, 4.0]]) * w) ** 2)))

    assert_allclose(ad.hessian(f)(np.ones(2)), np.diag([20.0, 40.0]))
    assert_allclose(ad.vmap(f)(np.eye(2)), [10, 20])
