"""SciPy's solvers, differentiated by their mathematics and not their iterations.

The table's entries are gathered by `optimize`, `integrate` and `sparse`, which are imported on first use. An entry gets
its value from SciPy's own run (`calls`; in a graph, `rehearsal`), or from the same steps in machine code (`machine`,
`scalar_loops`). A derivative is attached to it afterwards (`attached`): by the implicit function theorem (`implicit`,
`optimality`, `large`), under the integral sign (`quadrature`), or along an ODE's path (`ode`). The last two first look
for steep edges and jumps (`survey`). Each sees the user's callback as a function of explicit operands (`kernels`).
"""
