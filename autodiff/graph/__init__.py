"""The intermediate representation: nodes, closed functions and control flow.

Start at `node.py`, then `stage.py` (how nodes are built) and `function.py` (how they are run again).
The `Graph` that users build is in `autodiff.session`.
"""
