"""Graphs of ops: nodes, closed functions, control flow, loop re-rolling and symbolic gradients.

Start at `node.py`, then `stage.py` (how nodes are built) and `function.py` (how they are run again).
"""

from autodiff.graph.control.public import cond, scan, while_loop
from autodiff.graph.symbolic import symbolic_gradients

__all__ = ["cond", "scan", "symbolic_gradients", "while_loop"]
