"""Every stand-in gives what the real function does, or refuses, for calls made from the real signature.

Each function takes a seeded few of its variations, and some functions take one under `jit`. With
`AUTODIFF_ALL_VARIATIONS=1` they all run on the tape, and a tenth under `jit`, which takes about a quarter of an hour.
"""

import os
import random
import re

import numpy as np
import pytest
import scipy

import gradients

from .calls import SAMPLES, Call, Varied, sampled
from .variations import is_safe, with_data, with_options
from .verdicts import REFUSED, RIGHT, Mismatch, judge

EVERYTHING = bool(os.environ.get("AUTODIFF_ALL_VARIATIONS"))

KNOWN = {
    "The library's own result is a fault, or rounding alone": (
        r"fft\.(hfft|ifft2|irfft2) out",
        r"(sqrtm a number|logm single|(sinh|tanh)m tiny|percentile_filter output|periodogram (nfft|one row))",
        r"special\.(comb|tklmbda|_beta_ppf|betainc+inv|_cosine_invcdf|stdtr(it)?|(f|ch|g)dtrix?) (tiny|small|huge)",
        r"(solve_toeplitz|solve_discrete_are|RBFInterpolator) (tiny|large|huge)",
        r"special\._(landau|skewnorm|ncf)\w* (large|huge)",
        r"Spline\.integra\w* (large|huge)",
        r"lambertw tol",
    ),
    "It differs in whether a result is a view, can be written to, or is a 0-d array": (
        r"broadcast_arrays|fractional_matrix_power integers|linalg\.solve overwrite_b",
        r"(median|tensorsolve) a number|(quantile|percentile) axis",
    ),
    "SciPy returns a Python float, where we keep the precision": (r"(linalg\.norm|distance\.\w+) single",),
    "The call means nothing, though the library lets it pass": (
        r"(interp|unwrap) period|unwrap (NaN|.*infinity) of (1|all)",
        r"select default|rotate angle|lfilter a$|gaussian_kde bw_method",
        r"(geomspace|gradient|searchsorted|multivariate_\w+\.\w+|irfft[2n]|powm1) (NaN|.*infinity|lower_limit)",
        r"seuclidean a zero|resample(_poly)? window|Spline k$|splrep (integers|NaN)|splint negated",
        r"RBFInterpolator (NaN|.*infinity)",
        r"scipy\.(linalg|signal|interpolate)\S+ (no rows|one row|a number)",
        r"(qr_multiply|splint|integral|__call__) a batch",
    ),
}
if np.lib.NumpyVersion(scipy.__version__) < "1.16.0":
    KNOWN["SciPy 1.15 makes a real root complex, and the sign of an infinite sum NaN"] = (
        r"sqrtm|logsumexp .*infinity",
    )
_IS_KNOWN = re.compile("|".join(pattern for patterns in KNOWN.values() for pattern in patterns))


@pytest.mark.parametrize("name", SAMPLES)
def test_variations_of_a_call_match_the_plain_one(name):
    rng = random.Random(name)
    bases = sampled(*SAMPLES[name], seed=0)
    calls = [call for base in rng.sample(bases, min(len(bases), 2)) for call in (*with_options(base), *with_data(base))]
    calls = [call for call in calls if is_safe(call) and not _IS_KNOWN.search(f"{name} {call.change}")]
    on_tape = calls if EVERYTHING else rng.sample(calls, min(len(calls), 5))
    compiled = rng.sample(calls, len(calls) // 10) if EVERYTHING else on_tape[: rng.random() < 0.08]
    for call, is_compiled in [*zip(on_tape, [False] * len(on_tape)), *zip(compiled, [True] * len(compiled))]:
        try:
            judge(call, is_compiled)
        except Exception as error:
            error.add_note(f"{name} {call}{' under jit' * is_compiled}")
            raise


def test_the_variations_come_from_the_signature_and_the_docs():
    (base, *_) = sampled(*SAMPLES["scipy.ndimage.gaussian_filter"], seed=0)
    options = [call.kwargs for call in with_options(base)]
    assert any(given.get("mode") == "grid-wrap" for given in options)
    assert any(type(given.get("truncate")) is np.float64 for given in options)


@pytest.mark.parametrize(
    "spoilt",
    [
        lambda a, axis=None: np.sum(a, 0).reshape(1, -1),
        lambda a, axis=None: np.cumsum(a[::-1], axis),
        lambda a, axis=None: np.cumsum(a.astype(np.float32), axis),
        lambda a, axis=None: np.cumsum(a, axis) + (a - gradients.base.arithmetic.stop_gradient(a)),
    ],
    ids=["shape", "value", "dtype", "slope"],
)
def test_a_planted_fault_is_caught(spoilt, monkeypatch):
    call = Call(np.nancumsum, (Varied(np.arange(1.0, 7).reshape(2, 3)),), {"axis": 1})
    assert judge(call) == RIGHT
    monkeypatch.setattr(gradients.lookup(np.nancumsum), "call", spoilt)
    with pytest.raises(Mismatch):
        judge(call)


def test_an_option_that_is_not_handled_is_refused():
    assert judge(Call(np.linalg.qr, (Varied(np.eye(2) + 1),), {"mode": "raw"})) == REFUSED
