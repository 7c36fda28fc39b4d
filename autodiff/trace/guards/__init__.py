"""Guards: all that a traced call took from outside itself, written down as Python that checks it again.

A trace has no effect on the world. It sees stand-ins for outer arrays, floats and containers (`outside.py`), and it is
given up with `Declined` just before it would do anything that a replay could not (`watcher.py`, `purity.py`).
So a trace can always be thrown away, and the function run afresh. `checks.py` holds the generated code.
"""
