"""SymPy in and out. `formulas` has each elementwise op's value; `printing` and `reading` are the two ways."""

from autodiff.symbolic.printing import to_sympy
from autodiff.symbolic.reading import from_sympy

__all__ = ["from_sympy", "to_sympy"]
