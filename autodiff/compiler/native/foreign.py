"""Calls to the C functions that SciPy exports and to the C library's mathematics.

Generated code knows a SciPy function as `@scipy.MODULE.NAME`; `address` finds it each time the code is loaded.
"""

import ctypes
import importlib
import re
import sys
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from autodiff.compiler.native.assembler import INDEX, INT32, VOID, Array, IrValue, IrVariable, Type

SYMBOL = re.compile(r"@(scipy\.[\w.]+)")

# NumPy's name: C's name and the number of operands.
C_FUNCTIONS = {
    **{name: (name, 1) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "erf")},
    **{name: (name, 1) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": (f"a{name}", 1) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: (name, 2) for name in ("fmod", "nextafter", "hypot")},
    "power": ("pow", 2),
    "float_power": ("pow", 2),
    "arctan2": ("atan2", 2),
}

# Prototypes of our own, because the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(symbol: str) -> int:
    module, _, name = symbol.rpartition(".")
    capsule = importlib.import_module(module).__pyx_capi__[name]
    return _capsule_pointer(capsule, _capsule_name(capsule))


def special_function(name: str) -> tuple[str, int] | None:
    """The symbol and the number of operands of the all-double form of a ufunc in `scipy.special`, if it has one."""
    # No graph holds one of SciPy's ufuncs before SciPy is imported, and importing it just to look is slow.
    ufunc = getattr(sys.modules.get("scipy.special"), name, None)
    if not isinstance(ufunc, np.ufunc) or hasattr(np, name):
        return None
    export = _special_exports().get((name, f"double ({'double, ' * ufunc.nin}int __pyx_skip_dispatch)"))
    return (f"@scipy.special.cython_special.{export}", ufunc.nin) if export else None


@cache
def _special_exports() -> dict[tuple[str, str], str]:
    """Cython's numbered names for the overloads, by plain name and C signature."""
    from scipy.special import cython_special

    return {
        (re.sub(r"^__pyx_fuse(_\d)+", "", export), _capsule_name(capsule).decode()): export
        for export, capsule in cython_special.__pyx_capi__.items()
    }


def call_c(name: str, *operands: IrValue) -> IrValue:
    """The C library's form of a NumPy ufunc, on scalars."""
    x = operands[0]
    return x.function.external(x.type, f"@{C_FUNCTIONS[name][0]}{'f' if x.type.bits == 32 else ''}", *operands)


def call_special(symbol: str, *operands: IrValue) -> IrValue:
    """A function of `scipy.special` on scalars, computed in double precision."""
    function, single = operands[0].function, operands[0].type.bits == 32
    doubles = [operand.cast("fpext", "double") if single else operand for operand in operands]
    result = function.external(Type("double"), symbol, *doubles, function.constant(INT32, 0))
    return result.cast("fptrunc", "float") if single else result


def lane_by_lane(scalar: Callable[..., IrValue], *operands: IrValue) -> IrValue:
    """Apply a function of scalars to each lane, in a loop so that the code stays short."""
    function, (element, width) = operands[0].function, operands[0].type
    if width == 1:
        return scalar(*operands)
    arrays = [function.allocate(Type(element), width) for _ in operands]
    for array, operand in zip(arrays, operands):
        array.store(operand)
    with function.loop(0, width) as lane:
        arrays[0][lane] = scalar(*(array[lane] for array in arrays))
    return arrays[0].load(width)


def patch_from_c(result: IrValue, unusual: IrValue, name: str, *operands: IrValue) -> IrValue:
    """`result`, with C's or SciPy's answer in the `unusual` lanes only, so that no lane depends on its neighbours."""
    function = result.function

    def write(result: IrValue, unusual: IrValue, *operands: IrValue) -> IrValue:
        special = None if name in C_FUNCTIONS else special_function(name)
        exact = lane_by_lane(partial(call_special, special[0]) if special else partial(call_c, name), *operands)
        return result.function.emit(result.type, f"select {unusual}, {exact}, {result}")

    arguments = result, unusual, *operands
    types = [argument.type for argument in arguments]
    patch = function.module.define(f"patch.{name}.{result.type.suffix}", types, write, "noinline cold")
    patched = IrVariable(result)
    with function.when(unusual.any(), rarely=True):
        patched.set(function.call(result.type, patch, *arguments))
    return patched.get()


@cache
def fortran_integer() -> Type:
    """The integers of SciPy's BLAS and LAPACK, which have 64 bits in some builds from source."""
    import scipy

    return INDEX if scipy.show_config("dicts")["Build Dependencies"]["blas"].get("cython blas ilp64") else INT32


def call_lapack(name: str, element: Type, *arguments: Array | str | int | float, letter: str = "") -> IrValue:
    """As `call_fortran`, less the last argument, which is the status. Returns that."""
    status = next(x.function for x in arguments if isinstance(x, Array)).allocate(fortran_integer())
    call_fortran("lapack", name, element, *arguments, status, letter=letter)
    return status[0]


def call_fortran(
    library: str, name: str, element: Type, *arguments: Array | str | int | float, letter: str = ""
) -> None:
    """Call a routine of "blas" or "lapack". Letters, integers and floats go by reference, as Fortran takes them."""
    function = next(argument.function for argument in arguments if isinstance(argument, Array))
    pointers, letter = [], letter or ("d" if element.bits == 64 else "s")
    for argument in arguments:
        if not isinstance(argument, Array):
            cell = function.allocate(element if isinstance(argument, float) else fortran_integer())
            cell[0] = int.from_bytes(argument.encode() * 4) if isinstance(argument, str) else argument
            argument = cell
        pointers.append(argument.pointer)
    function.external(VOID, f"@scipy.linalg.cython_{library}.{letter}{name}", *pointers)
