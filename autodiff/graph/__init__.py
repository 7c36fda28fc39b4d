"""Graphs of ops: nodes, closed functions, control flow, loop re-rolling and symbolic gradients.

Start at `node.py`, then `stage.py` (how nodes are built) and `function.py` (how they are run again).
`public` has the `Graph` that users build.
"""

from autodiff.graph.public.control import cond, scan, while_loop
from autodiff.graph.public.graph import Graph
from autodiff.graph.symbolic import symbolic_gradients

__all__ = ["Graph", "cond", "scan", "symbolic_gradients", "while_loop"]
