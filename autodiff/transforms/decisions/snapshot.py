"""The state that a function can reach, kept so that it can be put back after the function has been called again."""

from __future__ import annotations

import contextlib
import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from autodiff.tape.borrowed import before_write
from autodiff.tape.variable import Variable
from autodiff.tensor.tensor import Tensor
from autodiff.transforms.transformed import Transformed
from gradients import Traced
from gradients.errors import IS_USER_FILE

_ATOMS = frozenset({int, float, complex, str, bytes, bool, type(None), np.float64, np.float32, np.int64, range})
_MISSING = object()
_CURSORS = frozenset(map(type, [iter([]), iter(()), iter(range(0)), iter(np.empty(0)), reversed([])]))


class Snapshot:
    """Containers, objects, arrays, closures, and the globals that the user's code names."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._undo: list[Callable[[], object]] = []
        self._own_packages: set[str] = set()
        seen: dict[int, object] = {}
        pending = list(roots)[::-1]
        while pending:
            thing = pending.pop()
            if type(thing) not in _ATOMS and id(thing) not in seen:
                seen[id(thing)] = thing
                pending += self._keep(thing)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _keep(self, thing: Any) -> Iterable[object]:
        """Note how to put `thing` itself back, and give what it holds."""
        kind = type(thing)
        if issubclass(kind, Traced):
            return self._keep_tensor(thing)
        if issubclass(kind, np.ndarray):
            if thing.flags.writeable and not issubclass(kind, np.memmap):
                self._undo.append(partial(_restore_array, np.asarray(thing), np.array(thing, order="K")))
            return thing.flat if thing.dtype.hasobject else ()
        if kind is FunctionType:
            return self._keep_function(thing)
        if kind is MethodType:
            return thing.__self__, thing.__func__
        if kind is partial:
            return thing.keywords, thing.args, thing.func
        if issubclass(kind, Transformed):
            return [thing.function]
        if kind is CellType:
            self._undo.append(partial(_restore_cell, thing, contents := _contents(thing)))
            return [contents]
        if kind in (staticmethod, classmethod, property):
            return [thing.fget, thing.fset] if kind is property else [thing.__func__]
        if kind is io.StringIO or kind is io.BytesIO:
            if not thing.closed:
                self._undo.append(partial(thing.__setstate__, thing.__getstate__()))
            return ()
        if kind in _CURSORS and len(state := thing.__reduce__()) > 2 and state[2] is not None:
            self._undo.append(partial(thing.__setstate__, state[2]))
            return ()
        if issubclass(kind, type):
            return self._keep_class(thing) if self._is_users(thing.__module__) else ()
        return [*self._keep_container(thing), *self._keep_attributes(thing)]

    def _keep_tensor(self, tensor: Any) -> Iterable[object]:
        if isinstance(tensor, Variable):
            self._undo.append(partial(setattr, tensor, "held", tensor.held))
        elif isinstance(tensor, Tensor):
            root = tensor.root
            if root.storage and root.storage.lent:  # Then writes go to its buffer.
                return [root.value]
            self._undo.append(partial(setattr, root, "value", root.value))
        return ()

    def _keep_container(self, thing: Any) -> Iterable[object]:
        kind = type(thing)
        if issubclass(kind, dict):
            self._undo.append(partial(_restore_dict, thing, items := list(dict.items(thing))))
            return [value for _, value in items]
        for base in (list, deque, set, bytearray):
            if issubclass(kind, base):
                self._undo.append(partial(_restore_items, base, thing, contents := list(base.__iter__(thing))))
                return contents
        return thing if issubclass(kind, tuple) else ()

    def _keep_attributes(self, thing: object) -> Iterator[object]:
        kind, package = type(thing), str(type(thing).__module__).partition(".")[0]
        # Locks, queues, loggers and our own objects belong to other threads as much as to the function.
        if package in _SHARED and kind.__name__ not in ("SimpleNamespace", "Namespace"):
            return
        yield kind
        with contextlib.suppress(AttributeError, TypeError):
            yield object.__getattribute__(thing, "__dict__")
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                for slot in vars(base).values():
                    if type(slot) is MemberDescriptorType:
                        self._undo.append(partial(_restore_slot, thing, slot, value := _slot(thing, slot)))
                        yield value

    def _keep_class(self, kind: type) -> Iterator[object]:
        yield from kind.__bases__
        for name, value in list(vars(kind).items()):
            if callable(value) or not name.startswith("__"):
                self._undo.append(partial(_restore_member, kind, name, value))
                yield value

    def _keep_function(self, function: FunctionType) -> Iterator[object]:
        yield from (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, function.__dict__)
        if not self._own_packages and IS_USER_FILE[function.__code__.co_filename]:
            self._own_packages.add(str(function.__module__).partition(".")[0])
        if self._is_users(function.__module__, function.__code__.co_filename):
            names, spaces = _names(function.__code__), [function.__globals__]
            for space in spaces:
                for name in names:
                    value = space.get(name, _MISSING)
                    self._undo.append(partial(_restore_global, space, name, value))
                    if type(value) is not ModuleType:
                        yield value
                    elif self._is_users(value.__name__) and all(vars(value) is not other for other in spaces):
                        spaces.append(vars(value))

    def _is_users(self, module: object, path: str | None = None) -> bool:
        """The walk enters the code of one installed package only, which is that of the function itself."""
        package = str(module).partition(".")[0]
        path = path or getattr(sys.modules.get(str(module)), "__file__", None)
        if path is None:
            return package not in _SHARED
        return IS_USER_FILE[path] and ("-packages" not in path or package in self._own_packages)


_SHARED = frozenset({*sys.stdlib_module_names, "autodiff", "gradients", "distributed"})


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names(part) for part in code.co_consts if type(part) is CodeType])


def _differ(now: Iterable[object], before: list[Any]) -> bool:
    return list(map(id, now)) != list(map(id, before))


def _restore_array(array: np.ndarray, copy: np.ndarray) -> None:
    if array.flags.writeable and array.shape == copy.shape and array.tobytes("A") != copy.tobytes("A"):
        before_write(array)
        array[...] = copy


def _restore_dict(table: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if _differ(dict.values(table), [value for _, value in items]) or _differ(dict.keys(table), [k for k, _ in items]):
        table.clear()
        for key, value in items:
            table[key] = value


def _restore_items(base: Any, container: Any, items: list[Any]) -> None:
    if _differ(base.__iter__(container), items):
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)


def _restore_global(space: dict[str, Any], name: str, value: object) -> None:
    if value is not _MISSING:
        space[name] = value
    elif type(space.get(name)) is not ModuleType:  # An import has happened for good.
        space.pop(name, None)


def _restore_member(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name, _MISSING) is not value:
        setattr(kind, name, value)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _restore_cell(cell: CellType, contents: object) -> None:
    if contents is _MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = contents


def _slot(thing: object, slot: MemberDescriptorType) -> object:
    try:
        return slot.__get__(thing)
    except AttributeError:
        return _MISSING


def _restore_slot(thing: object, slot: MemberDescriptorType, value: object) -> None:
    if _slot(thing, slot) is not value:
        slot.__delete__(thing) if value is _MISSING else slot.__set__(thing, value)
