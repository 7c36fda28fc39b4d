"""`Graph` and `Session`, as users hold them: names, scopes, variables, unknown sizes, gradients and runs.

Start at `builder.py`. `frozen.py` keeps a `Variable` from being frozen quietly, `unsized.py` defers calls on unknown
sizes, and `expansion.py` turns any part of a graph into a closed function whose shapes are all known, which
`session.py` runs. Nothing is imported here, since building a graph must work where the compiler cannot be loaded.
"""
