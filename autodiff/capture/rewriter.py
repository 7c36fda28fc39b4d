"""Splices hooks into a copy of a code object.

Every original instruction still runs, in the function's own frame and with its own source position. A hook only
looks at an operand beforehand and returns it, or a stand-in for it: `f(a)` becomes `callee(f)(a)` and `a * b` becomes
`left(a, b) * b`. So tracebacks, warnings, `super()` and `locals()` act as in the original. Nested code is left as it
is, and gets its own twin when it is called.
"""

from __future__ import annotations

from types import CodeType, ModuleType
from typing import Any, NamedTuple

from bytecode import UNSET, BinaryOp, Bytecode, Instr, Label
from bytecode.instr import InstrLocation

from autodiff.capture import dialect
from autodiff.capture.dialect import Spelled
from autodiff.capture.flags import identity_with_boolean
from autodiff.capture.observer import DELETED, Use
from autodiff.capture.resumable import Lines, Machine
from autodiff.capture.rotation import rotated
from autodiff.tensor.signatures import Function

HOOK_STACK = 5  # The most slots that a hook and its arguments take.


class Constant(NamedTuple):
    """A hook's argument that does not come from the stack."""

    value: object


def rewrite(original: CodeType, namespace: dict[str, object], hooks: ModuleType, observed: bool) -> CodeType:
    """The twin of `original`. `hooks` is the module `eager` or, if `observed`, the module `watched`."""
    # `bytecode` goes by names, and an inlined comprehension's variable may have the name of a free one.
    code = original.replace(co_freevars=tuple(f"{name}.free" for name in original.co_freevars))
    # Hooks leave the stack as they find it, so the old depths hold; working them out again would double the cost.
    program = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    items: list[Any] = list(program)
    if observed:
        items = [x for item in items for x in (dialect.spelled_out(item) if isinstance(item, Instr) else [item])]
        items = rotated(items) if dialect.VERSION >= (3, 14) else items
    callables = dialect.find_callables(items)
    machine = Machine.of(code, items) if observed else None
    spliced: list[object] = []
    location = None
    for index, item in enumerate(items):
        before: Spelled = []
        after: Spelled = []
        if isinstance(item, Instr):
            location = item.location
            spliced += _assembled(machine.before(index), location) if machine else ()
            if index in callables:
                before += _replace(callables[index], hooks.callee)
            before += _notices(items, index, original, hooks, observed)
            is_method = dialect.loads_for_call(item)
            if is_method and (observed or item.name != "LOAD_GLOBAL"):
                load, after = dialect.split_load(item)
                item = Instr(*load, location=location)
            before += _before_store(item, code, hooks)
            if observed:
                after = _after_read(item, code, hooks) + after
            if observed or not _reads_module(items, index, namespace):
                before += _before(item, hooks)
            if split := dialect.split_test(item):
                before, item, after = before + split[0], Instr(*split[1], location=location), split[2]
            before += _before_protocol(items, index, hooks)
            if item.name == "LOAD_SUPER_ATTR":
                before += _replace(3, hooks.inherited, 2, 1, Constant(dialect.name_of(item))) + [("POP_TOP", UNSET)]
                item = Instr("POP_TOP", location=location)
        spliced += [Instr(name, argument, location=location) for name, argument in before]
        spliced.append(item)
        spliced += [Instr(name, argument, location=location) for name, argument in after]
        spliced += _assembled(machine.after(index), location) if machine else ()
    program[:] = [*spliced, *_assembled(machine.tail(), location)] if machine else spliced
    program.argnames = list(code.co_varnames)  # Keeps every local in its slot, not the arguments alone.
    room = HOOK_STACK + (len(machine.names) + len(machine.cells) if machine else 0)
    twin = program.to_code(stacksize=code.co_stacksize + room, compute_exception_stack_depths=False)
    return twin.replace(co_freevars=original.co_freevars)


def _assembled(lines: Lines, location: InstrLocation | None) -> list[Instr | Label]:
    return [line if isinstance(line, Label) else Instr(*line, location=location) for line in lines]


def _notices(items: list[Any], index: int, code: CodeType, hooks: ModuleType, observed: bool) -> Spelled:
    """The hooks that only look at an instruction's operands."""
    item, spelled = items[index], []
    for depth, use in dialect.unfollowed_uses(item):
        if use is Use.ITEMS and not item.name.startswith("MATCH"):
            spelled += _replace(depth, hooks.as_dict if item.name.startswith("DICT") else hooks.delegated)
        if observed or use is not Use.KEY:
            spelled += _notify(hooks.used, depth, Constant(use))
    if item.name == "IS_OP" and type(dialect.constant_of(items[index - 1])) is bool:
        spelled += _notify(identity_with_boolean, 2, 1)
    elif item.name == "IS_OP" and observed and dialect.constant_of(items[index - 1]) is dialect.NO_CONSTANT:
        spelled += _notify(hooks.identical, 2, 1)
    return spelled


def _call(hook: Function, arguments: tuple[int | Constant | Spelled, ...]) -> Spelled:
    """Push `hook(*arguments)`, where an integer stands for the value at that depth of the stack."""
    spelled: Spelled = [("LOAD_CONST", hook)]
    for pushed, argument in enumerate(arguments, 1):
        if isinstance(argument, int):
            spelled.append(("COPY", argument + pushed))
        else:
            spelled += [("LOAD_CONST", argument.value)] if isinstance(argument, Constant) else argument
    return spelled + dialect.call_hook(len(arguments))


def _replace(depth: int, hook: Function, *others: int | Constant | Spelled) -> Spelled:
    """Replace the value at `depth` by `hook(value, *others)`."""
    if depth == 1 and not any(isinstance(other, int) for other in others):
        load, _, *rest = _call(hook, (1, *others))
        return [load, ("SWAP", 2), *rest]
    return [*_call(hook, (depth, *others)), ("SWAP", depth + 1), ("POP_TOP", UNSET)]


def _notify(hook: Function, *arguments: int | Constant | Spelled) -> Spelled:
    return [*_call(hook, arguments), ("POP_TOP", UNSET)]


def _before(instruction: Instr, hooks: ModuleType) -> Spelled:
    """The hooks that both twins have."""
    if dialect.reads_item(instruction):
        return _replace(2, hooks.container, 1)
    if dialect.is_unary(instruction):
        return _replace(1, hooks.operand)
    if depth := dialect.iterated_depth(instruction):
        return _replace(depth, hooks.iterator if instruction.name == "GET_ITER" else hooks.iterable)
    match instruction.name:
        case "BINARY_OP":
            name = BinaryOp(instruction.arg).name  # type: ignore[arg-type]
            if name.endswith("REMAINDER"):
                return _replace(1, hooks.formatted, 2) + _replace(2, hooks.updated, 1)
            return _replace(2, hooks.updated if name.startswith("INPLACE") else hooks.left, 1)
        case "BINARY_SLICE":
            return _replace(3, hooks.container, Constant(None))
        case "STORE_SUBSCR":
            return _replace(2, hooks.target, 3)
        case "DELETE_SUBSCR":
            return _replace(2, hooks.target, Constant(None))
        case "STORE_SLICE":
            return _replace(3, hooks.target, 4)
        case "LOAD_ATTR":
            return _replace(1, hooks.owner, Constant(dialect.name_of(instruction)))
        case "STORE_ATTR" | "DELETE_ATTR":
            return _replace(1, hooks.assignee, Constant(dialect.name_of(instruction)))
    return []


def _before_protocol(items: list[Any], index: int, hooks: ModuleType) -> Spelled:
    """The hooks of comparisons, `in`, tests of truth, `with` and f-strings."""
    item = items[index]
    if item.name == "COMPARE_OP":
        is_tested = getattr(items[index + 1], "name", "").startswith("POP_JUMP")
        return _replace(2, hooks.compared, 1, Constant(is_tested and "NONE" not in items[index + 1].name))
    if item.name == "CONTAINS_OP":
        return _replace(1, hooks.searched, 2)
    if item.name in dialect.TESTS_TRUTH:
        return [] if _gives_flag(items[index - 1], item) else _replace(1, hooks.tested)
    if depth := dialect.formatted_depth(item):
        return _replace(depth, hooks.shown)
    return _replace(1, hooks.entered) if dialect.enters_block(items, index) else []


def _variable(instruction: Instr, code: CodeType) -> Constant | Spelled | None:
    """The name of the global, or the enclosing function's cell, that `instruction` uses."""
    if instruction.name in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"):
        return Constant(dialect.name_of(instruction))
    if instruction.name in ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF"):
        name = dialect.name_of(instruction)
        return dialect.load_cell(name) if name in code.co_freevars else None
    return None


def _after_read(instruction: Instr, code: CodeType, hooks: ModuleType) -> Spelled:
    if instruction.name == "IMPORT_FROM":
        return _replace(1, hooks.imported, 2, Constant(instruction.arg))
    variable = _variable(instruction, code)
    return _replace(1, hooks.read_variable, variable) if variable and instruction.name.startswith("LOAD") else []


def _before_store(instruction: Instr, code: CodeType, hooks: ModuleType) -> Spelled:
    variable = _variable(instruction, code)
    if variable is None or instruction.name.startswith("LOAD"):
        return []
    if instruction.name.startswith("STORE"):
        return _replace(1, hooks.store_variable, variable)
    return _notify(hooks.store_variable, Constant(DELETED), variable)


def _reads_module(items: list[Any], index: int, namespace: dict[str, object]) -> bool:
    """Whether this is `np.sin` or the like: the commonest read of all, and one with nothing to follow."""
    previous = items[index - 1]
    return (
        items[index].name in ("LOAD_ATTR", "LOAD_METHOD")
        and getattr(previous, "name", None) == "LOAD_GLOBAL"
        and type(namespace.get(dialect.name_of(previous))) is ModuleType
    )


def _gives_flag(previous: object, test: Instr) -> bool:
    """Whether the operand of `test` has no methods of the user's, as it comes from a comparison."""
    name = getattr(previous, "name", None)
    return name in ("CONTAINS_OP", "IS_OP") or (name == "COMPARE_OP" and test.name.startswith("POP_JUMP"))
