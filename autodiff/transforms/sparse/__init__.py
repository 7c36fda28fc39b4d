"""Sparse Jacobians: find the pattern, colour it, sweep once for all the colours, and pick the nonzeros out.

Read `assembly.py`, then `dependence.py` (what each op reads), `links.py` (from that to a pattern) and `colouring.py`.
`autodiff/tape/partials` is a shorter way for code whose rows are plainly short.
"""

from autodiff.transforms.sparse.assembly import sparse_blocks

__all__ = ["sparse_blocks"]
