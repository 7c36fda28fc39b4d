"""`eigh` and `svd` of small real matrices. NumPy is left to say what becomes of those that LAPACK cannot take."""

from __future__ import annotations

import math

from autodiff.compiler.front.algebra import reduce
from autodiff.compiler.front.products import call
from autodiff.compiler.front.reals import NoKernel, both, equal, real_function, where
from autodiff.compiler.front.terms import STATUS, Routine, Shape, Term
from autodiff.compiler.front.values import Tentative, Value
from autodiff.compiler.front.views import swap_last
from autodiff.compiler.native.spectra import LARGEST


def _decomposed(name: str, a: Value, options: tuple, *cores: Shape) -> Tentative:
    if not isinstance(a, Term) or a.size == 0 or max(a.shape[-2:]) > LARGEST:
        raise NoKernel
    batch, finite = a.shape[:-2], real_function("isfinite", [a])
    layouts = *(((*batch, *core[::-1]), a.dtype) for core in cores), ((*batch, 1), STATUS)
    routine = Routine(name, (a.dtype, math.prod(batch), *options), (), layouts, 500 * a.size)
    *results, status = call(routine, swap_last(where(finite, a, 0)))
    holds = both(reduce("bitwise_and", finite), reduce("bitwise_and", equal(status, 0)))
    return Tentative([swap_last(x) if len(core) == 2 else x for x, core in zip(results, cores)], holds)


def eigh(a: Value, lower: bool) -> Tentative:
    n = a.shape[-1]
    return _decomposed("eigh", a, (n, lower), (n,), (n, n))


def svd(a: Value, full: bool) -> Tentative:
    (m, n), count = a.shape[-2:], min(a.shape[-2:])
    return _decomposed("svd", a, (m, n, bool(full)), (m, m if full else count), (count,), (n if full else count, n))
