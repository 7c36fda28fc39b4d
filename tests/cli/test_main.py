import json
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import autodiff
from autodiff.cli import main, output
from autodiff.cli.expression import FUNCTIONS
from gradients import registry

MODEL = """\
import math
import numpy as np
import gradients

def loss(x): return np.sum(np.sin(x))
def dloss(x): return np.cos(x)
def wrong(x): return np.cos(x) * np.where(np.arange(x.size).reshape(x.shape) == 1, 2, 1)
def hessian(x): return np.diag(-np.sin(x))
def captured(x): return math.exp(x[0]) * x[1]
def kinked(x): return np.sum(np.abs(x))
def vector(x): return np.sin(x)
def nothing(x): pass
def broken(x): return 1 / 0
def fit(w, data): return np.sum(np.log(w) * data)
def chatty(x): print("step"); return x * x
def pair(x): return loss(x), dloss(x)
def wrong_pair(x): return loss(x), 2 * dloss(x)
size = 3
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        sys.modules.pop("model", None)
        return main(shlex.split(line)), *capsys.readouterr()

    yield run
    sys.modules.pop("model", None)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("model.py:loss --at -1,2,3", 0, "PASS"),
        ("model:loss --grad dloss --at 1 -2 3", 0, "Claim: dloss"),
        ("model.py:loss --grad model.py:wrong --at 1,2,3", 1, "x[1]"),
        ("model.py:kinked --at 0,1", 3, "kink"),
        ("model.py:captured --at 1,2 --order 2 --compiled", 0, "jit, order 2"),
        ("model.py:loss --hessian hessian --at 1,2", 0, "hessian, order 2"),
        ("model.py:vector --jacobian --shape 2x3 --dtype complex64", 0, "(2, 3)"),
        ("model.py:fit --shape 3 --bounds 1 2 --seed 4 --at 1,2,3 --argnums 0 1", 0, "in w, data"),
        ("model.py:fit --at data=2,w=3", 0, "in w of"),
        ("--expr sin(x)*y", 0, "d/dx = y*cos(x)"),
        ("--expr '-atan2(x, y)**2.5 / pi + max(x, y)' --at y=2,x=1 --order 2", 0, "agrees with SymPy"),
        ("--expr abs(x) --at 0", 3, "kink"),
        # Digits that are lost, by cancellation or in a sum, and slopes that are tiny or beyond the range of floats.
        ("--expr x/sin(x) --at 1e-9", 0, "agrees with SymPy"),
        ("--expr tanh(x+99)+y --at 1,1", 0, "agrees with SymPy"),
        ("--expr cos(x+1e29) --at 1", 3, "rounding in the formula"),
        ("--expr x**x --at 1e-200", 3, "agrees with SymPy"),
        ("--expr 1/x --at 1e-200", 3, "range of floats"),
        # Singular parts.
        ("--expr sqrt(x-x)", 3, "no finite derivative"),
        ("--expr acos(1+x) --at 0", 3, "no finite derivative"),
        ("--expr x*max(x,x) --order 2", 3, "kink"),
        # On the whole of these, SymPy would not finish.
        ("--expr (x+x)**10**20 --at 0.3", 0, "agrees with SymPy"),
        ("--expr " + "sqrt(tanh(" * 15 + "x" + "))" * 15 + " --at 1", 0, "agrees with SymPy"),
        ("--ops --only numpy.tanh?$", 0, "PASS: 2 pass"),
        ("--help", 0, "examples:"),
    ],
)
def test_verdicts(run, line, status, words):
    found, out, _ = run(line)
    assert found == status and words in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gone.py:loss --at 1", "there is no file gone.py"),
        ("gone.module:loss --at 1", "there is no module gone.module"),
        ("model.py --at 1", "file.py:function"),
        ("model.py:los --at 1", "did you mean 'loss'"),
        ("model.py:size --at 1", "not a function"),
        ("model.py:loss --at gone.npy", "gone.npy: No such file"),
        ("model.py:loss", "--at"),
        ("model.py:vector --at 1,2", "shape (2,), not a real scalar"),
        ("model.py:nothing --at 1", "it is None"),
        ("model.py:broken --at 1", "broken raised ZeroDivisionError"),
        ("model.py:loss --grad broken --at 1", "model.py:13"),
        ("model.py:loss --grad loss --at 1,2", "shape (), where (2,)"),
        ("model.py:fit --at 1,2", "'data'"),
        ("model.py:loss --at 1,nan", "x[1] = nan"),
        ("model.py:loss --shape 3,-1", "not a shape"),
        ("model.py:loss --shape 3 --bounds 2 1", "the lower first"),
        ("model.py:loss --at 1 --json gone/out.json", "cannot write"),
        ("--ops --at 1", "cannot be used with --ops"),
        ("--ops --only nothing-like-it", "no entry"),
        ("--expr x*y --at 1", "each of x, y"),
        ("""--expr x --at '{"x": {"a": 1}}'""", "one finite real number"),
        ("--expr x --bounds -1e308 1e308", "two finite numbers"),
        ("--expr x^2", "**"),
        ("--expr 2x", "2*x"),
        ("--expr x+9**9**9", "not finite"),
        ("--expr " + "+" * 400 + "x", "may nest"),
        ("--expr '1if x else y'", "not allowed"),
        ("--expr " + "x+" * 300 + "x", "limit is 500"),
        ("--expr " + "~" * 400 + "x", "not allowed"),
    ],
)
def test_each_mistake_gets_one_message_and_no_traceback(run, line, words):
    status, _, err = run(line)
    assert status == 2 and words in err
    assert "Traceback" not in err and str(Path(autodiff.__file__).parent) not in err


@pytest.mark.parametrize("formula", ["open('made', 'w')", "x.real", "x[0]", "[x for x in y]", "lambda: x", "'a' * x"])
def test_a_formula_is_never_run_as_python(run, formula):
    status, _, err = run(f"--expr {shlex.quote(formula)}")
    assert status == 2 and "not allowed" in err and not Path("made").exists()


def test_a_formula_shows_up_a_wrong_rule(run, monkeypatch):
    sine = autodiff.custom_gradient(lambda x: (np.sin(x), lambda g: g * np.cos(x) * (1 + 1e-9)))
    sine.nin = 1
    monkeypatch.setitem(FUNCTIONS, "sin", (sine, "sin"))
    status, out, _ = run("--expr x*sin(x) --at 1")
    assert status == 1 and "differs from SymPy" in out


def test_a_failure_ends_with_a_command_that_repeats_it(run):
    _, out, _ = run("model.py:loss --grad wrong --shape 4 --seed 5 --json out.json")
    assert run(out.splitlines()[-1].removeprefix("Reproduce: gradient-check ")) == (1, out, "")


def test_ops_checks_a_users_rule(run):
    Path("model.py").write_text(MODEL + "gradients.register(vector, lambda g, x, out: -g * np.cos(x))\n")
    status, out, _ = run("--ops model.py --only model")
    registry.remove(sys.modules["model"].vector)
    assert status == 1 and "model.vector" in out and "wrong sign" in out


def test_report_files(run):
    np.save("point.npy", np.full((2, 3), 0.5))
    assert run("model.py:loss --grad wrong --at point.npy --json a.json --junit a.xml --html a.html")[0] == 1
    assert json.loads(Path("a.json").read_text())["checks"][0]["wrong_entries"] == [[0, 1]]
    suite = ElementTree.parse("a.xml").find("testsuite")
    assert suite.get("failures") == "1" and "x[0, 1]" in suite.find("testcase/failure").text
    page = Path("a.html").read_text()
    assert page.count("<circle") > 20 and page.count("<title>x[") == 6
    assert 'class="WRONG" x="26" y="0"' in page and "http" not in page and "<script" not in page


def test_json_on_standard_output_is_nothing_else(run):
    assert json.loads(run("model.py:chatty --at 2 --json -")[1])["verdict"] == "pass"


def test_a_terminal_gets_a_table_and_a_progress_bar(run, monkeypatch):
    monkeypatch.setattr(output, "QUIET_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    _, out, err = run("model.py:loss --grad wrong --at 1,2,3")
    assert "─" in out and "x[1]" in out and "Evaluating model.py:loss" in err


def test_a_small_check_imports_nothing_heavy(run):
    script = "import sys; from autodiff.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", script, "model.py:loss", "--at", "1,2"]
    words = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "PASS:" in words and not words & {"scipy", "sympy", "llvmlite", "rich", "hypothesis"}


def test_scipys_value_and_gradient_form(run):
    assert run("model.py:pair --at 1,2")[0] == run("model.py:pair --at 1,2 --grad true")[0] == 0
    assert run("model.py:wrong_pair --at 1,2")[0] == 1
    status, _, complaint = run("model.py:wrong_pair --at 1,2 --jacobian")
    assert status == 2 and "--grad true" in complaint


def test_version(run):
    assert run("--version")[:2] == (0, f"gradient-check {autodiff.__version__}\n")
