"""Graph in, machine code out. Start at `pipeline.py`; `docs/internals/compiler.md` explains the stages."""
