"""Exact, compiled derivatives of NumPy and SciPy code as it is written."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autodiff import tree
from autodiff.tape.variable import Variable
from autodiff.tensor import processors as _processors  # noqa: F401  (It tells threadpoolctl of our pool.)
from autodiff.tensor.tensor import Tensor
from autodiff.transforms.custom_gradient import custom_gradient
from autodiff.transforms.derivatives import grad, hessian, hvp, jacobian, jvp, stop_gradient, value_and_grad, vjp
from autodiff.transforms.tape import Tape
from autodiff.transforms.vmap import vmap
from gradients import Error, LostGradientError, NaNGradientError, NoRuleError, UnsupportedError
from gradients.registry import load_on_use

if TYPE_CHECKING:
    from autodiff import ops
    from autodiff.check import check_gradient, numerical_gradient
    from autodiff.check.graphs import check_graph
    from autodiff.parallel import ParallelDevice, data_parallel
    from autodiff.session.control import cond, scan, while_loop
    from autodiff.session.gradients import symbolic_gradients
    from autodiff.session.graph import Graph
    from autodiff.session.session import Session
    from autodiff.symbolic import from_sympy, to_sympy
    from autodiff.transforms.checkpoint import checkpoint
    from autodiff.transforms.differenced import by_differences
    from autodiff.transforms.jit import NotCompiledWarning, jit
    from autodiff.transforms.taylor.jets import jet
    from autodiff.transforms.taylor.laplacians import laplacian

__version__ = "0.1.0"

load_on_use("scipy.optimize", "autodiff.solvers.optimize")
load_on_use("scipy.integrate", "autodiff.solvers.integrate")
load_on_use("scipy.sparse", "autodiff.solvers.sparse")
load_on_use("autodiff.ops", "autodiff.ops")

# Loaded on first use, since they bring the compiler, SciPy or SymPy with them.
_LAZY = {
    "jit": "transforms.jit",
    "NotCompiledWarning": "transforms.jit",
    "check_gradient": "check",
    "numerical_gradient": "check",
    "check_graph": "check.graphs",
    "Graph": "session.graph",
    "Session": "session.session",
    "to_sympy": "symbolic",
    "from_sympy": "symbolic",
    "by_differences": "transforms.differenced",
    "checkpoint": "transforms.checkpoint",
    "jet": "transforms.taylor.jets",
    "laplacian": "transforms.taylor.laplacians",
    "ParallelDevice": "parallel",
    "data_parallel": "parallel",
    "scan": "session.control",
    "while_loop": "session.control",
    "cond": "session.control",
    "symbolic_gradients": "session.gradients",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "testing"):
        return importlib.import_module(f"autodiff.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'autodiff' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"autodiff.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


__all__ = [
    "Error",
    "Graph",
    "LostGradientError",
    "NaNGradientError",
    "NoRuleError",
    "NotCompiledWarning",
    "ParallelDevice",
    "Session",
    "Tape",
    "Tensor",
    "UnsupportedError",
    "Variable",
    "by_differences",
    "check_gradient",
    "check_graph",
    "checkpoint",
    "cond",
    "custom_gradient",
    "data_parallel",
    "from_sympy",
    "grad",
    "hessian",
    "hvp",
    "jacobian",
    "jet",
    "jit",
    "jvp",
    "laplacian",
    "numerical_gradient",
    "ops",
    "scan",
    "stop_gradient",
    "symbolic_gradients",
    "to_sympy",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
