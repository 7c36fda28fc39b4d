"""`scan`, `for_loop`, `while_loop` and `cond`: ops whose parameters are closed functions.

Their rules transform those functions with the same sweep and the same batching as any other code, and answer with
more of these ops. So they nest, and can be differentiated to any order.
"""
