"""A graph as an object file and a C header, for programs without Python."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from autodiff.compiler.back.standalone import NO_MEMORY
from autodiff.compiler.front.terms import Failure
from autodiff.compiler.native.foreign import C_FUNCTIONS
from autodiff.compiler.native.host import Host, targeting
from autodiff.compiler.pipeline import compile_standalone
from autodiff.graph.function import Function
from autodiff.runtime.files import replacing
from autodiff.runtime.loader import compile_object
from gradients import Error, Spec
from gradients.errors import line_of

MOST_DATA_BYTES = 2**29  # With the frame, they have to fit the 2 GB of the small code model.

_TAKEN = frozenset(
    """alignas alignof and asm auto bool break case catch char class const constexpr continue default delete do double
    else enum explicit export extern false float for friend goto if inline int long namespace new not nullptr operator
    or private protected public register restrict return short signed sizeof static struct switch template this throw
    true try typedef typeof union unsigned using virtual void volatile while xor
    main malloc free memcpy memmove memset lgamma rint floor ceil trunc round sqrt fma fmin fmax""".split()  # noqa: SIM905
) | {name + suffix for name, _ in C_FUNCTIONS.values() for suffix in ("", "f")}
_FLOATS = {"f": "float", "d": "double", "F": "float", "D": "double", "?": "bool"}


class Parameter(NamedTuple):
    """One pointer of the C function. `label` is what Python calls it, and `input` its position in the graph."""

    label: str
    spec: Spec
    input: int | None = None


def c_name(stem: str | os.PathLike[str]) -> str:
    name = Path(stem).name
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name in _TAKEN:
        raise Error(
            f"The C function is named after the stem, but {name!r} is no name that C leaves free.",
            'give a stem without a suffix, made of letters, digits and underscores, such as "build/loss_gradient".',
        )
    return name


def export_function(
    stem: str | os.PathLike[str],
    function: Function,
    arguments: Sequence[Parameter],
    results: Sequence[Parameter],
    captured: Mapping[int, np.ndarray],
    target: Host,
) -> None:
    """Write `stem.o` and `stem.h`. The inputs that are no `arguments` keep their `captured` values."""
    name = c_name(stem)
    if (size := sum(x.nbytes for x in captured.values())) > MOST_DATA_BYTES:
        raise Error(f"The function reads {size:,} bytes of data that are no arguments.", "pass them as arguments.")
    pointers = [_declaration(x, f"arg{at}", "const ") for at, x in enumerate(arguments)]
    pointers += [_declaration(x, f"result{at}", "") for at, x in enumerate(results)]
    with targeting(target):
        text, interface, _ = compile_standalone(function, name, captured, [x.input for x in arguments])
    image = compile_object(text, target, to_load=False)
    statuses = [f"{at:3}  {_reason(failure, function)}" for at, failure in enumerate(interface.failures, 1)]
    comment = [
        f"Made by autodiff-tape for {target.triple}, processor {target.cpu}. Link with: cc main.c {name}.o -lm",
        "",
        "Arrays are contiguous, in row-major order, and no result may overlap another array. Threads may call it at",
        "the same time. The results mean nothing unless it returns 0. Otherwise:",
        f"{NO_MEMORY:3}  no memory was to be had",
        *statuses,
    ]
    header = [
        f"#ifndef AUTODIFF_EXPORT_{name}_H\n#define AUTODIFF_EXPORT_{name}_H\n",
        "#include <stdbool.h>\n#include <stdint.h>\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        "/*\n" + "".join(f" * {_as_comment(line)}".rstrip() + "\n" for line in comment) + " */",
        f"int {name}(" + (",".join(f"\n    {pointer}" for pointer in pointers) or "void") + ");\n",
        "#ifdef __cplusplus\n}\n#endif\n\n#endif\n",
    ]
    with replacing(f"{os.fspath(stem)}.h") as header_file, replacing(f"{os.fspath(stem)}.o") as object_file:
        header_file.write("\n".join(header).encode("ascii"))
        object_file.write(image)


def _declaration(parameter: Parameter, name: str, qualifier: str) -> str:
    shape, dtype = parameter.spec
    type = f"{dtype.name}_t" if dtype.kind in "iu" else _FLOATS.get(dtype.char)
    if type is None:
        raise Error(f"{parameter.label} has the dtype {dtype}, which an exported function cannot take.", "cast it.")
    size = "".join(f"[{n}]" for n in shape) or "one number"
    layout = size + " of (real, imaginary)" * (dtype.kind == "c")
    return f"{qualifier}{type} *{name} /* {_as_comment(parameter.label)}: {layout} */"


def _reason(failure: Failure, function: Function) -> str:
    if failure.guard is None:
        return failure.message.format("?")
    site = function.guards[failure.guard].site
    where = f" at {os.path.basename(site[0].co_filename)}:{line_of(site)}" if site else ""
    return f"these values take another path than the example did{where}, or give a NaN"


def _as_comment(text: str) -> str:
    """Users' text, with nothing left in it that could end a comment or continue a line."""
    return re.sub(r"[^ -~]|[*\\]|\?(?=\?)", "_", text)
