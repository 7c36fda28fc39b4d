"""Turning runs of identical passes back into a `scan`, for the loops that the tracer has had to unroll.

    y1 = f(y0, a); y2 = f(y1, b); y3 = f(y2, c)    becomes    y3 = scan(f, y0, stack([a, b, c]))

Those are loops over a generator or a list of objects, and loops that run in C. The result computes what the trace
computes, node for node: it follows from the dataflow alone, and loop marks only say where to try cutting.

Reading order: `passes` (what one iteration does), `wiring` (where its operands come from), `template` (the loop that
is built from both), `splice`, and `roller` (which iterations are rolled together).
"""
