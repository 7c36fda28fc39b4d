"""Initial value problems. `entries` has SciPy's functions, and `flow` the rule that they share.

A solve (`solving`) keeps its solution as a polynomial for each step. The derivative is a linear ODE along that path
(`linear`), which lands on each of the path's steps and controls its own error.
"""
