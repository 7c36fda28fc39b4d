import functools
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.optimize
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad
from autodiff.parallel import ParallelDevice, data_parallel
from autodiff.tensor.trees import flatten


def flat(tree):
    return np.concatenate([np.ravel(x) for x in flatten(tree)[0]])


def test_gradient_and_hvp_are_those_of_one_process(model):
    device, point = ParallelDevice(2), model.point
    for derive, args in ((ad.value_and_grad, (point,)), (ad.hvp, (point, point))):
        found = data_parallel(derive(model.loss), device, model.shards(2))(*args)
        assert_allclose(flat(found), flat(derive(model.loss)(*args, *model.data)), rtol=1e-11)


def test_the_sum_is_a_fixed_tree_whatever_the_device():
    terms = np.random.default_rng(0).normal(size=(7, 50)) * 10.0 ** np.arange(7)[:, None]
    a, b, c, d, e, f, g = terms
    for count in (1, 2, 3, 8):
        total = data_parallel(lambda x: x, ParallelDevice(count), list(terms), compile=False)()
        assert_array_equal(total, ((a + b) + (c + d)) + ((e + f) + g))


def test_it_drops_into_minimize_and_each_replica_compiles_once(regression):
    device, shards = ParallelDevice(2), regression.shards(7)
    objective = data_parallel(ad.value_and_grad(regression.loss), device, shards)
    hessp = data_parallel(ad.hvp(regression.loss), device, shards)
    fit = scipy.optimize.minimize(objective, np.zeros(4), jac=True, hessp=hessp, method="trust-ncg")
    assert fit.success
    assert_allclose(ad.grad(regression.loss)(fit.x, *regression.data), 0, atol=1e-4)
    for replica in objective.placed.replicas:
        (fast,) = replica._by_shapes.values()
        plan = fast.explain(fit.x, *shards[0])
        assert plan.compiled and plan.traces == 1


def test_packed_tensors_are_shards(regression):
    device = ParallelDevice(2)
    found = data_parallel(ad.grad(regression.loss), device, device.pack(regression.shards(2)))(regression.point)
    assert_allclose(found, ad.grad(regression.loss)(regression.point, *regression.data))


def test_it_can_itself_be_differentiated(regression):
    device, shards, point = ParallelDevice(2), regression.shards(3), regression.point
    total = data_parallel(regression.loss, device, shards)
    assert_allclose(ad.hessian(total)(point), ad.hessian(regression.loss)(point, *regression.data))
    closed = ad.grad(lambda w: data_parallel(functools.partial(regression.loss, w), device, shards)())
    assert_allclose(closed(point), ad.grad(regression.loss)(point, *regression.data))


@pytest.mark.filterwarnings("ignore::autodiff.transforms.jit.NotCompiledWarning")
def test_jit_around_it_does_not_freeze_the_shards():
    shards = [np.ones(2), np.ones(2)]
    fast = ad.jit(data_parallel(lambda w, x: w * np.sum(x), ParallelDevice(2), shards))
    with pytest.warns(ad.NotCompiledWarning, match="data_parallel"):
        assert fast(2.0) == 8
    shards[0][:] = 3
    assert fast(2.0) == 16


def test_an_error_names_its_shard_and_cancels_those_that_wait():
    release, started, device = threading.Event(), [], ParallelDevice(2)

    def work(fail, shard):
        if fail:
            started.append(shard)
            if shard == 1:
                raise ValueError("bad shard")
            release.wait(20)
        return shard

    total = data_parallel(work, device, range(6), compile=False)
    with pytest.raises(ValueError, match="bad shard\n.*shard 1, on component 1"):
        total(True)
    release.set()
    assert total(False) == 15 and not {2, 4, 5} & set(started)


def test_a_replica_may_use_its_own_device():
    device = ParallelDevice(2)

    def work(x):
        return device.unpack(device.all_sum(device.pack([x, x]) * 2))[0]

    assert data_parallel(work, device, [1.0, 2.0], compile=False)() == 12


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux ties threads to cores")
def test_a_running_replica_is_tied_to_no_core():
    cores = os.sched_getaffinity(0)
    count = data_parallel(lambda _: len(os.sched_getaffinity(0)), ParallelDevice(len(cores)), [0], compile=False)
    assert count() == count() == len(cores) and os.sched_getaffinity(0) == cores


def test_replicas_share_out_the_threads_of_blas_and_give_them_back():
    blas, count = threadpoolctl.ThreadpoolController().select(user_api="blas"), os.cpu_count()

    def most_threads(*_):
        return max([library["num_threads"] for library in blas.info()], default=1)

    before = most_threads()
    assert data_parallel(most_threads, ParallelDevice(count), range(count), compile=False)() == count
    assert most_threads() == before


@pytest.mark.parametrize("shards", [[], 3, {"x": np.ones(2)}])
def test_what_is_not_a_list_of_shards_is_refused(shards):
    with pytest.raises(ad.Error, match="no shards"):
        data_parallel(np.sum, ParallelDevice(2), shards)


@pytest.mark.parametrize(
    "results", [[np.ones(1), np.ones(2)], ["a", "b"], [True, True], [{"a": 1}, {"b": 1}], [[1, 2], 1], [None, 1]]
)
def test_results_that_do_not_add_up_are_refused(results):
    with pytest.raises(ad.Error, match="cannot be added"):
        data_parallel(results.__getitem__, ParallelDevice(2), [0, 1], compile=False)()


def test_threads_need_no_dask():
    code = "import sys; from autodiff.parallel import *; data_parallel(abs, ParallelDevice(2), [1, 2], False)()\n"
    subprocess.run([sys.executable, "-c", code + "assert 'dask' not in sys.modules"], check=True)


@pytest.mark.parametrize("threads", [1, 3, 300])
def test_whole_arrays_are_cut_by_rows_and_an_average_weighs_them(model, threads):
    def mean(point, x, y):
        return model.loss(point, x, y) / len(y)

    device = ad.ParallelDevice(threads)
    for loss, average in ((model.loss, False), (mean, True)):
        found = ad.data_parallel(ad.value_and_grad(loss), device, model.data, False, average)(model.point)
        expected = ad.value_and_grad(loss)(model.point, *model.data)
        np.testing.assert_allclose(ad.tree.ravel(found)[0], ad.tree.ravel(expected)[0])
    with pytest.raises(ad.Error, match="same length"):
        ad.data_parallel(mean, device, (np.ones(3), np.ones(4)))
