"""Write docs/ops.md from the table: `python tools/write_op_reference.py`, with the newest NumPy and SciPy."""

import collections
import sys
from pathlib import Path

import autodiff.ops  # noqa: F401  (It adds the solvers to the table.)
import gradients

PAGE = Path(__file__).parent.parent / "docs" / "ops.md"
HEAD = """# Supported functions

`tools/write_op_reference.py` writes this page. Other Python functions are followed into their source, and work if what
they call does. Operators, indexing, array methods and [sparse matrices](scipy.md) need no entry.
[Solvers](solvers.md) have a fuller list of their own.
"""


def module_of(name):
    """The module in which users find the entry `name`."""
    module = name.rpartition(".")[0]
    return module if module in sys.modules else module_of(module)


def names_of(entry):
    """What users call: each public name of the function, and a distribution's method on its instance."""
    module = module_of(entry.name)
    own = entry.name.removeprefix(f"{module}.").rstrip("'").replace("_gen.", ".")
    names = vars(sys.modules[module])
    # Only declared names, since other packages add their own: numexpr sets `numpy.expm1x`.
    aliases = [name for name in names.get("__all__", ()) if names.get(name) is entry.function]
    return [(module, name) for name in {own, *aliases} if not name.startswith("_")]


def render():
    listed = collections.defaultdict(lambda: (set(), set()))
    for entry in gradients.table().values():
        for module, name in names_of(entry) if entry.kind not in ("registered", "internal") else ():
            listed[module][entry.kind == "discrete"].add(name)
    sections = [HEAD]
    del listed["autodiff.ops"]  # The API page has these.
    for module, groups in sorted(listed.items()):
        sections.append(f"## `{module}`\n")
        labels = "", "Without a gradient: "
        sections += [f"{label}`{'`, `'.join(sorted(names))}`\n" for label, names in zip(labels, groups) if names]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
