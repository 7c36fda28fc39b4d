"""Graphs of ops: nodes, closed functions, control flow, loop re-rolling and symbolic gradients.

Start at `node.py`, then `stage.py` (how nodes are built) and `function.py` (how they are run again).
"""
