"""Write docs/ops.md from the table: `python tools/write_op_reference.py`."""

import itertools
from pathlib import Path

import autodiff  # noqa: F401  (It adds the solvers and its own ops to the table.)
import gradients

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """# Supported functions

This page is generated from the table by `tools/write_op_reference.py`. Each differentiable entry is held against finite
differences by the property tests and by `gradient-check --ops`.

A Python function of NumPy, SciPy or another library that is not listed is followed into its source, and works if what
it calls does: most of `numpy.polynomial`, `scipy.stats`, `scipy.signal` and `scipy.interpolate` goes that way.
Operators, indexing, item assignment and array methods need no entry. [Limits](limits.md) lists what does not work.
"""


def module_of(entry):
    parts = entry.name.split(".")
    topics = ("linalg", "fft", "lib", "polynomial", "ops")
    return ".".join(parts[: 2 if parts[0] == "scipy" or parts[1] in topics else 1])


def render():
    public = [entry for entry in gradients.table().values() if entry.kind not in ("registered", "internal")]
    entries = sorted(public, key=module_of)
    sections = [HEAD]
    for module, group in itertools.groupby(entries, module_of):
        names = {entry.name.removeprefix(f"{module}.").rstrip("'"): entry.kind == "discrete" for entry in group}
        sections.append(f"## `{module}`\n")
        for label, discrete in (("", False), ("Without a gradient: ", True)):
            listed = [f"`{name}`" for name, flag in names.items() if flag == discrete]
            if listed:
                sections.append(f"{label}{', '.join(listed)}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
