"""Graph in, machine code out. Start at `pipeline.py`; `docs/compiler.md` explains the stages."""
