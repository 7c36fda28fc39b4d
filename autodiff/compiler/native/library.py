"""The native routines that one module of generated code uses. Ask for a symbol, call it, and append `text()`."""

from collections.abc import Callable
from functools import partial

from numpy.typing import DTypeLike

from autodiff.compiler.native import (
    cholesky,
    complex_systems,
    exponential,
    factorizations,
    foreign,
    fourier,
    products,
    spectra,
    substitution,
    trigonometric,
    workers,
)
from autodiff.compiler.native.assembler import IrValue, Module, Type
from autodiff.compiler.native.special import SPECIAL_FORMULAS

FORMULAS: dict[str, Callable[..., IrValue]] = {
    formula.__name__: formula
    for formula in (
        *(exponential.exp, exponential.exp2, exponential.expm1, exponential.expit, exponential.erf),
        *(exponential.log, exponential.log2, exponential.log10, exponential.log1p, exponential.logaddexp),
        *(exponential.sinh, exponential.cosh, exponential.tanh, exponential.power, exponential.cbrt),
        *(exponential.arcsinh, exponential.arccosh, exponential.arctanh),
        *(trigonometric.sin, trigonometric.cos, trigonometric.tan, trigonometric.arcsin, trigonometric.arccos),
        *(trigonometric.arctan, trigonometric.arctan2, trigonometric.hypot, trigonometric.fmod),
    )
}


class Library(Module):
    """Collects each routine that is asked for, once."""

    def intrinsic(self, name: str, dtype: DTypeLike, width: int, arity: int = 1) -> str:
        """Declare an LLVM intrinsic whose operands and result have one floating type."""
        type = Type.of(dtype, width)
        return self.declare(f"declare {type} @llvm.{name}.{type.suffix}({', '.join([str(type)] * arity)})")

    @staticmethod
    def has_math(name: str) -> bool:
        return name in FORMULAS or name in foreign.C_FUNCTIONS or foreign.special_function(name) is not None

    def formula(self, name: str) -> Callable[..., IrValue] | None:
        """Our own vector code for a ufunc, if we have some."""
        # The formulas need fused multiply-adds. Without the instruction, the C library's functions are faster.
        if name in FORMULAS and (self.host.fma or name not in foreign.C_FUNCTIONS):
            return FORMULAS[name]
        return SPECIAL_FORMULAS.get(name) if self.host.fma else None

    def math(self, name: str, dtype: DTypeLike, width: int, inline: bool = True) -> str | None:
        """A real ufunc of NumPy or `scipy.special` whose operands and result have one type, or None if we lack it.

        A lane's result depends on neither the width nor the other lanes, so a recomputed value has the same bits.
        """
        type = Type.of(dtype, width)
        write: Callable[..., IrValue]
        if formula := self.formula(name):
            write, arity = formula, formula.__code__.co_argcount
        elif name in foreign.C_FUNCTIONS:
            write, arity = partial(foreign.lane_by_lane, partial(foreign.call_c, name)), foreign.C_FUNCTIONS[name][1]
        elif special := foreign.special_function(name):
            write, arity = partial(foreign.lane_by_lane, partial(foreign.call_special, special[0])), special[1]
        else:
            return None
        attribute = "alwaysinline" if inline else "noinline"
        return self.define(f"{name}.{type.suffix}.{attribute}", [type] * arity, write, attribute)

    def parallel_for(self) -> str:
        """`void(ptr task, ptr context, i64 count, i64 threads)`, for a `void task(ptr context, i64 index, i64 worker)`.

        `worker` is below `threads`, and no two tasks of one call that run at the same time share it.
        """
        return workers.declare_parallel_for(self)

    gemm = products.gemm
    fourier = fourier.fourier
    lu = factorizations.lu
    lu_bytes = factorizations.lu_bytes
    lu_slogdet = factorizations.lu_slogdet
    lu_det = factorizations.lu_det
    complex_lu = complex_systems.complex_lu
    complex_solve = complex_systems.complex_solve
    cholesky = cholesky.cholesky
    eigh = spectra.eigh
    svd = spectra.svd
    lu_solve = substitution.lu_solve
    lu_inverse = substitution.lu_inverse
    solve_triangular = substitution.solve_triangular
