import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

import autodiff as ad
from autodiff.graph import picture

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def labels(dot):
    return re.findall(r'^n\d+ \[label="(.*?)", tooltip', dot, re.MULTILINE)


def test_scopes_and_loops_are_clusters_and_the_file_is_saved(tmp_path):
    graph = ad.Graph()
    x = graph.placeholder(float, (), "x")
    with graph.scope("layer"):
        y = np.tanh(x * ad.Variable(1.0, name="w"))
    with graph.control_dependencies(y):
        ad.while_loop(lambda c: c < 9, lambda c: c * 2, x)
    dot = graph.to_dot(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text() == dot
    assert set(re.findall(r'cluster_\d+ { label="(.*?)"', dot)) == {"layer", "while_loop", "test", "body"}
    assert {label.split("\\")[0] for label in labels(dot)} == {"x", "w", "multiply", "tanh", "less", "results"}
    assert dot.count("dashed") == 1


@pytest.mark.parametrize("scope", ["", "step", "step {}!"])
def test_ten_thousand_nodes_fold_and_none_is_lost(scope):
    graph = ad.Graph()
    y = graph.placeholder(float, 3)
    for step in range(2500):
        with graph.scope(scope.format(step)):
            y = np.cos(np.sin(y) * y + 1)
    found = labels(graph.to_dot())
    counts = [re.search(r"([\d,]+) nodes", label) for label in found]
    assert 1 < len(found) <= picture.LIMIT
    assert sum(int(count[1].replace(",", "")) if count else 1 for count in counts) == len(graph) == 10_001


@needs_graphviz
def test_users_text_is_shown_as_text():
    graph, names = ad.Graph(), ['a"]; b [label="c', "<b>&amp;", "\\N\\", "温度"]
    for name in names:
        with graph.scope(name):
            graph.placeholder(float, (), name)
    graph.placeholder(float, (), "two\nlines\0")
    shown = [x.text for x in ElementTree.fromstring(graph._repr_svg_()).findall(".//{*}text")]
    assert [shown.count(name) for name in (*names, "two?lines?")] == [2, 2, 2, 2, 1]


def test_a_tape_is_grouped_by_function_and_its_loops_fold():
    def iterate(x):
        for _ in range(5000):
            x = np.sin(x) * 2
        return x

    with ad.Tape() as tape:
        x = tape.watch(1.0)
        y = iterate(x)
    dot = tape.to_dot()
    assert 'label="iterate"' in dot and sum("5,000 nodes" in label for label in labels(dot)) == 2
    tape.gradient(y, x)
    with pytest.raises(ad.Error, match="freed"):
        tape.to_dot()


def test_an_empty_graph():
    assert labels(ad.Graph().to_dot()) == []
