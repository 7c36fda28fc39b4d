"""Graphs as files, as `docs/internals/graph-format.md` specifies. Every release reads what earlier ones wrote.

A file lists calls, not our objects: `writer.py` turns nodes into them, and `reader.py` makes them again on a new graph,
so that every check of building applies. `operations.py` has the names that a file may use, `values.py` spells their
arguments, and `archive.py` is the container.
"""
