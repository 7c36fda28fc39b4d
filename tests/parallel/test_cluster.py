"""One real cluster, of two worker processes on the loopback interface, serves all of these."""

import importlib
import os
import random
import tracemalloc

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad
from autodiff.parallel import ParallelDevice, data_parallel
from autodiff.tensor.trees import flatten

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
psutil = pytest.importorskip("psutil")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # An idle worker may copy shards as tiny as these, and then a death would lose nothing.
    with (
        dask.config.set({"distributed.scheduler.work-stealing": False}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            # Even with no dashboard the scheduler serves /health, by default on the fixed port 8787.
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=str(tmp_path_factory.mktemp("dask")),
        ) as cluster,
    ):
        for pid in (os.getpid(), *[nanny.pid for nanny in cluster.workers.values()]):
            listening = [c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == psutil.CONN_LISTEN]
            assert set(listening) == {"127.0.0.1"}
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture
def device(client):
    return ParallelDevice(client)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in flatten(tree)[0]])


def homes(client, objective):
    shards = objective.placed.shards
    holders = client.who_has(list(shards.values()))
    return [list(holders[shards[at].key]) for at in sorted(shards)]


def kill_worker(cluster, address):
    """Kill a process that this module's cluster started. Its nanny starts another."""
    (nanny,) = [nanny for nanny in cluster.workers.values() if nanny.worker_address == address]
    psutil.Process(nanny.pid).kill()


def test_ops_and_their_gradients_run_on_the_workers(client, device):
    assert len(device) == 2
    packed = device.pack([[1.0, 2.0], [5.0]])
    assert [x.tolist() for x in device.unpack(packed * 2)] == [[2, 4], [10]]
    assert device.unpack(device.all_sum(np.sum(packed))) == [8, 8]
    assert ad.grad(lambda w: np.sum(np.square(packed * w)))(1.0) == 60
    assert len({os.getpid(), *device.backend.run([os.getpid, os.getpid])}) == 3
    with pytest.raises(np.linalg.LinAlgError, match="component 1"):
        np.linalg.inv(device.pack([np.eye(2), np.zeros((2, 2))]))
    assert device.unpack(device.index() + 1) == [1, 2]


def test_one_worker_may_be_two_components(client):
    device = ParallelDevice(client, workers=[min(client.nthreads())] * 2)
    assert device.unpack(device.pack([1, 2]) * 3) == [3, 6]
    assert len(set(device.backend.run([os.getpid, os.getpid]))) == 1
    with pytest.raises(ad.Error, match="not workers"):
        ParallelDevice(client, workers=["nobody"])


def test_gradient_and_hvp_are_those_of_one_process(device, model):
    for derive, args in ((ad.value_and_grad, (model.point,)), (ad.hvp, (model.point, model.point))):
        found = data_parallel(derive(model.loss), device, model.shards(2))(*args)
        assert_allclose(flat(found), flat(derive(model.loss)(*args, *model.data)), rtol=1e-11)


FORMS = {
    "arrays": lambda client, model: model.shards(2),
    "chunks": lambda client, model: (da.from_array(model.data[0], (102, 3)), da.from_array(model.data[1], 50)),
    "futures": lambda client, model: [client.submit(model.shards(2).__getitem__, at, pure=False) for at in range(2)],
    "delayed": lambda client, model: [dask.delayed(model.shards(2).__getitem__)(at) for at in range(2)],
    "mixed": lambda client, model: [(client.submit(np.copy, x, pure=False), y) for x, y in model.shards(2)],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_shard_gives_the_bits_that_threads_give(client, device, regression, form):
    gradient = ad.value_and_grad(regression.loss)
    expected = data_parallel(gradient, ParallelDevice(2), regression.shards(2))(regression.point)
    objective = data_parallel(gradient, device, FORMS[form](client, regression))
    for _ in range(2):
        assert_array_equal(flat(objective(regression.point)), flat(expected))


def test_many_shards_are_summed_on_the_workers_in_the_same_tree(device):
    terms = list(np.random.default_rng(0).normal(size=(19, 2)) * 2.0 ** np.arange(19)[:, None])
    large = np.linspace(1, 2, 10_000)[:, None]
    found, expected = (data_parallel(np.multiply, on, terms, False)(large) for on in (device, ParallelDevice(3)))
    assert_array_equal(found, expected)


def test_shards_stay_put_and_each_worker_compiles_once(client, device, regression):
    shards = regression.shards(7)[:4]
    objective = data_parallel(ad.value_and_grad(regression.loss), device, shards)
    before, name = homes(client, objective), objective.placed._name
    for step in range(5):
        objective(regression.point + step)

    def traces(name, args):
        from autodiff.parallel import worker

        return [fast.explain(*args).traces for fast in worker._programs[name]._by_shapes.values()]

    assert homes(client, objective) == before and before[0] != before[1]
    assert list(client.run(traces, name, (regression.point, *shards[0])).values()) == [[1], [1]]


def test_a_change_to_the_closure_reaches_the_workers(device):
    scale = np.ones(())
    total = data_parallel(lambda x: scale * np.sum(x), device, [np.ones(2), np.ones(2)])
    assert total() == 4
    scale *= 3
    assert total() == 12


@pytest.mark.parametrize("size", [30_000, 100_000])
def test_large_parameters_and_closures(device, size):
    weights = np.arange(float(size))
    total = data_parallel(lambda w, x: w @ weights * x, device, [1.0, 2.0], compile=False)
    for w in (1.0, 2.0):
        assert total(np.full(size, w)) == 3 * w * weights.sum()


def test_a_decorated_function_of_a_notebook_reaches_the_workers(device, monkeypatch):
    def square(w, x):
        return w * w * x

    square.__module__, square.__qualname__ = "__main__", "square"
    monkeypatch.setattr("__main__.square", decorated := ad.grad(square), raising=False)
    assert data_parallel(decorated, device, [1.0, 2.0])(1.0) == 6


def test_an_error_names_its_shard_and_leaves_the_device_usable(device):
    pick = data_parallel(lambda at, x: x[at], device, [np.ones(3), np.ones(1)], compile=False)
    with pytest.raises(IndexError, match="shard 1, on the worker"):
        pick(2)
    assert pick(0) == 2


def test_a_shard_that_fails_to_load_raises_its_own_error(device):
    with pytest.raises(ZeroDivisionError):
        data_parallel(abs, device, [dask.delayed(divmod)(1, 0)], compile=False)()


def test_what_a_cluster_cannot_do_is_refused(device):
    with pytest.raises(ad.Error, match="differentiate inside"):
        ad.grad(data_parallel(np.multiply, device, [1.0, 2.0]))(1.0)
    with pytest.raises(ad.Error, match="same length"):
        data_parallel(np.dot, device, (da.ones(4, chunks=2), da.ones(6, chunks=2)))
    with pytest.raises(ad.Error, match="ParallelDevice.client."):
        data_parallel(np.sum, ParallelDevice(2), da.ones(4, chunks=2))


def test_the_client_never_holds_data_that_the_workers_load(device):
    def peak(rows):
        tracemalloc.start()
        try:
            assert data_parallel(np.sum, device, da.full(rows, 0.5, chunks=rows // 2), compile=False)() == rows / 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(100) + 2**20 > peak(8_000_000)  # 64 MB


def test_a_fit_survives_the_death_of_a_worker(cluster, client, device, regression):
    # Each worker has a shard that was sent, and one that it computed.
    shards = regression.shards(4)
    shards[2:] = [dask.delayed(shards[:].__getitem__)(at) for at in (2, 3)]
    objective = data_parallel(ad.value_and_grad(regression.loss), device, shards)
    expected = scipy.optimize.minimize(objective, np.zeros(4), jac=True)
    (victim,), steps = homes(client, objective)[0], []
    assert homes(client, objective)[2] == [victim]

    def kill_at_third_step(x):
        steps.append(x)
        if len(steps) == 3:
            kill_worker(cluster, victim)

    found = scipy.optimize.minimize(objective, np.zeros(4), jac=True, callback=kill_at_third_step)
    assert len(steps) > 3 and victim not in client.nthreads()
    assert found.success and found.nfev == expected.nfev
    assert_array_equal(found.x, expected.x)


@pytest.fixture
def library(client, tmp_path, monkeypatch, request):
    """A module that the client and the workers have each imported."""
    name = f"library_{abs(hash(request.node.name))}"
    (tmp_path / f"{name}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    client.run(lambda path: __import__("sys").path.append(path), str(tmp_path))
    return importlib.import_module(name)


LIBRARY = """
import enum, random, threading
import numpy as np

RATE, OPTIONS, LOCK, rng = 1.0, {"shift": 0.0}, threading.Lock(), np.random.default_rng(0)
np.random.seed(0)
random.seed(0)

class Kind(enum.Enum):
    PLAIN = 1

class Model:
    gain = 1.0
    def __call__(self, w):
        return self.gain * activation(w) * Kind.PLAIN.value

def activation(w):
    return w

def loss(w, x):
    with LOCK:
        return np.sum(RATE * Model()(w) * (x + OPTIONS["shift"]))

def draw(index):
    return np.eye(4)[index][:, None] * [rng.random(), np.random.random(), random.random()]
"""


def test_changed_shards_and_settings_reach_the_workers(device, library):
    whole = np.ones(4)
    here, there = (data_parallel(ad.grad(library.loss), x, whole, compile=False) for x in (ParallelDevice(2), device))
    seen = set()
    for change in (
        lambda: None,
        lambda: whole.__setitem__(3, 5),
        lambda: setattr(library, "RATE", 3.0),
        lambda: library.OPTIONS.update(shift=2.0),
        lambda: setattr(library.Model, "gain", 7.0),
        lambda: setattr(library, "activation", np.square),
    ):
        change()
        seen.add(here(2.0))
        assert there(2.0) == here(2.0)
    assert len(seen) == 6


def test_no_draw_is_repeated_by_another_worker_or_step(device, library):
    def draw(passed, index):
        return np.eye(4)[index][:, None] * [own.random(), legacy.rand(), standard.random(), passed.random()]

    def run():
        passed = np.random.default_rng(1)
        local, imported = (data_parallel(f, device, [0, 1, 2, 3], compile=False) for f in (draw, library.draw))
        return np.hstack([local(passed), local(passed), imported(), imported()])

    own, legacy, standard = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    found = np.hstack([run()[:, [0, 1, 2, 4, 5, 6, 8, 9, 10, 11, 12, 13]], run()])
    assert len(np.unique(found)) == found.size


def test_seeded_draws_are_the_same_on_every_run_and_an_unused_generator_stays_as_it_is(device):
    noise = data_parallel(lambda rng, _, x: rng.normal() * x, device, [1.0, 2.0], compile=False)
    unused = np.random.default_rng(1)
    assert noise(np.random.default_rng(0), unused) == noise(np.random.default_rng(0), unused)
    assert unused.random() == np.random.default_rng(1).random()
    with pytest.raises(ad.Error, match="spawn"):
        data_parallel(lambda x, rng: x, device, [(1.0, unused), (2.0, unused)])


def test_whole_arrays_are_cut_and_averaged(device, regression):
    def mean(w, x, y):
        return regression.loss(w, x, y) / len(y)

    found = data_parallel(ad.grad(mean), device, regression.data, average=True)(regression.point)
    assert_allclose(found, ad.grad(mean)(regression.point, *regression.data))


def test_a_death_within_a_step_is_survived_unless_the_shard_is_gone_for_good(cluster, client, device):
    def work(victim, x):
        if distributed.get_worker().address == victim:
            os._exit(1)
        return np.sum(x)

    victim, changed = device.backend.addresses[0], np.ones(2)
    safe = data_parallel(work, device, [np.ones(2), np.ones(3)], compile=False)
    stale = data_parallel(work, device, [changed], compile=False)
    (source,) = client.scatter([np.ones(4)], workers=[victim])
    scattered = data_parallel(work, device, [source], compile=False)
    derived = data_parallel(work, device, [dask.delayed(np.copy)(source)], compile=False)
    assert (safe(None), stale(None), scattered(None), derived(None)) == (5, 2, 4, 4)
    changed += 1
    assert safe(victim) == 5
    assert stale(None) == 4
    with pytest.raises(ad.Error, match="scattered to a worker that has died"):
        scattered(None)
    with pytest.raises(ad.Error, match="cancelled 4 times"):
        derived(None)


def test_a_closed_client_is_named_as_the_cause(cluster):
    class Gateway(distributed.Client):
        """Cluster managers have subclasses of their own."""

    with Gateway(cluster, set_as_default=False) as client:
        device = ParallelDevice(client)
        total, packed = data_parallel(np.sum, device, [np.ones(2)], compile=False), device.pack([1.0] * len(device))
    for use in (total, lambda: packed * 2, lambda: ParallelDevice(client), lambda: data_parallel(abs, device, [1.0])):
        with pytest.raises(ad.Error, match="client of this device is closed"):
            use()


def test_a_shard_that_kills_its_workers_is_named_and_the_rest_are_spread_again(cluster, client, device, monkeypatch):
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)
    innocent = data_parallel(np.sum, device, [np.ones(2), np.ones(3)], compile=False)
    deadly = data_parallel(lambda x: x or os._exit(1), device, [dask.delayed(abs)(x) for x in (1, 0)], compile=False)
    with pytest.raises(ad.Error, match="took on shard 1 died"):
        deadly()
    client.wait_for_workers(2, timeout=60)
    assert innocent() == 5
    first, second = homes(client, innocent)
    assert first != second
