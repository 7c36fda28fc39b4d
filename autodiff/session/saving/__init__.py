"""Graphs as files. `docs/graph-format.md` is the specification, and what one release wrote every later one must read.

A file lists calls, not our objects: `writer.py` turns nodes into them, and `reader.py` makes them again on a new graph,
so that every check of building applies. `operations.py` has the names that a file may use, `values.py` spells their
arguments, and `archive.py` is the container.
"""
