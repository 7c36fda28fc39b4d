"""`Graph` and `Session`, as users hold them: names, scopes, variables, unknown sizes, gradients and runs.

Start at `graph.py`. `variables.py` says what a `Variable` means in a graph, `unsized.py` what an unknown size means,
and `expansion.py` turns any part of a graph into a closed function whose shapes are all known. `session.py` runs that.
Nothing is imported here, since building a graph must work where the compiler cannot be loaded.
"""
