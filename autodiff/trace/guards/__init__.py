"""Guards: all that a traced call took from outside itself, written down as Python that checks it again.

A trace changes nothing outside itself. It sees stand-ins for outer arrays, numbers and containers (`outside.py`), and
its assignments go to an overlay (`places.py`). `watcher.py` hands its other effects to `trace.effects`, or gives it up
with `Declined`. So a trace can always be thrown away. `checks.py` holds the generated code.
"""
