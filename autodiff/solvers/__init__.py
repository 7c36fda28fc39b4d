"""SciPy's solvers, differentiated by their mathematics and not their iterations.

A value always comes from SciPy's own run (`calls`; in a graph, `rehearsal`), and a derivative is attached to it
afterwards (`attached`): by the implicit function theorem (`implicit`, `optimality`), under the integral sign
(`quadrature`), or from the sensitivity equations (`flow`). Each sees the user's callback as a function of explicit
operands (`kernels`). The table's entries are in `optimize` and `integrate`, which are imported on first use.
"""
