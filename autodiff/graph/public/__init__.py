"""Graphs that users build by hand: names, scopes, variables, unknown dimensions and graph functions.

Start at `graph.py`. `variables.py` says what a `Variable` means in a graph, `unsized.py` what an unknown dimension
means, and `expansion.py` turns any part of a graph into a closed function whose shapes are all known.
"""
