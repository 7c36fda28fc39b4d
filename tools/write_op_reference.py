"""Write docs/ops.md from the table: `python tools/write_op_reference.py`, with the newest NumPy and SciPy."""

import collections
import sys
from pathlib import Path

import autodiff.ops  # noqa: F401  (It adds the solvers and its own ops to the table.)
import gradients

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """# Supported functions

This page is generated from the table by `tools/write_op_reference.py`. Each differentiable entry is held against finite
differences by the property tests and by `gradient-check --ops`.

A Python function of NumPy, SciPy or another library that is not listed is followed into its source, and works if what
it calls does: most of `numpy.polynomial`, `scipy.stats`, `scipy.signal` and `scipy.interpolate` goes that way.
[Sparse matrices](scipy.md), operators, indexing, item assignment and array methods need no entry.
[Limits](limits.md) lists what does not work.
"""


def module_of(name):
    """The module in which users find the entry `name`."""
    module = name.rpartition(".")[0]
    return module if module in sys.modules else module_of(module)


def names_of(entry):
    """What users call: each public name of the function, and a distribution's method on its instance."""
    module = module_of(entry.name)
    own = entry.name.removeprefix(f"{module}.").rstrip("'").replace("_gen.", ".")
    aliases = [name for name, value in vars(sys.modules[module]).items() if value is entry.function]
    return [(module, name) for name in {own, *aliases} if not name.startswith("_")]


def render():
    listed = collections.defaultdict(lambda: (set(), set()))
    for entry in gradients.table().values():
        for module, name in names_of(entry) if entry.kind not in ("registered", "internal") else ():
            listed[module][entry.kind == "discrete"].add(name)
    sections = [HEAD]
    for module, groups in sorted(listed.items()):
        sections.append(f"## `{module}`\n")
        labels = "", "Without a gradient: "
        sections += [f"{label}`{'`, `'.join(sorted(names))}`\n" for label, names in zip(labels, groups) if names]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
