import copy
import dataclasses
import io
import json
import math
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import autodiff as ad
import gradients
from autodiff.session.saving import operations
from autodiff.session.saving.archive import VERSION
from gradients.sampling import sample_case

KEPT = sorted((Path(__file__).parent / "saved").glob("*.graph"))


@dataclasses.dataclass
class State:
    total: float
    count: float


def model(rows):
    """One of each kind of node."""
    graph, other = ad.Graph(), ad.Graph()
    x = graph.placeholder(float, (rows, 3), name="x")
    w, step = ad.Variable([0.5, -1.0, 2.0], name="w"), ad.Variable(0, trainable=False, name="step")
    a = other.placeholder(float, name="a") if rows is None else other.placeholder(float, rows, name="a")
    soft = other.function([a], {"y": np.logaddexp(a, 0) * ad.Variable(1.5)}, name="soft")
    with graph.scope("layer") as scope:
        z = scope.result(soft(np.tanh(x @ w + np.array(0.25)) * np.broadcast_to(2.0, ()))["y"])
    last, _ = ad.scan(lambda s, row: (State(s.total * w[0] + row, s.count + 1), None), State(0.0, 0.0), z)
    root = ad.while_loop(lambda r: np.abs(r * r - z[0]) > 1e-13, lambda r: (r + z[0] / r) / 2, z[0])
    side = ad.cond(root > 1, lambda v: np.sin(v), lambda v: v * np.sum(z), root)
    norms = graph.call(ad.vmap(lambda row: np.linalg.norm(row * w)), x)
    _, size = np.linalg.slogdet(x.T @ x + np.eye(3))
    tail = np.sum(x[x.shape[0] // 2 :, ..., ::-1].reshape(-1).astype(np.float32), dtype=float) / x.shape[0]
    parts = [last.total / last.count, side, np.mean(norms), size, tail, np.minimum(graph.constant(2.0), np.inf)]
    loss = graph.named("loss", sum(parts) + np.abs(1j * w[1]) + np.sum(w[[0, 0, 2]] ** 2))
    slope = graph.named("slope", ad.symbolic_gradients(loss, w))
    graph.named("curvature", ad.symbolic_gradients(slope, w, np.array([1.0, 0.0, 0.0])))
    with graph.scope():
        count = step.assign_add(1)
    with graph.control_dependencies(count):
        graph.named("train", w.assign_sub(0.01 * slope))
    return graph


FEEDS = {"x": np.arange(12.0).reshape(4, 3) / 7 - 0.5}


def run(graph):
    session = ad.Session(graph)
    steps = [session.run(["loss", "slope", "curvature"], FEEDS, targets="train") for _ in range(2)]
    return ad.tree.ravel([steps, graph.variables["w"], graph.variables["step"]])[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.graph"


@pytest.fixture
def small(path):
    graph = ad.Graph()
    x, w = graph.placeholder(float, 3, "x"), ad.Variable(np.arange(3.0), name="w")
    graph.named("y", ad.scan(lambda total, row: (np.abs(total) + row, None), 0.0, x * w)[0])
    graph.save(path)
    return graph


@pytest.mark.parametrize("rows", [4, None])
def test_a_loaded_graph_has_the_same_names_values_and_gradients(rows, path, tmp_path):
    graph = model(rows)
    graph.save(path)
    loaded = ad.Graph.load(path)
    assert sorted(loaded) == sorted(graph) and list(loaded.variables) == list(graph.variables)
    assert not loaded.variables["step"].trainable
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert_array_equal(run(loaded), run(graph))
    assert (loaded["loss"] * 2).name not in set(graph)


def test_another_process_loads_it(small, path):
    code = f"import autodiff as ad; print(ad.Session(ad.Graph.load({str(path)!r})).run('y', {{'x': [1, 2, 3]}}))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip() == "8.0"


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_graphs_and_their_functions_pickle_with_their_variables(small, clone):
    graph, function, w = clone((small, small.function(["x"], {"y": "y"}), small.variables["w"]))
    w.assign([1.0, 1.0, 1.0])
    assert ad.Session(graph).run("y", {"x": [1, 2, 3]}) == function([1.0, 2.0, 3.0])["y"] == 6
    assert small.variables["w"].tolist() == [0, 1, 2]


def test_a_nan_in_a_loaded_gradient_is_still_treated_with_care(path):
    graph = ad.Graph()
    x = graph.placeholder(float, (), "x")
    graph.named("slope", ad.symbolic_gradients(np.sqrt(x) - np.sqrt(x), x))
    graph.save(path)
    with pytest.raises(ad.NaNGradientError):
        ad.Session(ad.Graph.load(path)).run("slope", {"x": 0})


def test_a_frozen_variable_is_still_refused_after_loading(path):
    graph, w = ad.Graph(), ad.Variable(1.0, name="w")
    graph.named("y", graph.constant(1.0) * w * math.exp(w))
    graph.save(path)
    loaded = ad.Graph.load(path)
    assert ad.Session(loaded).run("y") == pytest.approx(math.e)
    loaded.variables["w"].assign(2.0)
    with pytest.raises(ad.Error, match="plain numbers"):
        ad.Session(loaded).run("y")


def test_a_node_that_cannot_be_saved_is_named_and_the_old_file_is_kept(small, path):
    before = path.read_bytes()
    small.named("clipped", ad.custom_gradient(lambda x: (x, lambda g: g))(small["y"]))
    with pytest.raises(ad.Error, match=r"(?s)test_saving.py.*'clipped' cannot be saved"):
        small.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_write_that_fails_leaves_the_old_file(small, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    small.variables["w"].assign([5.0, 5.0, 5.0])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space.*model.graph"):
        small.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_damage_to_any_byte_is_refused_or_harmless(small, path):
    whole = path.read_bytes()
    damaged = [whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(len(whole))]
    for data in [*damaged, *(whole[:size] for size in range(0, len(whole), 37)), pickle.dumps(1), b"a,b\n1,2\n"]:
        path.write_bytes(data)
        try:
            loaded = ad.Graph.load(path)
        except ad.Error:
            continue
        assert loaded.function(["x"], "y")([1.0, 2.0, 3.0]) == 8


def rewrite(path, change=lambda document: None, array=None):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(document := json.loads(members["graph.json"]))
    members |= {"graph.json": json.dumps(document)} | ({} if array is None else {"arrays/0.npy": array})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def node(document, op):
    return next(x for x in document["graphs"][0]["nodes"] if x["op"] == op)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.update(version=VERSION + 1), "upgrade"),
        (lambda x: x.update(format="other"), "not a saved graph"),
        (lambda x: node(x, "numpy.multiply").update(op="os.getcwd"), "no built-in rule"),
        (lambda x: node(x, "numpy.multiply").update(op="numpy.load"), "no built-in rule"),
        (lambda x: node(x, "numpy.multiply")["results"][0].update(shape=[300]), "against what the file says"),
        (lambda x: node(x, "placeholder")["results"][0].update(shape=[10**9] * 3), "no shape"),
        (lambda x: node(x, "placeholder")["results"][0].update(dtype="object"), "no dtype"),
        (lambda x: node(x, "scan")["keywords"].update(length=300), "do not go together"),
        (lambda x: x["graphs"][0]["nodes"].reverse(), "damaged"),
    ],
)
def test_a_file_that_says_the_impossible_is_refused(small, path, change, message):
    rewrite(path, change)
    with pytest.raises(ad.Error, match=message):
        ad.Graph.load(path)


def test_a_pickled_array_and_an_oversized_file_are_refused(small, path):
    for array, message in ((np.array([None]), "damaged"), (np.zeros(10**6), "max_bytes")):
        np.save(file := io.BytesIO(), array)
        rewrite(path, array=file.getvalue())
        with pytest.raises(ad.Error, match=message):
            ad.Graph.load(path, max_bytes=10**6)


ENTRIES = {name: entry for name, entry in gradients.table().items() if entry.sample and entry.kind != "registered"}


@pytest.mark.filterwarnings("ignore")
def test_each_function_of_the_table_comes_back_the_same_or_is_refused():
    refused, count = [], 0
    for name, entry in ENTRIES.items():
        if entry.always:  # Solvers hold Python functions.
            continue
        function, point = sample_case(entry, 0)
        graph = ad.Graph()
        inputs = [graph.placeholder(x.dtype, x.shape) for x in point]
        try:
            original = graph.function(inputs, graph.call(function, *inputs))
        except (ad.Error, ValueError, ZeroDivisionError):  # It needs to look at values.
            continue
        try:
            loaded = pickle.loads(pickle.dumps(original))
        except ad.Error as error:
            assert "cannot be saved" in str(error), name
            refused.append(name)
            continue
        assert_array_equal(loaded(*point), original(*point), name)
        count += 1
    assert count > 600 and not [name for name in refused if name.startswith("numpy.")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kept", KEPT, ids=lambda kept: kept.name)
def test_what_a_release_saved_still_gives_what_it_gave(kept):
    """Never make these files again. Each `expected/...` is what `found/...` gave in the release that saved it."""
    graph = ad.Graph.load(kept)
    names = [name.removeprefix("expected/") for name in graph if name.startswith("expected/")]
    found, expected = (graph.function([], [f"{side}/{name}" for name in names])() for side in ("found", "expected"))
    assert names
    for name, x, y in zip(names, found, expected):
        assert_allclose(np.asarray(x), y, rtol=1e-7, atol=1e-9, err_msg=name)


def test_the_kept_files_use_every_listed_operation():
    text = "".join(zipfile.ZipFile(kept).read("graph.json").decode() for kept in KEPT)
    assert not [name for name in operations.KEYWORDS if f'"op":"{name}"' not in text]
