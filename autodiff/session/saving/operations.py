"""The names of operations in a saved graph.

A function that NumPy, SciPy or `autodiff.ops` names goes by that name. Any other op has to be listed here, with its
keywords, and from then on this list only grows: if the op is renamed, changed or dropped, give its old name a function
in `RETIRED` that builds the same value. The file that the tests keep uses every name.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable

import numpy as np

import gradients
from autodiff.graph.control.cond import cond
from autodiff.graph.control.for_loop import for_loop
from autodiff.graph.control.scan import scan
from autodiff.graph.control.while_loop import while_loop
from gradients import Entry, Op

CONTROL = {"scan": scan, "for_loop": for_loop, "while_loop": while_loop, "cond": cond}

# By the package that declares them: each op's name, and after a colon its keywords.
_LISTED = {
    "autodiff.graph.control": """
        scan:body,carries,sequences,length,reverse while_loop:test,body,carries cond:if_true,if_false
        for_loop:body,carries,sequences,length,reverse""",
    "gradients.base": """
        all:axis,keepdims any:axis,keepdims argmax:axis,keepdims argmin:axis,keepdims astype:dtype broadcast_to:shape
        concatenate:axis cumsum:axis einsum:labels gather:key imag kink max:axis,keepdims min:axis,keepdims real
        reshape:shape roll:axis,shift scatter_add:key stack:axis stop_gradient sum:axis,keepdims transpose:axes
        update:key where sech_squared""",
    "gradients.numpy_ops.core": """
        accumulate:axis,ufunc argsort:axis,kind bessel_i:order correlate cumprod:axis exponent extreme_at:ufunc
        norm:axis,keepdims partition:axis,kth prod:axis,keepdims recurrence:axis searchsorted:side share_ties:axis
        sinc""",
    "gradients.numpy_ops.fft": "fft:axis,inverse,norm irfft:axis,n,norm rfft:axis,norm",
    "gradients.numpy_ops.linalg": """
        cholesky cofactors det eig eigh:lower inv lstsq:cutoff pinv:cutoff qr:full slogdet solve
        solve_triangular:lower,unit_diagonal solve_vector svd:full""",
    "gradients.scipy_ops.fft": "trigonometric_transform:axis,name,type",
    "gradients.scipy_ops.linalg": """
        cholesky_banded lu_factor matrix_function:arguments,function order_of_swaps:axis,rows polar scipy_eig
        scipy_eigh:driver,lower solve_banded:definite,upper solve_discrete_lyapunov solve_riccati:balanced,discrete
        solve_sylvester solve_toeplitz sqrtm""",
    "gradients.scipy_ops.ndimage": "spline_filter:axis,mode,order",
    "gradients.scipy_ops.signal": "convolution:method,mode lfilter",
    "autodiff.ops": "check_numerics:message,what",
}
KEYWORDS = {
    name: frozenset(filter(None, keywords.split(",")))
    for text in _LISTED.values()
    for name, _, keywords in (item.partition(":") for item in text.split())
}
_PACKAGES = {item.partition(":")[0]: package for package, text in _LISTED.items() for item in text.split()}

RETIRED: dict[str, Callable[..., object]] = {}


@functools.cache
def _declared_in(package: str) -> dict[str, Op]:
    importlib.import_module(package)
    modules = [module for name, module in list(sys.modules.items()) if f"{name}.".startswith(f"{package}.")]
    return {x.name: x for module in modules for x in vars(module).values() if isinstance(x, Op)}


def listed_op(name: str) -> Op | None:
    if name in CONTROL:
        return CONTROL[name]
    return _declared_in(_PACKAGES[name]).get(name) if name in _PACKAGES else None


@functools.cache
def library_entry(name: str) -> Entry | None:
    """The table's own entry for a public name. No name in a file is ever imported."""
    package, _, rest = name.rpartition(".")
    if package in ("numpy", "numpy.linalg", "numpy.fft", "scipy.special"):  # These need only a part of the table.
        entry = gradients.find(getattr(importlib.import_module(package), rest, None))
    else:
        entry = gradients.table().get(name) if package.startswith(("numpy.", "scipy.", "autodiff.ops")) else None
    return entry if entry and entry.kind not in ("registered", "internal") and "._" not in name else None


def name_of(callee: Op | Entry) -> str | None:
    """What a file calls it, if a file may hold it."""
    if isinstance(callee, Entry):
        return callee.name if library_entry(callee.name) is callee else None
    entry = gradients.find(callee.evaluate) if isinstance(callee.evaluate, np.ufunc) else None
    if entry and entry.op is callee and library_entry(entry.name) is entry:
        return entry.name
    return callee.name if listed_op(callee.name) is getattr(callee, "copying", callee) else None
