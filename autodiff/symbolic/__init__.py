"""SymPy in and out. `formulas` has each elementwise op as a formula, and `printing` and `reading` the two directions."""

from autodiff.symbolic.printing import to_sympy
from autodiff.symbolic.reading import from_sympy

__all__ = ["from_sympy", "to_sympy"]
