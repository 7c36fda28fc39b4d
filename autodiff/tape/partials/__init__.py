"""Sparse forward mode: each entry of a value carries the few partial derivatives that are not zero.

That costs a pass for each nonzero of a row, where a batched sweep costs one for each direction or colour. It serves
stencils, pair potentials and the gather, compute and scatter of meshes. Whatever else it meets, and rows that grow
long, raise `NotSparse`. Read `forms.py`, then `rules.py` and `assembly.py`.
"""
