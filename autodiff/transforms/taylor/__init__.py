"""Taylor mode: derivatives of any order along a curve, and Laplacians, from the table's first-order rules.

Read `series.py` (one op on power series), then `propagation.py` (a whole recording) and `jets.py` (what users call).
`laplacians.py` carries a gradient and a Laplacian in place of a series.
"""
