"""The inner loops of the solvers, as machine code that serves every problem and so is compiled once.

Start with `records`: the memory that Python and the loops share. A loop reaches the user's function through a pointer
(`frames`), which leads to a compiled plan under `jit` and to Python elsewhere. It returns to Python for whatever is
rare: a full buffer, an event, a jump, or the end of its budget of steps, which is when Ctrl-C is seen.

`explicit`, `bdf` and `radau` take the same steps as SciPy's classes, whose coefficients they read. `drivers` repeats
those steps, and `scans` looks along a solution for jumps and integrates. All are written in `language`.
"""
