"""Turning the unrolled trace of a Python loop back into a `scan`.

The result computes what the trace computes, node for node: it is derived from the trace's dataflow alone, and loop
marks only say where to try cutting. Whatever does not fit is left unrolled.

Reading order: `passes` (what one iteration does), `wiring` (where its operands come from), `template` (the loop that
is built from both), `splice`, and `roller` (which iterations are rolled together).

Two kinds of loop go beyond their trace, and cover paths that it did not take: `trips` and `branches`. They rest on
evidence about Python's own state, from `heads` and `code`.
"""
