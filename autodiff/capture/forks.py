"""Finds the branches whose arms only compute: from a comparison to the place where all its paths meet again.

Under `jit` such a branch need not be a guard, since `merging` can run every arm. Instructions are put in terms that
Python versions share, and a branch with one that is not recognised is left alone.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any, NamedTuple

from bytecode import BinaryOp, Bytecode, Compare, FreeVar, Instr, Label, TryBegin

from autodiff.capture import dialect

MOST_STEPS = 200
RETURNED = 1 << 30
"""The place after a `return`. A jump back to the head of a loop leads to this plus the head's index."""

_SILENT = frozenset({"NOP", "NOT_TAKEN", "PRECALL", "TO_BOOL", "RESUME", "COPY_FREE_VARS"})
_SEES_LOCALS = frozenset({"locals", "vars", "eval", "exec"})
_OPERATORS = {"ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "POWER": "pow"}
_OPERATORS |= {"REMAINDER": "mod", "FLOOR_DIVIDE": "floordiv", "MATRIX_MULTIPLY": "matmul"}


class Step(NamedTuple):
    kind: str
    argument: Any = None
    takes: int = 0
    gives: int = 0


@dataclass(frozen=True, eq=False)
class Fork:
    steps: dict[int, list[Step]]  # By the index of their instruction. The first is the comparison.
    operands: int  # How much of the stack it takes.
    join: int
    stored: list[str]  # The variables that an arm assigns and that may be read later.
    results: int  # How much it leaves on the stack.
    cells: list[str]


_ITEM = Step("item", None, 2, 1)
_SIMPLE = {
    "POP_TOP": Step("pop", None, 1),
    "PUSH_NULL": Step("null", None, 0, 1),
    "UNARY_NEGATIVE": Step("negative", None, 1, 1),
    "STORE_SUBSCR": Step("write", None, 3),
    "RETURN_VALUE": Step("jump", RETURNED),
}


def _variable_steps(item: Instr) -> Iterator[Step]:
    verbs = [word for word in item.name.split("_") if word in ("LOAD", "STORE")]
    for verb, name in zip(verbs, item.arg if isinstance(item.arg, tuple) else [dialect.name_of(item)]):
        yield Step("load", name, 0, 1) if verb == "LOAD" else Step("store", name, 1)


def _steps(item: Any, index: int, labels: dict[Label, int]) -> list[Step] | None:
    if not isinstance(item, Instr):
        return [] if isinstance(item, Label) else None
    name, argument = item.name, item.arg
    if name in _SILENT or name in _SIMPLE:
        return [_SIMPLE[name]] if name in _SIMPLE else []
    if name.startswith(("LOAD_FAST", "STORE_FAST")) and "CLEAR" not in name and isinstance(argument, str | tuple):
        return list(_variable_steps(item))
    if dialect.reads_item(item):
        return [_ITEM]
    if isinstance(argument, Label):
        target = labels[argument]
        if name.startswith("JUMP") and "_IF_" not in name:
            return [Step("jump", target if target > index else RETURNED + target)]
        if name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE")):
            return [Step("branch", (name.endswith("TRUE"), target if target > index else RETURNED + target), 1)]
    steps = _with_argument(item)
    if steps and dialect.loads_for_call(item):
        return [*steps, _SIMPLE["PUSH_NULL"], *[Step("swap", None, 2, 2)] * dialect.NULL_COMES_FIRST]
    return steps


def _with_argument(item: Instr) -> list[Step] | None:
    argument: Any = item.arg
    match item.name:
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            return [Step("constant", argument, 0, 1)]
        case "RETURN_CONST":
            return [Step("constant", argument, 0, 1), _SIMPLE["RETURN_VALUE"]]
        case "LOAD_DEREF":
            return [Step("cell" if isinstance(argument, FreeVar) else "load", argument.name, 0, 1)]
        case "LOAD_GLOBAL":
            return [Step("variable", dialect.name_of(item), 0, 1)]
        case "LOAD_ATTR" | "LOAD_METHOD":
            return [Step("attribute", dialect.name_of(item), 1, 1)]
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
            return [Step("slice", None, 2, 1), _ITEM if item.name == "BINARY_SLICE" else _SIMPLE["STORE_SUBSCR"]]
        case "BUILD_TUPLE":
            return [Step("pack", None, argument, 1)]
        case "COPY" | "SWAP":
            return [Step(item.name.lower(), None, argument, argument + (item.name == "COPY"))]
    return None


def _explore(items: list[Any], start: int, operands: int, labels: dict[Label, int]) -> Fork | None:
    """Advance the earliest path until only one is left."""
    depths, steps = {start: operands}, dict[int, list[Step]]()
    has_forked = False
    while len(depths) > 1 or not has_forked:
        index = min(depths)
        found = _steps(items[index], index, labels) if index < RETURNED and len(steps) < MOST_STEPS else None
        if found is None or (steps and not has_forked and any(step.kind != "branch" for step in found)):
            return None
        depth, targets, steps[index] = depths.pop(index), [index + 1], found
        for step in found:
            if depth < step.takes:
                return None
            depth += step.gives - step.takes
            if step.kind in ("jump", "branch"):
                targets = [step.argument] if step.kind == "jump" else [index + 1, step.argument[1]]
                has_forked = True
        if any(depths.setdefault(target, depth) != depth for target in targets):
            return None
    [(join, results)] = depths.items()
    stored, cells = ({x.argument for found in steps.values() for x in found if x.kind == k} for k in ("store", "cell"))
    return Fork(steps, operands, join, sorted(stored), results, sorted(cells))


def _is_read(name: str, items: list[Any], start: int, labels: dict[Label, int]) -> bool:
    """Whether some path from `start`, or from an exception handler, may use the variable before it assigns it."""
    handlers: list[Any] = [x.target for x in items if isinstance(x, TryBegin)]
    pending, seen = [labels[label] for label in handlers], set()
    pending += [] if start == RETURNED else [start % RETURNED]
    while pending:
        index = pending.pop()
        if index in seen or index >= len(items):
            continue
        seen.add(index)
        item = items[index]
        if isinstance(item, Instr):
            if "FAST" in item.name and name in (item.arg if isinstance(item.arg, tuple) else [item.arg]):
                if item.name in ("STORE_FAST", "STORE_FAST_STORE_FAST"):
                    continue
                if item.name != "STORE_FAST_LOAD_FAST" or item.arg[0] != name:  # type: ignore[index]
                    return True
                continue
            if isinstance(item.arg, Label):
                pending.append(labels[item.arg])
            if item.is_final():
                continue
        pending.append(index + 1)
    return False


@functools.lru_cache(maxsize=256)
def whole_function(code: CodeType) -> Fork | None:
    """A function that an arm calls, if it only computes too."""
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or code.co_kwonlyargcount:
        return None
    items = list(Bytecode.from_code(code))
    labels = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
    steps: Any = {index: _steps(item, index, labels) for index, item in enumerate(items)}
    if len(steps) > MOST_STEPS or None in steps.values() or any("BACKWARD" in getattr(x, "name", "") for x in items):
        return None
    return Fork(steps, 0, RETURNED, [], 1, list(code.co_freevars))


def find_forks(code: CodeType, items: list[Any]) -> dict[int, Fork]:
    """The forks, by the index of their comparison."""
    if _SEES_LOCALS.intersection(code.co_names):
        return {}
    labels = {item: index for index, item in enumerate(items) if isinstance(item, Label)}
    forks = {}
    for index, item in enumerate(items):
        if getattr(item, "name", None) == "COMPARE_OP" and not dialect.tests_equality(item):
            is_chained = [getattr(x, "name", None) for x in items[index - 2 : index]] == ["SWAP", "COPY"]
            fork = _explore(items, index, 2 + is_chained, labels)
            if fork and (fork.join == RETURNED or isinstance(items[fork.join % RETURNED], Label)):
                forks[index] = replace(fork, stored=[x for x in fork.stored if _is_read(x, items, fork.join, labels)])
    return forks
