"""The instructions that `merging` can run, in terms that Python versions share."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bytecode import BinaryOp, Compare, FreeVar, Instr, Label

from autodiff.capture import dialect

RETURNED = 1 << 30
"""The place after a `return`. A jump back out of a fork, to the head of a loop, leads to this plus the head's index."""


class Step(NamedTuple):
    kind: str
    argument: Any = None
    takes: int = 0
    gives: int = 0


_SILENT = frozenset({"NOP", "NOT_TAKEN", "PRECALL", "TO_BOOL", "RESUME", "COPY_FREE_VARS"})
_OPERATORS = {"ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "POWER": "pow"}
_OPERATORS |= {"REMAINDER": "mod", "FLOOR_DIVIDE": "floordiv", "MATRIX_MULTIPLY": "matmul"}
_ITEM, _WRITE, _NULL = Step("item", None, 2, 1), Step("write", None, 3), Step("null", None, 0, 1)
_RETURN = Step("jump", RETURNED)
_SIMPLE = {
    "POP_TOP": Step("pop", None, 1),
    "PUSH_NULL": _NULL,
    "UNARY_NEGATIVE": Step("binary", operator.neg, 1, 1),
    "STORE_SUBSCR": _WRITE,
    "RETURN_VALUE": _RETURN,
    "GET_ITER": Step("iterate", None, 1, dialect.ITERATOR_SLOTS),
    **{name: Step("end", None, slots) for name, slots in dialect.LOOP_ENDS.items()},
}


def steps_of(item: Any, place: Callable[[Label], int]) -> list[Step] | None:
    """What an instruction does, or None if it is not recognised. `place` gives the target of a jump."""
    if not isinstance(item, Instr):
        return [] if isinstance(item, Label) else None
    name, argument = item.name, item.arg
    if name in _SILENT or name in _SIMPLE:
        return [_SIMPLE[name]] if name in _SIMPLE else []
    if name.startswith(("LOAD_FAST", "STORE_FAST")) and "CLEAR" not in name and isinstance(argument, str | tuple):
        return list(_variable_steps(item))
    if dialect.reads_item(item):
        return [_ITEM]
    if (constant := dialect.constant_of(item)) is not dialect.NO_CONSTANT:
        return [Step("constant", constant, 0, 1)]
    if isinstance(argument, Label):
        return _jump(name, place(argument))
    steps = _with_argument(item)
    if steps and dialect.loads_for_call(item):
        return [*steps, _NULL, *[Step("swap", None, 2, 2)] * dialect.NULL_COMES_FIRST]
    return steps


def _variable_steps(item: Instr) -> Iterator[Step]:
    verbs = [word for word in item.name.split("_") if word in ("LOAD", "STORE")]
    for verb, name in zip(verbs, item.arg if isinstance(item.arg, tuple) else [dialect.name_of(item)]):
        yield Step("load", name, 0, 1) if verb == "LOAD" else Step("store", name, 1)


def _jump(name: str, target: int) -> list[Step] | None:
    if name == "FOR_ITER":
        slots = dialect.ITERATOR_SLOTS
        return [Step("next", (dialect.FOR_DROPS_ITERATOR, target), slots, slots + 1)]
    if name.startswith("JUMP") and "_IF_" not in name:
        return [Step("jump", target)]
    if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
        return [Step("branch", (name.endswith("TRUE"), target), 1)]
    return None


def _with_argument(item: Instr) -> list[Step] | None:
    argument: Any = item.arg
    match item.name:
        case "RETURN_CONST":
            return [Step("constant", argument, 0, 1), _RETURN]
        case "LOAD_DEREF":
            return [Step("cell" if isinstance(argument, FreeVar) else "load", dialect.name_of(item), 0, 1)]
        case "LOAD_GLOBAL":
            return [Step("variable", dialect.name_of(item), 0, 1)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return [Step("attribute", dialect.name_of(item), 1, 1)]
        case "STORE_ATTR":
            return [Step("assign", argument, 2)]
        case "COMPARE_OP":
            return [Step("compare", getattr(operator, Compare(argument).name[:2].lower()), 2, 1)]
        case "BINARY_OP" if (name := BinaryOp(argument).name).removeprefix("INPLACE_") in _OPERATORS:
            function = getattr(operator, _OPERATORS[name.removeprefix("INPLACE_")])
            return [Step("update" if name.startswith("INPLACE") else "binary", function, 2, 1)]
        case "CALL":
            return [Step("call", None, argument + 2, 1)]
        case "BUILD_SLICE":
            return [Step("slice", None, argument, 1)]
        case "BINARY_SLICE" | "STORE_SLICE":
            return [Step("slice", None, 2, 1), _ITEM if item.name == "BINARY_SLICE" else _WRITE]
        case "BUILD_TUPLE" | "BUILD_LIST":
            return [Step("pack", tuple if item.name == "BUILD_TUPLE" else list, argument, 1)]
        case "UNPACK_SEQUENCE":
            return [Step("unpack", None, 1, argument)]
        case "COPY" | "SWAP":
            return [Step(item.name.lower(), None, argument, argument + (item.name == "COPY"))]
    return None
