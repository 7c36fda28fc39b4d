import json
import math

import numpy as np
import pytest
from scipy import special

import autodiff as ad


@pytest.fixture
def graph():
    return ad.Graph()


def test_one_value_is_shared_by_sessions_and_tapes(graph):
    v = ad.Variable(1.0)
    step = v.assign_add(graph.constant(2.0))
    assert ad.Session(graph).run(v) == 1
    assert [ad.Session(graph).run(step) for _ in range(2)] == [3, 5]
    with ad.Tape() as tape:
        y = v * v
    assert tape.gradient(y, v) == 10
    v.assign(7)
    assert ad.Session(graph).run(step) == 9


def test_the_gradient_of_a_read_is_the_fed_weight(graph):
    v, weight = ad.Variable([1.0, 2.0]), graph.placeholder(float, 2)
    assert list(ad.Session(graph).run(ad.symbolic_gradients(v, v, weight), {weight: [3, 4]})) == [3, 4]


def test_a_read_sees_the_assignments_of_its_run_that_were_built_before_it(graph):
    v = ad.Variable(1.0)
    with graph.scope():
        before, double, between, add, after = v + 0, v.assign(2 * v), v + 0, v.assign_add(10), v + 0
    session = ad.Session(graph)
    assert session.run([after, between, before], targets=[add, double]) == [12, 2, 1]
    assert session.run([after, between, before, v], targets=add) == [22, 12, 12, 22]
    assert session.run(after) == 22


def test_nested_control_dependencies_add_up(graph):
    v = ad.Variable(0.0)
    with graph.scope():
        two, one = v.assign_add(2), v.assign_add(1)
    with graph.control_dependencies([two]), graph.control_dependencies([one]):
        total = v * 1
    session = ad.Session(graph)
    assert [session.run(total), session.run(total + 0), session.run(total, {total: 0}), float(v)] == [3, 6, 0, 6]


def test_a_gradient_adds_up_the_reads(graph):
    v, other = ad.Variable(3.0), ad.Variable(0.0)
    with graph.scope():
        first = v * v
        other.assign(1)
        y = first + 5 * v
    assert ad.Session(graph).run(ad.symbolic_gradients(y, [v, other])) == [11, 0]


@pytest.mark.parametrize("rows", [1, None])
def test_ops_on_variables_alone_are_no_constants(graph, rows):
    w, x = ad.Variable([[1.0, 2.0]]), graph.placeholder(float, (rows, 2))
    penalty = np.sum(w**2)
    loss = np.sum(x @ w.T) + penalty + np.linalg.slogdet(w.T @ w + np.eye(2))[0]
    assert float(penalty) == 5
    w.assign([[3.0, 4.0]])
    value, gradient = ad.Session(graph).run([loss, ad.symbolic_gradients(loss, w)], {x: [[1, 1]]})
    assert (value, gradient.tolist()) == (33, [[7, 9]])


def test_a_loop_follows_the_variables_that_it_closes_over(graph):
    w, xs = ad.Variable(2.0), graph.placeholder(float, 3)
    y, _ = ad.scan(lambda total, x: (total * np.square(w) + x, None), 0.0, xs)
    w.assign(1.0)
    assert ad.Session(graph).run([y, ad.symbolic_gradients(y, w)], {xs: [1, 1, 1]}) == [3, 6]


def test_a_transform_needs_the_graphs_block_to_follow_a_variable(graph):
    w, x = ad.Variable(2.0), graph.placeholder(float, ())
    slope = ad.grad(lambda x: x * w**2)
    for outside in (lambda: slope(x), lambda: ad.grad(lambda w: x * w**2)(w)):
        with pytest.raises(ad.Error, match="outside the graph"):
            ad.symbolic_gradients(x * outside(), w)
    with graph.scope():
        y = slope(x)
    w.assign(3.0)
    assert ad.Session(graph).run(y) == 9


@pytest.mark.parametrize("shape", [(2,), (None,)])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, w: x * float(w),
        lambda x, w: x * (1 + math.exp(-w)),
        lambda x, w: x @ np.array([w, 2 * w]),
        lambda x, w: x + special.logsumexp(w * np.ones(2)),
        lambda x, w: x + ad.grad(np.sin)(w),
        lambda x, w: x + ad.jit(np.sin)(w),
        lambda x, w: (lambda s: ad.scan(lambda c, row: (c * s + row, None), 0.0, x)[0])(float(w)),
    ],
)
def test_a_variable_that_left_as_plain_numbers_is_never_frozen_quietly(graph, model, shape):
    w, x = ad.Variable(2.0), graph.placeholder(float, shape)
    y, session, feeds = model(x, w), ad.Session(graph), {x: np.ones(2)}
    assert np.isfinite(session.run(y, feeds)).all()
    with pytest.raises(ad.Error, match="plain numbers"):
        ad.symbolic_gradients(y, w)
    with pytest.raises(ad.Error, match="plain numbers"):
        session.run(y, {**feeds, w: 3})
    w.assign(3.0)
    with pytest.raises(ad.Error, match="plain numbers"):
        session.run(y, feeds)


def test_the_fixes_for_a_frozen_variable(graph):
    w, x = ad.Variable(2.0), graph.placeholder(float, ())
    y = graph.call(lambda: x * math.exp(w)) + x * w.numpy()
    assert float(w) == 2
    y = 0.5 * y + w / 4  # Literals are above suspicion.
    w.assign(0.0)
    assert ad.Session(graph).run([y, ad.symbolic_gradients(y, w)], {x: 1}) == [1.5, 0.75]


@pytest.mark.parametrize("transform", [ad.jit, ad.checkpoint, ad.vmap])
def test_a_block_sees_the_reads_of_a_transformed_function(graph, transform):
    w = ad.Variable([1.0, 2.0])
    penalty = transform(lambda w: w**2)
    penalty(w)
    with graph.scope():
        y = penalty(w)
    w.assign([3.0, 4.0])
    assert list(ad.Session(graph).run(ad.symbolic_gradients(y, w))) == [6, 8]


def test_a_history_that_was_forgotten_is_refused(graph):
    w = ad.Variable(1.0)
    large = np.sum(w * np.ones(1 << 21))
    assert float(large) == 1 << 21
    with pytest.raises(ad.Error, match="graph.scope"):
        graph.constant(1.0) + large


def test_eager_code_is_as_it_was_beside_a_graph(graph):
    w = ad.Variable([1.0, 2.0])
    w[0] = w[1] + 1
    w.assign_sub(w / 2)
    copy = ad.Variable(w * 2)
    assert (np.asarray(w).tolist(), copy.tolist(), bool(w[0] > 1)) == ([1.5, 1], [3, 2], True)
    for gradient in (ad.grad(lambda x: x @ w)(np.ones(2)), ad.jit(ad.grad(lambda x: x @ x / 2))(w * 1)):
        assert type(gradient) is np.ndarray and list(gradient) == [1.5, 1]


def test_feeding_a_variable_leaves_it_alone(graph):
    v = ad.Variable(1.0)
    assert (ad.Session(graph).run(v * graph.constant(2.0), {v: 5}), float(v)) == (10, 1)


def test_misuse(graph):
    v, x = ad.Variable([1.0, 2.0]), graph.placeholder(float, (None,))
    with pytest.raises(ad.Error, match="made at once"):
        ad.Session(graph).run(targets=[v.assign([1.0, 2.0])])
    with pytest.raises(ad.Error, match="shape"):
        v.assign(graph.placeholder(float, 3))
    with pytest.raises(ad.Error, match="assigned shape"):
        ad.Session(graph).run(v.assign(x), {x: np.ones(3)})
    with pytest.raises(ad.Error, match="in place"):
        v[0] = graph.constant(1.0)
    assert v.tolist() == [1, 2]


def test_an_expression_from_before_the_graph_is_followed():
    w = ad.Variable(0.5)
    scale = np.exp(w)
    graph = ad.Graph()
    x = graph.placeholder(float, ())
    assert ad.Session(graph).run(ad.symbolic_gradients(scale * x + w, w), {x: 1}) == pytest.approx(math.exp(0.5) + 1)


def test_a_conversion_from_before_the_graph_is_refused():
    w = ad.Variable(0.5)
    scale = math.exp(w)
    x = ad.Graph().placeholder(float, ())
    with pytest.raises(ad.Error, match="plain numbers"):
        ad.symbolic_gradients(scale * x + w, w)


def test_looking_at_a_variable_or_differentiating_it_first_costs_a_graph_nothing():
    w, data = ad.Variable([1.0, 2.0]), np.array([3.0, 4.0])
    expected = ad.grad(lambda w: w @ data)(w)
    print(w, float(w[0]))
    assert np.allclose(w, [1, 2]) and w[0] > 0
    graph = ad.Graph()
    gradient = ad.symbolic_gradients(graph.constant(1.0) * (w @ data), w)
    w.assign([-1.0, 0.0])
    assert list(ad.Session(graph).run(gradient)) == list(expected)


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    "factor",
    [
        lambda w: max(w, 0.0),
        lambda w: min(w, 0.0),
        lambda w: 2.0 if w else 3.0,
        lambda w: int(w),
        lambda w: len(range(round(w))),
        lambda w: [1.0, 2.0][np.argmax(w * np.array([1, -1]) - [0.5, 0])],
    ],
)
def test_a_decision_holds_for_as_long_as_it_comes_out_the_same(factor, before):
    w = ad.Variable(1.0)
    decided = factor(w) if before else None
    graph = ad.Graph()
    x, session = graph.placeholder(float, ()), ad.Session(graph)
    y = x * (decided if before else factor(w))
    w.assign(1.25)
    assert session.run(y, {x: 1}) == factor(np.float64(1.25))
    other = 0.0 if factor(np.float64(-1)) == factor(np.float64(1)) else -1.0
    with pytest.raises(ad.Error, match="come out otherwise"):
        session.run(y, {x: 1, w: other})
    w.assign(other)
    with pytest.raises(ad.Error, match="come out otherwise"):
        session.run(y, {x: 1})


def test_an_assignment_that_has_happened_already_cannot_be_run(graph):
    step = ad.Variable(0.0)
    count = step.assign_add(1)
    assert count == 1
    for use in (lambda: ad.Session(graph).run([count]), lambda: graph.constant(1.0) * count):
        with pytest.raises(ad.Error, match="made at once"):
            use()
    with graph.scope():
        count = step.assign_add(1)
    assert [ad.Session(graph).run(count) for _ in range(2)] == [2, 3]


def test_an_expression_is_plain_data_to_tapes_and_transforms():
    w = ad.Variable([1.0, 2.0])
    double = w * 2

    def loss(x):
        return np.sum(np.dot(x, double) * double**2)

    def with_own_variable(x):
        return x * np.sum(ad.Variable([1.0, 2.0]) * 2)

    fast = ad.jit(ad.grad(loss))
    for gradient in (ad.grad(loss)(np.ones(2)), fast(np.ones(2)), fast(double), ad.vmap(loss)(np.eye(2))):
        assert type(gradient) is np.ndarray and list(gradient) == [40, 80]
    assert fast.explain(double).compiled
    assert ad.jit(with_own_variable)(2.0) == 12 and ad.jit(with_own_variable).explain(2.0).compiled


def test_an_old_value_that_was_kept_is_never_taken_for_the_variable():
    w = ad.Variable([1.0])
    copied, scaled = w.copy(), w * 1
    graph = ad.Graph()
    distance = np.sum((graph.constant(1.0) * w - copied) ** 2)
    w.assign([3.0])
    for use in (lambda: ad.Session(graph).run(distance), lambda: distance + scaled):
        with pytest.raises(ad.Error, match="graph.constant"):
            use()
    assert ad.Session(graph).run(w - graph.constant(scaled)) == 2


def test_item_and_tolist_give_pythons_numbers():
    w = ad.Variable([1.0, 2.0])
    assert json.dumps([w.tolist(), np.sum(w).item(), (w > 1).tolist()]) == "[[1.0, 2.0], 3.0, [false, true]]"
