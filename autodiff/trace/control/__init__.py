"""`scan`, `while_loop` and `cond` on users' functions and values of known shapes. `session.control` exports them.

`staged` builds the op from one call of each function: under `jit` in a region of the trace (`body`), and otherwise on
bare nodes (`callback`), which needs no compiler. Where one call cannot stand for all, `stepwise` runs plain Python.
"""
