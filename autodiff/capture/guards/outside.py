"""Taking in what a trace reads from outside itself.

Every outer object passes through `Outside.adopt` before the traced code sees it, so that whatever was not adopted
was made during the trace. Each sort has its guard and its stand-in:

    arrays and floats       guarded by type and shape; the code sees a tensor over an input of the graph
    other values            guarded by value
    containers              guarded by length and keys; the code sees a copy that holds the adopted items
    everything else         guarded by type or identity; its attributes are adopted as they are read
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, IntEnum
from functools import partial
from itertools import combinations
from operator import is_
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from autodiff.capture.guards import kinds
from autodiff.capture.guards.checks import Checks, Declined, Source
from autodiff.capture.guards.state import Opaque, state_of
from autodiff.tape.boundary import handle_like, live_value
from autodiff.tape.variable import Variable, open_tapes
from autodiff.tensor.tensor import Tensor
from gradients import Traced

_FEW = 8  # Longer sequences are checked in bulk.


class Floats(IntEnum):
    """Which Python floats are inputs. The others are guarded by value, and compiled in."""

    NONE = 0
    NAMED = 1  # Arguments, globals, cells, attributes and the values of dicts.
    ALL = 2  # Also defaults, and the items of captured lists and tuples, which mostly are tables of constants.
    NEVER = 3  # No level reaches this: the constants of installed libraries.


@dataclass
class Input:
    """An array or a number that the plan reads on each call."""

    source: Source
    original: Any
    handle: Tensor
    initial: Any

    def current(self) -> Any:
        """`initial`, until the function writes to it."""
        return self.handle.held if type(self.handle) is Variable else self.handle.value


@dataclass
class Adopted:
    original: Any
    source: Source
    stand_in: Any
    contents: tuple[Any, ...] | None = None  # What a container's copy held at first.


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _holds(container: Any, items: tuple[Any, ...]) -> bool:
    return len(container) == len(items) and (all(map(is_, container, items)) or all(map(kinds.same, container, items)))


def _inert(x: Any) -> Any:
    """The numbers in a tensor that no tape follows any more, or None. They cannot be written to."""
    value = live_value(x)
    if isinstance(value, Traced):
        return None
    return np.broadcast_to(value, value.shape) if type(value) is np.ndarray else value


class Outside:
    """`new_input(value)` gives a traced value for an array or a number; `weaken(value)` makes one a Python float."""

    def __init__(self, new_input: Callable[[Any], Any], weaken: Callable[[Any], Any], floats: Floats) -> None:
        self.checks = Checks()
        self.inputs: list[Input] = []
        self.lifted_floats = False
        self.order_matters = False  # Whether the code asked how an array lies in memory.
        self.reshaped = False
        self.calls_back = False  # Whether the plan will call the user's code.
        self.adopted: dict[int, Adopted] = {}  # By the id of the original, and of its stand-in.
        self.cells: dict[int, Source] = {}
        self.special: dict[int, Source] = {}  # Methods that Python finds by itself, with no attribute read.
        self._classes: set[type] = set()
        self._new_input = new_input
        self._weaken = weaken
        self._floats = floats
        self._tapes_around = bool(open_tapes.stack)
        self._peers: dict[Any, list[Source]] = defaultdict(list)  # Objects that could turn out to be one and the same.

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        names = self.checks.unpack("args", len(args))
        positional = [
            self.adopt(x, Source(name, f"argument {position}"), Floats.NAMED, argument=True)
            for position, (name, x) in enumerate(zip(names, args))
        ]
        changed = f"tuple(kwargs) != {tuple(kwargs)!r}" if kwargs else "kwargs"
        self.checks.miss_if(changed, f"the keyword arguments are {list(kwargs)}")
        return positional, {
            key: self.adopt(x, Source(f"kwargs[{key!r}]", key), Floats.NAMED, argument=True)
            for key, x in kwargs.items()
        }

    def adopt(self, thing: Any, source: Source, floats: Floats = Floats.NAMED, argument: bool = False) -> Any:
        """Guard `thing`, which `source` gives, and return its stand-in. Floats are inputs from level `floats` up."""
        checks, kind = self.checks, type(thing)
        lifts = floats <= self._floats
        if kind is float and lifts or issubclass(kind, np.number) and floats is not Floats.NEVER:
            source = self._require_type(source, kind)
            self.lifted_floats |= kind is float
            return self._input(thing, source)
        if kinds.is_value(thing) and not (kind is tuple and self._has_inputs(thing, floats, argument)):
            source, constant = checks.bind(source), checks.constant(thing)
            changed = (
                f"{source.code} is not {constant} and not {checks.constant(kinds.same)}({source.code}, {constant})"
            )
            on_floats = floats is not Floats.NEVER and kinds.has_floats(thing)
            checks.miss_if(changed, f"{source.label} == {thing!r:.40}", on_floats)
            return thing
        if id(thing) in self.adopted:
            known = self.adopted[id(thing)]
            if source.code != known.source.code:
                checks.miss_if(f"{source.code} is not {known.source.code}", f"{source.label} is {known.source.label}")
            return known.stand_in
        if kind is np.ndarray:
            return self._array(thing, source)
        if kind is Variable and type(thing.held).__module__ == "numpy":
            return self._variable(thing, source)
        if issubclass(kind, Traced):
            return self._tensor(thing, source)
        if issubclass(kind, np.ndarray):
            raise Declined(f"reads {source.label}, a {kind.__name__}, which is no plain array")
        if issubclass(kind, (tuple, list, dict, set, frozenset, deque)):
            return self._container(thing, source, floats, argument)
        if kind is MethodType or kind is BuiltinFunctionType and not kinds.is_code(thing):
            return self._method(thing, source)
        if issubclass(kind, partial):
            source = self._require_type(source, kind)
            function, args, keywords = (
                self.adopt(getattr(thing, name), source.attribute(name), floats, argument=True)
                for name in ("func", "args", "keywords")
            )
            return self._remember(thing, source, partial(function, *args, **keywords))
        if kinds.is_code(thing) or isinstance(thing, Enum) or not self._is_plain_instance(thing):
            if source.code != (constant := checks.constant(thing)):
                checks.miss_if(f"{source.code} is not {constant}", f"{source.label} is the same object")
            return self.register(thing, source.label)
        source = self._require_type(source, kind)
        self._peers[kind].append(source)
        return self._remember(thing, source, thing)

    def register(self, thing: Any, label: str) -> Any:
        """Note an outer object that is known by its identity, and return its stand-in."""
        if id(thing) in self.adopted:
            return self.adopted[id(thing)].stand_in
        source = self.checks.root(thing, label)
        self._remember(thing, source, thing)
        if type(thing) is FunctionType:
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                self.cells.setdefault(id(cell), Source(f"{self.checks.constant(cell)}.cell_contents", name))
        elif callable(thing) and not kinds.is_code(thing) and kinds.in_toolkit(type(thing)):
            return self._transform(thing, source)
        return thing

    def watch_class(self, kind: type) -> None:
        """Note the special methods and properties of a user's class, so that each is guarded if it is entered."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            if not kinds.is_installed(base.__module__):
                for name, member in vars(base).items():
                    source = self.checks.root(kind, kind.__name__).attribute(name)
                    if type(member) is property:
                        self.special.setdefault(id(member.fget), source.attribute("fget"))
                    elif type(member) is FunctionType and name.startswith("__"):
                        self.special.setdefault(id(member), source)

    def rebuilt(self, record: Any) -> Any:
        """A copy of an outer dataclass instance that holds its adopted attributes, for code that no hook sees."""
        source = self.adopted[id(record)].source
        values = {
            name: self.adopt(value, source.attribute(name), argument=True)
            for name, value in kinds.attributes(record).items()
        }
        return kinds.with_attributes(type(record), values)

    def pin(self, thing: Any) -> None:
        """Guard all the state of an adopted object."""
        source, checks = self.adopted[id(thing)].source, self.checks
        try:
            state = checks.constant(state_of(thing))
        except Opaque as error:
            raise Declined(f"uses {source.label}, whose state is hidden in a {error.args[0].__name__}") from None
        changed = f"not {checks.constant(kinds.same)}({checks.constant(state_of)}({source.code}), {state})"
        checks.miss_if(changed, f"nothing in {source.label} has changed")

    def pin_input(self, found: Input) -> None:
        """Guard the contents of an input, as Python has looked at them."""
        code = found.source.code
        if isinstance(found.original, np.ndarray):
            changed = f"{code}.tobytes() != {self.checks.constant(found.original.tobytes())}"
        else:
            constant = self.checks.constant(found.original)
            changed = f"{code} is not {constant} and not {self.checks.constant(kinds.same)}({code}, {constant})"
        self.checks.miss_if(changed, f"{found.source.label} holds the same numbers")

    def finish(self) -> list[Input]:
        """Add the guards that need the whole trace. Returns the inputs that were written to."""
        for known in self.adopted.values():
            if known.contents is not None and not _holds(_contents(known.stand_in), known.contents):
                raise Declined(f"changes {known.source.label}", passing=True)
        for sources in self._peers.values():
            if len(sources) > 3:
                ids = ", ".join(f"id({source.code})" for source in sources)
                self.checks.miss_if(
                    f"len({{{ids}}}) != {len(sources)}", f"{sources[0].label} and its like are distinct"
                )
            else:
                for a, b in combinations(sources, 2):
                    self.checks.miss_if(f"{a.code} is {b.code}", f"{a.label} is not {b.label}")
        arrays = [found for found in self.inputs if id(found.original) in self.adopted]
        written = [x for x in self.inputs if x.current() is not x.initial]
        for found in arrays:
            if is_written := found.current() is not found.initial:
                self._require_writable(found, [other for other in arrays if other is not found])
            if self.order_matters and found.original.ndim > 1 or is_written and self.reshaped:
                changed = f"{found.source.code}.strides != {found.original.strides}"
                self.checks.miss_if(changed, f"{found.source.label} has the same strides")
        if self.calls_back:
            self._fix_instances(written)
        return written

    def _fix_instances(self, written: list[Input]) -> None:
        """A callback reads the very objects that it saw during the trace, and reads them before any write is made."""
        if written:
            raise Declined(f"writes to {written[0].source.label}, which code with a custom rule may read")
        for known in self.adopted.values():
            if (
                known.stand_in is known.original
                and (constant := self.checks.constant(known.original)) != known.source.code
            ):
                self.checks.miss_if(
                    f"{known.source.code} is not {constant}", f"{known.source.label} is the same object"
                )

    def _require_writable(self, target: Input, others: list[Input]) -> None:
        code, label = target.source
        if not target.original.flags.writeable:
            raise Declined(f"writes to {label}, which is read-only", passing=True)
        if self.reshaped and not target.original.flags.forc:  # A tensor cannot tell which reshapes of it are views.
            raise Declined(f"writes to {label}, which is not contiguous", passing=True)
        self.checks.miss_if(f"not {code}.flags.writeable", f"{label} is writable")
        for other in others:
            if np.may_share_memory(target.original, other.original):
                raise Declined(f"writes to {label}, which shares memory with {other.source.label}", passing=True)
            overlap = f"{self.checks.constant(np.may_share_memory)}({code}, {other.source.code})"
            self.checks.miss_if(overlap, f"{label} shares no memory with {other.source.label}")

    def _remember(self, thing: Any, source: Source, stand_in: Any) -> Any:
        self.watch_class(type(thing))
        self.adopted[id(thing)] = self.adopted[id(stand_in)] = Adopted(thing, source, stand_in)
        return stand_in

    def _require_type(self, source: Source, kind: type) -> Source:
        source = self.checks.bind(source)
        changed = f"type({source.code}) is not {self.checks.constant(kind)}"
        self.checks.miss_if(changed, f"{source.label} is a {kind.__name__}")
        return source

    def _has_inputs(self, items: Any, floats: Floats, argument: bool) -> bool:
        floats = floats if argument else max(floats, Floats.ALL)
        return floats <= self._floats and any(
            self._has_inputs(x, floats, True) if type(x) is tuple else isinstance(x, (float, np.number)) for x in items
        )

    def _is_plain_instance(self, thing: Any) -> bool:
        """Whether another instance with the same attributes would do as well."""
        kind = type(thing)
        installed = kinds.is_installed(kind.__module__) and kind.__name__ != "SimpleNamespace"
        return kinds.holds_only_attributes(kind) and (not installed or kinds.is_record(thing))

    def _input(self, thing: Any, source: Source) -> Tensor:
        value = self._new_input(thing)
        handle = handle_like(thing, self._weaken(value) if type(thing) is float else value)
        self.inputs.append(Input(source, thing, handle, handle.value))
        return handle

    def _array(self, array: np.ndarray, source: Source) -> Any:
        source = self.checks.bind(source)
        if array.dtype.hasobject or not array.dtype.isnative:
            raise Declined(f"reads {source.label}, an array of {array.dtype}")
        if array.dtype.kind not in "biufc":  # Text, dates and records stay as they are, and cannot be written.
            stand_in = self._remember(array, source, array.view())
            stand_in.flags.writeable = False
            self.pin(array)
            return stand_in
        code, constant = source.code, self.checks.constant
        self.checks.miss_if(
            f"type({code}) is not {constant(np.ndarray)} or {code}.shape != {array.shape} "
            f"or {code}.dtype is not {constant(array.dtype)} and {code}.dtype != {constant(array.dtype)}",
            f"{source.label} is an array of {array.dtype}{list(array.shape)}",
        )
        self._peers[array.shape, array.dtype].append(source)
        return self._remember(array, source, self._input(array, source))

    def _tensor(self, tensor: Traced, source: Source) -> Any:
        numbers = self.checks.bind(Source(f"{self.checks.constant(_inert)}({source.code})", source.label))
        if (value := _inert(tensor)) is None:
            self.checks.miss_if(f"{numbers.code} is not None", f"a tape follows {source.label}")
            raise Declined("")  # A tape or a transform is at work around this call, and has to see each op.
        stand_in = self.adopt(value, numbers)
        self.adopted[id(tensor)] = Adopted(tensor, source, stand_in)
        return stand_in

    def _variable(self, variable: Variable, source: Source) -> Variable:
        source = self._require_type(source, Variable)
        if self._tapes_around:
            raise Declined("", passing=True)
        held, constant = variable.held, self.checks.constant
        self.checks.miss_if(f"{constant(open_tapes)}.stack", "no tape is open")
        self.checks.miss_if(
            f"(type({source.code}.held), {source.code}.shape, {source.code}.dtype, {source.code}.trainable) "
            f"!= {constant((type(held), held.shape, held.dtype, variable.trainable))}",
            f"{source.label} holds {held.dtype}{list(held.shape)}",
        )
        stand_in = Variable(self._new_input(held), variable.trainable, variable.name)
        self.inputs.append(Input(source.attribute("held"), held, stand_in, stand_in.held))
        self._peers[Variable].append(source)
        return self._remember(variable, source, stand_in)

    def _method(self, method: Any, source: Source) -> Any:
        source = self._require_type(source, type(method))
        owner = self.adopt(
            method.__self__, Source(f"{source.code}.__self__", source.label.rpartition(".")[0] or "self")
        )
        if type(method) is MethodType:
            return MethodType(self.adopt(method.__func__, Source(f"{source.code}.__func__", source.label)), owner)
        self.adopt(method.__name__, source.attribute("__name__"))
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _transform(self, transform: Any, source: Source) -> Any:
        """No hook sees a transform fetch the function that it wraps, so it gets the stand-in beforehand."""
        own = kinds.attributes(transform)
        inner = {
            name: self.adopt(x, self.checks.root(x, kinds.name_of(x)))
            for name, x in own.items()
            if callable(x) and not name.startswith("_")
        }
        if all(own[name] is x for name, x in inner.items()):
            return transform
        return self._remember(transform, source, kinds.with_attributes(type(transform), own | inner))

    def _container(self, container: Any, source: Source, floats: Floats, argument: bool) -> Any:
        kind = type(container)
        source = self._require_type(source, kind)
        if isinstance(container, tuple):
            stand_in = tuple.__new__(kind, self._items(container, source, None, floats, argument))
            return self._remember(container, source, stand_in)
        base = next(b for b in (OrderedDict, dict, list, set, frozenset, deque) if issubclass(kind, b))
        # It is remembered before its items are adopted, as one of them may be the container itself.
        stand_in = self._remember(container, source, copy.copy(container) if kind is not base else container.copy())
        self._peers[kind].append(source)
        if isinstance(container, dict):
            keys = self._fixed(tuple(container), source, f"the keys of {source.label} are the same")
            values = Source(f"{source.code}.values()", source.label)
            for key, item in zip(keys, self._items(tuple(container.values()), values, keys, floats, argument)):
                base.__setitem__(stand_in, key, item)  # type: ignore[attr-defined]
        elif isinstance(container, (set, frozenset)):
            self._fixed(tuple(container), source, f"{source.label} holds the same items")
        else:
            for position, item in enumerate(self._items(tuple(container), source, None, floats, argument)):
                stand_in[position] = item
        if getattr(container, "__dict__", None) is container:
            stand_in.__dict__ = stand_in
        elif hasattr(container, "__dict__"):
            vars(stand_in).update(self.adopt(vars(container), source.attribute("__dict__"), floats, argument))
        self.adopted[id(container)].contents = _contents(stand_in)
        return stand_in

    def _fixed(self, items: tuple[Any, ...], source: Source, text: str, on_floats: bool = False) -> tuple[Any, ...]:
        """Guard by one call that `source` yields these very items."""
        checks = self.checks
        if all(type(x) is str for x in items):
            checks.miss_if(f"tuple({source.code}) != {checks.constant(items)}", text)
            return items
        checks.miss_if(f"not {checks.constant(_holds)}({source.code}, {checks.constant(items)})", text, on_floats)
        for x in items:
            for part in x if type(x) is tuple else (x,):
                if not kinds.is_value(part):
                    self.register(part, f"an item of {source.label}")
        return items

    def _items(self, items: tuple[Any, ...], source: Source, keys: Any, floats: Floats, argument: bool) -> Any:
        """The stand-ins for the items of a sequence, or for the values of a dict that has `keys`."""
        if keys is None and not argument and not hasattr(items, "_fields"):
            floats = max(floats, Floats.ALL)
        if len(items) > _FEW:
            if floats <= self._floats and all(type(x) is float for x in items):
                return self._packed_floats(items, source)
            if all(kinds.is_value(x) or kinds.is_code(x) for x in items) and not self._has_inputs(items, floats, True):
                on_floats = floats is not Floats.NEVER and kinds.has_floats(items)
                return self._fixed(tuple(items), source, f"{source.label} holds the same items", on_floats)
        names = self.checks.unpack(source.code, len(items))
        return [
            self.adopt(item, Source(name, f"{source.label}[{key!r}]"), floats, argument)
            for name, key, item in zip(names, keys or range(len(items)), items)
        ]

    def _packed_floats(self, items: tuple[float, ...], source: Source) -> list[Tensor]:
        code, label = source
        changed = f"len({code}) != {len(items)} or set(map(type, {code})) != {{float}}"
        self.checks.miss_if(changed, f"{label} holds {len(items)} floats")
        self.lifted_floats = True
        array = self.checks.bind(Source(f"{self.checks.constant(np.fromiter)}({code}, float, {len(items)})", label))
        packed = self._input(np.array(items), array)
        return [Tensor(self._weaken(packed[position].value)) for position in range(len(items))]
