import ctypes
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import autodiff as ad

pytestmark = pytest.mark.skipif(sys.platform == "win32" or not shutil.which("cc"), reason="needs a C compiler")

RNG = np.random.default_rng(0)
DATA, LABELS, WIDE = RNG.normal(size=(3000, 20)), RNG.random(3000), RNG.normal(size=(300, 300))


def linked(tmp_path, fast, *args, **options):
    """The exported function, called with NumPy's arrays. It may use no symbol beyond the C library's."""
    fast.export(tmp_path / "model", *args, **options)
    strict = ["-Wl,--no-undefined"] * (sys.platform == "linux")
    subprocess.run(["cc", "-shared", *strict, "model.o", "-lm", "-o", "model.so"], cwd=tmp_path, check=True)
    function, likes = ctypes.CDLL(str(tmp_path / "model.so")).model, ad.tree.leaves(fast(*args))

    def call(*args):
        given = [np.array(x, order="C") for x in ad.tree.leaves(args) if type(x) is not int]
        results = [np.empty(np.shape(y), np.result_type(y)) for y in likes]
        return function(*[ctypes.c_void_p(x.ctypes.data) for x in given + results]), results

    return call


def recurrence(w):
    state, total = 1.0, 0.0
    for x in LABELS[:500]:
        state = w[0] + w[1] * np.tanh(state * x)
        total += state**2
    return total


def newton(a):
    return ad.while_loop(lambda r: np.abs(r * r - a) > 1e-13, lambda r: (r + a / r) / 2, a)


CASES = {
    "logistic": (lambda w: np.sum(np.logaddexp(0, DATA @ w) - LABELS * (DATA @ w)), RNG.normal(size=20)),
    "products": (lambda a: np.sum(np.sin(a @ WIDE)) + np.linalg.slogdet(a)[1], RNG.normal(size=(300, 300))),
    "fourier": (lambda x: np.sum(np.abs(np.fft.rfft(x)) ** 2 * LABELS[:513]), RNG.normal(size=(8, 1024))),
    "loop": (recurrence, np.array([0.1, 0.8])),
    "while": (newton, 2.0),
    "special": (lambda x: np.sum(special.gammaln(x) + special.erf(x)), np.array([0.5, 3.0, 20.0])),
    "single": (lambda p: np.sum(p["w"] ** 2 * p["rate"]), {"w": np.ones(5, np.float32), "rate": 0.3, "name": "a*/"}),
    "complex": (lambda z: np.sum(np.abs(z * z + 1j)), np.array([1 + 2j, 3 - 1j])),
    "many floats": (lambda xs: sum(x * x for x in xs[1:]), [1.5] * 12),
    "object": (lambda p: p.a * np.sum(p.b), SimpleNamespace(a=2.0, b=np.ones((2, 3), order="F"), unused=1.0)),
}


@pytest.mark.parametrize("name", CASES)
def test_c_gives_the_bits_that_jit_gives(name, tmp_path):
    f, point = CASES[name]
    fast = ad.jit(ad.value_and_grad(f))
    call, other = linked(tmp_path, fast, point), ad.tree.map(lambda x: x * 1.25, point)
    with ThreadPoolExecutor(3) as threads:
        for x, (status, results) in zip([point, other] * 3, threads.map(call, [point, other] * 3)):
            assert status == 0
            for found, expected in zip(results, ad.tree.leaves(fast(x)), strict=True):
                assert_array_equal(found, expected)


def test_a_c_program_links_with_the_header_and_libm_alone(tmp_path):
    def loss(x, power, weights):
        return np.sum(weights["*/ é\n??/"] * np.exp(x) ** power)

    ad.jit(ad.value_and_grad(loss)).export(tmp_path / "loss", np.zeros(2), 2, weights={"*/ é\n??/": 1.0})
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "loss.h"
        int main(void) {
            double x[2] = {0, 1}, weight = 3, value, slope[2];
            int status = loss(x, &weight, &value, slope);
            printf("%.17g %.17g %.17g", value, slope[0], slope[1]);
            return status;
        }""")
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "main.c", "loss.o", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True).split()
    assert_allclose(list(map(float, printed)), [3 + 3 * np.e**2, 6, 6 * np.e**2])


def test_another_path_or_a_failed_check_is_a_status_and_never_a_wrong_number(tmp_path):
    def f(a, x):
        if x[0] > 0:
            return np.linalg.solve(a, x)
        return np.sort(x)[::-1].copy()

    call = linked(tmp_path, ad.jit(f), np.eye(2), np.ones(2))
    assert call(2 * np.eye(2), np.ones(2))[1][0].tolist() == [0.5, 0.5]
    status, (result,) = call(np.eye(2), np.array([-1.0, 3.0]))
    assert status > 0 or result.tolist() == [3, -1]
    singular = call(np.zeros((2, 2)), np.ones(2))[0]
    assert f"{singular:3}  Singular matrix" in (tmp_path / "model.h").read_text()


def test_rare_arguments_need_no_scipy(tmp_path):
    x = np.array([-2.5, -0.001, -30.25, 1e-310, 1e305, 0.0, -0.0, -3.0, np.inf, -np.inf, np.nan, 4.0])
    status, results = linked(tmp_path, ad.jit(lambda x: (special.gammaln(x), special.psi(x))), x)(x)
    assert status == 0
    assert_allclose(results[1], special.psi(x), rtol=1e-13)
    assert_allclose(np.delete(results[0], 3), np.delete(special.gammaln(x), 3), rtol=1e-13)  # SciPy overflows there.


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_masked_nan_at_the_example_is_handled(tmp_path):
    fast, x = ad.jit(ad.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)))), np.array([-1.0, 4.0])
    status, (slope,) = linked(tmp_path, fast, x)(x)
    assert (status, slope.tolist()) == (0, [0, 0.25])


def writes(x):
    LABELS[0] = x[0, 0]
    return x


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: np.linalg.eig(x + 0j)[0], r"(?s)test_export.py.*calls Python for eig"),
        (lambda x: special.j0(x), r"(?s)test_export.py.*calls SciPy's .*j0"),
        (lambda x: print(x) or x, "cannot be exported"),
        (lambda x: x * RNG.random(), "cannot be exported"),
        (lambda x: [print(x[0, 0] * i) for i in range(300)] and x, "export"),
        (writes, "changes LABELS"),
    ],
)
def test_what_needs_python_is_refused_and_nothing_is_written(f, reason, tmp_path):
    state, first = RNG.bit_generator.state, LABELS[0]
    with pytest.raises(ad.Error, match=reason):
        ad.jit(f).export(tmp_path / "model", np.eye(2))
    assert not list(tmp_path.iterdir()) and (RNG.bit_generator.state, LABELS[0]) == (state, first)


@pytest.mark.parametrize("stem", ["my-model", "model.o", "exp", "double", "2d"])
def test_a_stem_that_c_cannot_use_is_refused(stem, tmp_path):
    with pytest.raises(ad.Error, match="no name"):
        ad.jit(np.sin).export(tmp_path / stem, 1.0)


@pytest.mark.skipif(platform.machine() != "x86_64" or sys.platform != "linux", reason="runs code for the first x86-64")
def test_code_for_another_processor(tmp_path):
    f, point = CASES["logistic"]
    fast = ad.jit(ad.grad(f))
    assert_allclose(linked(tmp_path, fast, point, cpu="x86-64")(point)[1][0], fast(point), rtol=1e-12)
    fast.export(tmp_path / "arm", point, triple="aarch64-linux-gnu", cpu="cortex-a72")
    assert (tmp_path / "arm.o").read_bytes()[18:20] == (183).to_bytes(2, "little")  # ELF's number for the machine.
    with pytest.raises(ad.Error, match="does not know"):
        fast.export(tmp_path / "other", point, cpu="pentium-99")


def test_a_method_and_python_loops_and_branches_serve_other_values(tmp_path):
    class Model:
        tolerance = 1e-13

        @ad.jit
        def root(self, a):
            r = a if a > 1 else 1.0
            while abs(r * r - a) > self.tolerance:
                r = (r + a / r) / 2
            return r

    call = linked(tmp_path, Model().root, 2.0)
    assert [(status, round(float(r), 9)) for status, (r,) in map(call, (0.25, 81.0))] == [(0, 0.5), (0, 9)]
