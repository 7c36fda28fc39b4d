"""All that differs between the bytecodes of CPython versions. The rewriter itself never asks which one it runs on."""

from __future__ import annotations

import dis
import re
import sys
from typing import Any

from bytecode import UNSET, BinaryOp, CellVar, Compare, FreeVar, Instr, Label

from autodiff.capture.observer import Use

VERSION = sys.version_info[:2]
NULL_COMES_FIRST = VERSION < (3, 13)  # Under the callable, rather than between it and the arguments.

_TESTING = (
    ("TO_BOOL",) if VERSION >= (3, 13) else [name for name in dis.opmap if re.search("IF_TRUE|IF_FALSE|_NOT$", name)]
)
TESTS_TRUTH = frozenset(_TESTING)

ITERATOR_SLOTS = 1 if VERSION < (3, 15) else 2  # What a `for` loop keeps on the stack.
_COMMON_CONSTANTS = {"NONE": None, "TRUE": True, "FALSE": False, "MINUS_ONE": -1, "EMPTY_STR": ""}
NO_CONSTANT: object = object()

JUMP_IF_NONE, JUMP_IF_NOT_NONE, JUMP_IF_TRUE, JUMP_IF_FALSE = (
    f"POP_JUMP{'_FORWARD' * (VERSION < (3, 12))}_IF_{test}" for test in ("NONE", "NOT_NONE", "TRUE", "FALSE")
)

Spelled = list[tuple[str, Any]]  # Instructions that have no source position yet.


def call_hook(count: int) -> Spelled:
    """Call a function that lies under `count` arguments. The first takes the slot of `self`, so no NULL is needed."""
    return [("PRECALL", count - 1), ("CALL", count - 1)] if VERSION < (3, 12) else [("CALL", count - 1)]


def load_cell(name: str) -> Spelled:
    return [("LOAD_CLOSURE" if VERSION < (3, 13) else "LOAD_FAST", FreeVar(name))]


def name_of(instruction: Instr) -> str:
    """The global, cell or attribute that `instruction` refers to."""
    argument: Any = instruction.arg
    if isinstance(argument, tuple):
        return argument[-1]
    return argument.name if isinstance(argument, CellVar | FreeVar) else argument


def accesses(instruction: Instr) -> list[tuple[str, bool]]:
    """The function's own variables that `instruction` uses, in order, and for each whether it needs the value."""
    name, argument = instruction.name, instruction.arg
    if not re.search("FAST|DEREF|CLOSURE", name) or isinstance(argument, FreeVar):
        return []
    verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
    variables = argument if isinstance(argument, tuple) else [argument]
    return [(str(getattr(x, "name", x)), verb != "STORE") for verb, x in zip(verbs, variables)]


def spelled_out(instruction: Instr) -> list[Instr]:
    """`instruction` without the short cuts that would hide a test, a slice or a reference from an observer."""
    name, argument = instruction.name, instruction.arg
    if "_BORROW" in name:
        lines: Spelled = [(name.replace("_BORROW", ""), argument)]
    elif name == "COMPARE_OP" and (comparison := Compare(argument).name).endswith("_CAST"):  # type: ignore[arg-type]
        lines = [(name, Compare[comparison.removesuffix("_CAST")]), ("TO_BOOL", UNSET)]
    elif name == "BINARY_SLICE":
        lines = [
            ("BUILD_SLICE", 2),
            ("BINARY_SUBSCR", UNSET) if VERSION < (3, 14) else ("BINARY_OP", BinaryOp["SUBSCR"]),
        ]
    else:
        return [instruction]
    return [Instr(*line, location=instruction.location) for line in lines]


def loads_for_call(instruction: Instr) -> bool:
    """Whether a load also fills the second slot of a call, with NULL or `self`."""
    if instruction.name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_SUPER_ATTR"):
        return isinstance(instruction.arg, tuple) and bool(instruction.arg[0])
    return instruction.name == "LOAD_METHOD"


def split_load(instruction: Instr) -> tuple[tuple[str, Any], Spelled]:
    """A load for a call, as a load of one value and the instructions that then add the NULL."""
    argument: Any = instruction.arg
    load = ("LOAD_ATTR", argument) if instruction.name == "LOAD_METHOD" else (instruction.name, (False, *argument[1:]))
    return load, [("PUSH_NULL", UNSET), ("SWAP", 2)] if NULL_COMES_FIRST else [("PUSH_NULL", UNSET)]


def split_test(instruction: Instr) -> tuple[Spelled, tuple[str, Any], Spelled] | None:
    """The jump of `a or b`, which keeps its operand, as what comes before and after one that tests a copy."""
    if not instruction.name.endswith("_OR_POP"):
        return None
    jump = f"POP_JUMP_FORWARD_IF_{instruction.name.split('_')[2]}"
    return [("COPY", 1)], (jump, instruction.arg), [("POP_TOP", UNSET)]


def enters_block(items: list[Any], index: int) -> bool:
    """Whether the instruction at `index` is the first to take the manager of a `with` statement."""
    if VERSION < (3, 14):
        return items[index].name == "BEFORE_WITH"
    following = items[index + 1] if items[index].name == "COPY" else None
    return getattr(following, "name", None) == "LOAD_SPECIAL" and following.arg.name == "EXIT"  # type: ignore[union-attr]


def formatted_depth(instruction: Instr) -> int | None:
    """Where the object lies that `instruction` turns into text."""
    match instruction.name:
        case "FORMAT_VALUE":
            return 2 if instruction.arg & 4 else 1  # type: ignore[operator]
        case "FORMAT_SIMPLE" | "CONVERT_VALUE":
            return 1
        case "FORMAT_WITH_SPEC":
            return 2
    return None


def reads_item(instruction: Instr) -> bool:
    if VERSION < (3, 14):
        return instruction.name == "BINARY_SUBSCR"
    return instruction.name == "BINARY_OP" and BinaryOp(instruction.arg).name == "SUBSCR"  # type: ignore[arg-type]


def is_unary(instruction: Instr) -> bool:
    if instruction.name == "CALL_INTRINSIC_1":
        return instruction.arg.name == "INTRINSIC_UNARY_POSITIVE"  # type: ignore[union-attr]
    return instruction.name in ("UNARY_NEGATIVE", "UNARY_POSITIVE", "UNARY_INVERT")


def constant_of(item: Any) -> Any:
    """The constant that `item` loads, or `NO_CONSTANT`."""
    name = getattr(item, "name", None)
    if name == "LOAD_COMMON_CONSTANT":
        return _COMMON_CONSTANTS.get(item.arg.name.removeprefix("CONSTANT_"), NO_CONSTANT)
    return item.arg if name in ("LOAD_CONST", "LOAD_SMALL_INT") else NO_CONSTANT


def iterated_depth(instruction: Instr) -> int | None:
    """Where the object lies that `instruction` takes all the items of, or the iterator."""
    match instruction.name:
        case "GET_ITER" if instruction.arg in (UNSET, 0):  # Not that of `yield from`, which needs the real iterator.
            return 1
        case "UNPACK_SEQUENCE" | "UNPACK_EX" | "LIST_EXTEND" | "SET_UPDATE":
            return 1
        case "CALL_FUNCTION_EX":
            return 1 + (instruction.arg & 1) if VERSION < (3, 14) else 2  # type: ignore[operator]
    return None


def unfollowed_uses(instruction: Instr) -> list[tuple[int, Use]]:
    """The depths of the operands whose special methods `instruction` may run, where they are not followed."""
    argument: Any = instruction.arg
    match instruction.name:
        case "BUILD_SET" | "SET_ADD" as name:
            return [(depth + 1, Use.KEY) for depth in range(argument if name == "BUILD_SET" else 1)]
        case "BUILD_MAP" | "MAP_ADD" as name:
            return [(2 * pair + 2, Use.KEY) for pair in range(argument if name == "BUILD_MAP" else 1)]
        case "DICT_MERGE" | "DICT_UPDATE" | "MATCH_MAPPING" | "MATCH_SEQUENCE" | "GET_YIELD_FROM_ITER":
            return [(1, Use.ITEMS)]
        case "GET_ITER" if iterated_depth(instruction) is None:
            return [(1, Use.ITEMS)]
    return []


def find_callables(items: list[Any]) -> dict[int, int]:
    """For each call: the index before which a hook may go, and how deep in the stack the callable then lies."""
    if NULL_COMES_FIRST:
        return _find_callables_by_nulls(items)
    depths = {}
    for index, item in enumerate(items):
        name = getattr(item, "name", None)
        if name in ("CALL", "CALL_KW"):
            depths[index] = item.arg + 2 + (name == "CALL_KW")
        elif name == "CALL_FUNCTION_EX":
            depths[index] = 3 + (item.arg & 1) if VERSION < (3, 14) else 4
    return depths


def _find_callables_by_nulls(items: list[object]) -> dict[int, int]:
    # Decorators, `with`, `assert` and comprehensions call with no NULL, so their callable lies one deeper. The first
    # three are statements, where no NULL is pending; a comprehension is called straight after its GET_ITER.
    depths, pending, pending_at = {}, 0, dict[Label, int]()
    for index, item in enumerate(items):
        if isinstance(item, Label):
            pending = pending_at.get(item, pending)
        if not isinstance(item, Instr):
            continue
        argument: Any = item.arg
        if item.name == "PUSH_NULL" or loads_for_call(item):
            pending += 1
        elif item.name == "CALL_FUNCTION_EX":
            pending -= 1
            depths[index] = 2 + (argument & 1)
        elif item.name == "CALL":
            start = index
            while getattr(items[start - 1], "name", None) in ("PRECALL", "KW_NAMES"):
                start -= 1
            has_null = pending > 0 and getattr(items[start - 1], "name", None) not in ("GET_ITER", "GET_AITER")
            pending -= has_null
            depths[start] = argument + 2 - has_null
        if isinstance(argument, Label):
            pending_at[argument] = pending
        if item.is_final():
            pending = 0
    return depths
