import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import autodiff as ad
from gradients import Op
from gradients.traced import spec_of


@pytest.fixture
def graph():
    return ad.Graph()


@pytest.fixture
def session(graph):
    with ad.Session(graph) as session:
        yield session


def spy(log):
    return Op("spy", lambda x: log.append(threading.current_thread()) or x, infer=spec_of)


def test_fetches_come_in_their_order_and_nesting(graph, session):
    a, b = graph.placeholder(np.int32, ()), graph.placeholder(np.int32, ())
    assert session.run(graph.constant([[1, 1]])).tolist() == [[1, 1]]
    found = session.run({"sum": a + b, "rest": (b, a)}, {a: 1, b: 41})
    assert (found, found["sum"].dtype) == ({"sum": 42, "rest": (41, 1)}, np.int32)


@pytest.mark.parametrize("shape", [(), None])
def test_only_what_is_needed_is_fed_and_all_that_is_missing_is_listed(graph, session, shape):
    a, b, c = (graph.placeholder(float, shape, name) for name in "abc")
    log = []
    y = spy(log)(graph.constant(1.0)) + a + b + c
    log.clear()
    assert session.run(-a, {a: 1}) == -1
    with pytest.raises(ad.Error, match=r"'b'.*test_session.py.*'c'"):
        session.run(y, {a: 1})
    assert not log


def test_any_node_can_be_fed(graph, session):
    x, two = graph.placeholder(float, ()), graph.constant(2.0)
    h = np.exp(x)
    y = ad.scan(lambda c, _: (c * two, None), h, length=2)[0]
    assert [session.run(y, {h: 1}), session.run(y, {h: 1, two: 3}), session.run(h, {h: 5})] == [4, 9, 5]


def test_targets_return_nothing_and_each_node_runs_once(graph, session):
    log, v, x = [], ad.Variable(0.0), graph.placeholder(float, ())
    y = spy(log)(x)
    step = v.assign_add(y)
    assert session.run([y, y, step], {x: 2}, [step, y, step]) == [2, 2, 2]
    assert session.run(targets=y, feeds={x: 2}) is None
    assert (len(log), float(v)) == (2, 2)


def test_later_nodes_are_usable_and_plans_are_kept_by_shape(graph, session):
    a = graph.placeholder(int, (None,))
    c = a + [2, 2]
    assert list(session.run(c, {a: [1, 1]})) == [3, 3]
    d = c + [39, 39]
    assert list(session.run(d, {a: [-10, 1]})) == [31, 42]
    for value in ([0, 0], [1], [5, 5], [2]):
        session.run(d, {a: value})
    assert session.compilations == 3


def test_threads_run_while_another_extends_the_graph(graph, session):
    a, b, count = graph.constant([1, 2]), graph.constant([3, 4]), ad.Variable(0.0)
    total, product, step = a + b, a * b, count.assign_add(graph.constant(1.0))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            runs = [pool.submit(session.run, y, targets=step) for y in [total, product] * 100]
            names = list(pool.map(lambda _: (a + b).name, range(200)))
            assert [list(run.result()) for run in runs] == [[4, 6], [3, 8]] * 100
    finally:
        sys.setswitchinterval(interval)
    assert (list(session.run(product - total)), float(count), len(set(names))) == ([-1, 2], 200, 200)


def test_results_belong_to_the_caller(graph, session):
    x, c, v = graph.placeholder(float, 2), graph.constant([1.0, 1.0]), ad.Variable([1.0, 1.0])
    feed, fetches = np.ones(2), [x, c, v.assign(x), v, x.reshape(2)]
    for _ in range(2):
        for result in session.run(fetches, {x: feed}):
            assert list(result) == [1, 1]
            result[:] = 9
    assert list(feed) == [1, 1]
    feed[:] = 7
    assert v.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("dtype", "value", "message"),
    [
        (float, np.ones(3), r"'x'.*shape \(3,\)"),
        (float, 1.0, r"'x'.*shape \(\)"),
        (int, [1.5, 2], "cannot hold"),
        (np.int8, [300, 1], "cannot hold"),
        (np.uint64, [-1, 1], "cannot hold"),
        (np.float32, [1e300, 1], "cannot hold"),
        (float, [1j, 1], "cannot hold"),
        (float, ["a", "b"], "cannot hold"),
        (float, None, "cannot hold"),
        (float, [[1], 2], "no array"),
        (float, np.ma.array([1.0, 2.0], mask=[0, 1]), "masked"),
    ],
)
def test_a_bad_feed_changes_no_variable(graph, session, dtype, value, message):
    x, v = graph.placeholder(dtype, 2, "x"), ad.Variable(0.0)
    with pytest.raises(ad.Error, match=message):
        session.run(v.assign(np.sum(x) + 1.0), {x: value})
    assert float(v) == 0


def test_feeds_may_be_laid_out_in_any_way(graph, session):
    x = graph.placeholder(float, (2, 2))
    a = np.arange(4.0).reshape(2, 2)
    for value in (a.T, a[::-1], a.astype(">f8"), np.broadcast_to(a[0], (2, 2)), ad.Variable(a)):
        np.testing.assert_array_equal(session.run(x + 0, {x: value}), np.asarray(value))


def test_misuse(graph, session):
    x, foreign, v = graph.placeholder(float, (), "x"), ad.Graph().constant(1.0, name="far"), ad.Variable(0.0)
    step = v.assign(x)
    for arguments, message in [
        ({"fetches": foreign}, "'far'.*another graph"),
        ({"feeds": {x: 1, foreign: 1}}, "'far'.*another graph"),
        ({"fetches": np.ones(2)}, "not a node"),
        ({"feeds": {x: 1, "x": 2}}, "more than once"),
        ({"feeds": {x: x}}, "no value"),
        ({"feeds": {}}, "No value was fed"),
        ({"threads": 0}, "threads"),
        ({"timeout": -1}, "timeout"),
    ]:
        with pytest.raises(ad.Error, match=message):
            session.run(**{"feeds": {x: 1}, "targets": step, **arguments})
    call = session.callable(step, [x])
    call(0)
    session.close()
    for closed in (lambda: session.run(step, {x: 1}), lambda: call(1)):
        with pytest.raises(ad.Error, match="closed"):
            closed()
    assert float(v) == 0


def test_a_timeout_stops_an_endless_loop(graph, session):
    x, v = graph.placeholder(float, ()), ad.Variable(0.0)
    fetches = [v.assign_add(x), ad.while_loop(lambda x: x > 0, lambda x: np.sin(x) + 2, x)]
    with pytest.raises(TimeoutError) as caught:
        session.run(fetches, {x: 1}, timeout=0.05)
    assert isinstance(caught.value, ad.Error) and float(v) == 0
    assert session.run(fetches, {x: -1}, timeout=60) == [-1, -1]


@pytest.mark.parametrize("shape", [(3,), (None,)])
def test_a_failing_op_is_reported_by_name_and_line(graph, session, shape):
    x, i, v = graph.placeholder(float, shape), graph.placeholder(int, ()), ad.Variable(0.0)
    picked = graph.named("picked", np.exp(x)[i])
    with pytest.raises(ad.Error, match=r"(?s)picked = graph.named.*'picked' failed. IndexError"):
        session.run(picked, {x: np.ones(3), i: 7}, v.assign(np.sum(x)))
    looped = graph.named("looped", ad.while_loop(lambda k: x[k] > 0, lambda k: k + 1, i))
    with pytest.raises(ad.Error, match="'looped' failed"):
        session.run(looped, {x: np.ones(3), i: 0})
    assert float(v) == 0


def test_a_callable_takes_values_by_position(graph, session):
    a, b = graph.placeholder(int), graph.placeholder(int)
    add = session.callable(a + b, [a, b])
    assert (add(1, 41), list(add([1, 2], 1))) == (42, [2, 3])
    with pytest.raises(ad.Error, match="takes 2"):
        add(1)


def test_a_run_takes_the_callers_pool_and_any_number_of_threads(graph, session):
    log, x = [], graph.placeholder(float, 1 << 18)
    y, feeds = spy(log)(np.sum(np.sin(x))), {x: np.linspace(0, 1, 1 << 18)}
    with ThreadPoolExecutor(1, "mine") as pool:
        assert session.run(y, feeds, pool=pool, threads=1) == session.run(y, feeds, threads=2)
    assert log[0].name.startswith("mine") and log[1] is threading.current_thread()


def test_a_profile_has_each_kernel_with_its_nodes_and_lines(graph, session):
    x = graph.placeholder(float, (None,))
    with graph.scope("layer"):
        y, line = np.sum(np.exp(x)), sys._getframe().f_lineno
    profile = session.profile(ad.while_loop(lambda y: y < 1000, lambda y: y * 2, y), {x: np.zeros(100)})
    first = profile.kernels[0]
    assert (profile.results, first.calls, "layer/exp" in first.nodes) == (1600, 1, True)
    assert f"test_session.py:{line}," in first.lines[0] and first.lines[0] in str(profile)
    assert {kernel.calls for kernel in profile.kernels if kernel.depth} == {4}
