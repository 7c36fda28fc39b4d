"""Write docs/api.md from the signatures and docstrings: `python tools/write_api_reference.py`."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEAD = """# API

`tools/write_api_reference.py` writes this page, and `help(ad.grad)` says more. [Errors](errors.md) have their own.
"""

# Each section's names, by the module or class that has them. A name with a dot is a member of the class before it.
SECTIONS = {
    "Transforms": {
        "autodiff": "grad value_and_grad jacobian hessian hvp vjp jvp jet laplacian vmap checkpoint jit",
        "autodiff.transforms.jit:Jitted": ".explain .export",
    },
    "Control flow": {"autodiff": "scan while_loop cond"},
    "Rules": {"autodiff": "stop_gradient custom_gradient by_differences"},
    "`gradients`": {"gradients": "register substitute lookup table"},
    "`autodiff.tree`": {"autodiff.tree": "*"},
    "The tape": {
        "autodiff": "Tape .watch .call .gradient .jacobian .batch_jacobian .record .pause .reset "
        "Tensor .numpy Variable .assign .assign_add .assign_sub"
    },
    "Checking": {"autodiff": "check_gradient numerical_gradient check_graph"},
    "`autodiff.testing`": {"autodiff.testing": "assert_gradient assert_gradient_everywhere"},
    "Graphs": {
        "autodiff": "Graph .placeholder .constant .call .named .scope .control_dependencies .function .to_dot .save "
        ".load symbolic_gradients Session .run .callable .profile to_sympy from_sympy"
    },
    "Shards": {"autodiff": "data_parallel ParallelDevice .pack .unpack .all_sum .all_prod .broadcast .index"},
    "`autodiff.ops`": {"autodiff.ops": "*"},
}


class Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def signature_of(value):
    """The parameters, without `self` and annotations. A default that is no literal is shown by its name."""
    shown = []
    for parameter in inspect.signature(value).parameters.values():
        default = parameter.default
        try:
            ast.literal_eval(repr(default))
        except (ValueError, SyntaxError):
            default = default if default is parameter.empty else Source(getattr(default, "__name__", "..."))
        if parameter.name != "self":
            shown.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(shown))


def summary_of(value):
    """The first sentence of the docstring, and the second if that is only code."""
    paragraph = " ".join((inspect.getdoc(value) or "").split("\n\n")[0].split())
    return re.split(r"(?<=\.)(?<!\)`\.) (?=[A-Z`])", paragraph)[0]


def entries(module, names):
    """Each name with its object."""
    owner = module
    for name in module.__all__ if names == "*" else names.split():
        if name.startswith("."):
            yield name, getattr(owner, name[1:])
        else:
            yield name, (owner := getattr(module, name))


def render():
    lines = [HEAD]
    for heading, groups in SECTIONS.items():
        lines.append(f"## {heading}\n")
        for module, names in groups.items():
            for name, value in entries(pkgutil.resolve_name(module), names):
                indent = "    " if name.startswith(".") else ""
                lines.append(f"{indent}- `{name}{signature_of(value)}` {summary_of(value)}".rstrip())
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
