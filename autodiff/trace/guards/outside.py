"""Taking in what a trace reads from outside itself.

Every outer object passes through `Outside.adopt` before the traced code sees it, so that whatever was not adopted
was made during the trace. Each sort has its guard and its stand-in:

    arrays and floats       guarded by type and shape; the code sees a tensor over an input of the graph
    ints that change        likewise
    other values            guarded by value
    containers              guarded by length and keys; the code sees a copy that holds the adopted items
    containers that grow    guarded by type; the code sees a `Growing`
    everything else         guarded by type or identity; its attributes are adopted as they are read
"""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from itertools import combinations
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import Any, NoReturn, TypeVar

import numpy as np

from autodiff.capture.resolver import is_followed, special
from autodiff.tape.boundary import live_value
from autodiff.tape.variable import Variable
from autodiff.tape.variable_expr import VariableExpr
from autodiff.tensor.tensor import Tensor
from autodiff.trace.guards import containers, kinds
from autodiff.trace.guards.arrays import Arrays
from autodiff.trace.guards.checks import Checks, Declined, Source
from autodiff.trace.guards.containers import CONTAINERS, Floats
from autodiff.trace.guards.growing import GROWING, Growing
from autodiff.trace.guards.hints import Hints, Retrace
from autodiff.trace.guards.inputs import Input, Inputs
from autodiff.trace.guards.places import Places
from autodiff.trace.guards.state import Opaque, state_of
from autodiff.trace.guards.text import Texts
from gradients import Traced

T = TypeVar("T")


@dataclass
class Adopted:
    original: Any
    source: Source
    stand_in: Any
    contents: tuple[object, ...] | None = None  # What a container's copy held at first.
    packed: tuple[Any, ...] | None = None  # If that was one packed item: this item, and the values in it.

    @property
    def is_copy(self) -> bool:
        """Whether the stand-in is a container that the traced code may change, as the plan will do likewise."""
        return self.contents is not None or type(self.stand_in) is Growing


class Unseen(Declined):
    """Code that is not followed may depend on more than guards can check, or change something."""


class Sampler:
    """Stands in for a method of Python's generator, which would otherwise be followed into its rejection loops."""

    def __init__(self, method: MethodType) -> None:
        self.method = method

    def __call__(self, /, *args: tuple[object, ...], **kwargs: object) -> Any:
        raise Declined("draws random numbers in code that cannot be followed")


class Outside:
    """Python floats are inputs up to the level `floats`. See `Inputs` for `new_input` and `weaken`."""

    def __init__(self, new_input: Callable[[Any], Any], weaken: Callable[[Any], Any], floats: Floats) -> None:
        self.checks = Checks()
        self.inputs = Inputs(self.checks, new_input, weaken)
        self.arrays = Arrays(self)
        self.floats = floats
        self.hints = Hints()
        self.texts = Texts(self._refuse_text)
        self.opened: set[int] = set()  # The ids of objects whose `__dict__` was read, and of those dicts.
        self.integers: dict[str, set[int]] = defaultdict(set)  # See `Hints`.
        self.places = Places()
        self.shown: list[object] = []  # The traced values that output and other effects will need.
        # For a tracer that runs code on trial. `on_mutable` gets each object that holds the current value of
        # something outer, before that is changed; `on_effect` may refuse an effect that it could not take back.
        self.is_speculating = False
        self.lists: Any = None  # The module that packs lists, which the tracer supplies,
        self.may_pack = False  # and whether a long list of floats may start out packed.
        self.on_mutable: Callable[[object], None] = lambda holder: None
        self.on_effect: Callable[[str], None] = lambda description: None
        self.adopted: dict[int, Adopted] = {}  # By the id of the original, and of its stand-in.
        self.cells: dict[int, Source] = {}
        self.special: dict[int, Source] = {}  # Methods that Python finds by itself, with no attribute read.
        self.calls_back = False  # Whether the plan will call the user's code.
        self.matches = False  # Whether a `match` statement, which no hook sees, may read attributes.
        self._pinned: set[str] = set()
        self.reached: dict[int, tuple[object, str]] = {}  # What unfollowed code may read or hand out, with no stand-in.
        self._classes: set[type] = set()
        self._peers: dict[object, list[Source]] = defaultdict(
            list
        )  # Objects that could turn out to be one and the same.

    def arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> tuple[list[Any], dict[str, Any]]:
        names = self.checks.unpack("args", len(args))
        positional = [
            self.adopt(x, Source(name, f"argument {position}"), argument=True)
            for position, (name, x) in enumerate(zip(names, args))
        ]
        changed = f"tuple(kwargs) != {tuple(kwargs)!r}" if kwargs else "kwargs"
        self.checks.miss_if(changed, f"the keyword arguments are {', '.join(kwargs) or 'none'}", routine=True)
        keywords = {key: self.adopt(x, Source(f"kwargs[{key!r}]", key), argument=True) for key, x in kwargs.items()}
        return positional, keywords

    def adopt(self, thing: object, source: Source, floats: Floats = Floats.NAMED, argument: bool = False) -> Any:
        """Guard `thing`, which `source` gives, and return its stand-in. Floats are inputs from level `floats` up."""
        checks, kind = self.checks, type(thing)
        if kind is float and floats <= self.floats or issubclass(kind, np.number) and floats is not Floats.NEVER:
            return self.inputs.number(thing, source)
        if floats is not Floats.NEVER and self.varies(thing, source):
            return self.inputs.number(thing, source)
        if kinds.is_value(thing):
            floats = containers.level_of_items(thing, floats, argument) if kind is tuple else floats
            has_numbers = containers.has_numbers((thing,))
            if not (has_numbers and floats <= self.floats and kind is tuple):
                checks.require_value(source, thing, on_floats=has_numbers and floats is Floats.ALL)
                return thing
        if id(thing) in self.adopted:
            known = self.adopted[id(thing)]
            checks.require_same(source, known.source.code, f"{source.label} is {known.source.label}")
            return known.stand_in
        if issubclass(kind, np.ndarray):
            return self.arrays.adopt(thing, checks.bind(source))
        if issubclass(kind, Traced):
            return self._tensor(thing, source)
        if kind in GROWING and self._grows(thing, source):
            source = checks.require_type(source, kind)
            growing = Growing(thing, source, self)
            self.on_mutable(growing.added)
            return self.remember(thing, source, growing, peers=kind)
        if issubclass(kind, CONTAINERS):
            return containers.adopt(self, thing, source, floats, argument)
        if kind in (MethodType, MethodWrapperType) or kind is BuiltinFunctionType and _is_bound(thing):
            return self._method(thing, checks.require_type(source, kind))
        if issubclass(kind, partial):
            source = checks.require_type(source, kind)
            function, args, keywords = (
                self.adopt(getattr(thing, name), source.attribute(name), floats, argument=True)
                for name in ("func", "args", "keywords")
            )
            return self.remember(thing, source, kind(function, *args, **keywords))
        if kinds.is_table(thing):
            return self.arrays.table(thing, source)
        if _has_peers(thing) or source.changes and not _is_unique(thing):
            stand_in = self.remember(thing, checks.require_type(source, kind), thing, peers=kind)
        else:
            checks.require_same(source, checks.constant(thing), f"{source.label} is the same object")
            stand_in = self.register(thing, source.label)
        if hasattr(kind, "__index__") and not isinstance(thing, Enum) or _has_compiled_entries(kind):
            self.pin(thing, self.adopted[id(thing)].source)  # A tensor converts its operands where no hook sees.
        return stand_in

    def varies(self, thing: object, source: Source) -> bool:
        """Whether `thing` is a Python number that is likely to differ in the next call."""
        if type(thing) is int and abs(thing) < kinds.LARGEST_INT:
            self.integers[source.label].add(thing)
            if thing not in self.hints.integers.get(source.label, (thing,)):
                self.hints.note_varying(source.label)
        elif type(thing) is not float or self.floats is Floats.NONE:
            return False
        return self.hints.varying.get(source.label, source.changes)

    def _grows(self, container: Any, source: Source) -> bool:
        if self.hints.lengths.setdefault(source.label, len(container)) < len(container):
            self.hints.growing.setdefault(id(container), True)
        return self.hints.growing.get(id(container), False)

    def register(self, thing: object, label: str) -> Any:
        """Note an outer object that is known by its identity, and return its stand-in."""
        source = self.checks.root(thing, label)
        if known := self.adopted.get(id(thing)):
            self._require_identity(known)
            return known.stand_in
        self.remember(thing, source, thing, peers=type(thing) if _has_peers(thing) else None)
        if type(thing) is np.ufunc and "vectorized" in thing.__name__:
            raise Declined(f"reads {label}, which hides a Python function in a ufunc")
        if type(thing) is FunctionType:
            for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or ()):
                self.cells.setdefault(id(cell), Source(f"{self.checks.constant(cell)}.cell_contents", name))
        elif callable(thing) and not kinds.is_code(thing) and kinds.in_toolkit(thing):
            return self._transform(thing, source)
        return thing

    def remember(self, thing: object, source: Source, stand_in: T, peers: object = None) -> Any:
        """Objects with the same `peers` were distinct in the trace, and are guarded to stay so."""
        self.watch_class(type(thing))
        self.adopted[id(thing)] = self.adopted[id(stand_in)] = Adopted(thing, source, stand_in)
        if peers is not None:
            self._peers[peers].append(source)
        return stand_in

    def watch_class(self, kind: type) -> None:
        """Note the special methods and properties of a user's class, so that each is guarded if it is entered."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            for name, member in () if kinds.is_library(kinds.module_name(base)) else vars(base).items():
                home = kind if special(kind, name) is member else base
                source = self.checks.root(home, home.__name__).attribute(name)
                if type(member) is property:
                    self.special.setdefault(id(member.fget), source.attribute("fget"))
                elif type(member) is FunctionType and name.startswith("__"):
                    self.special.setdefault(id(member), source)

    def rebuilt(self, record: object, values: dict[str, object]) -> object:
        """A copy of an outer dataclass instance that holds these attributes, for code that no hook sees."""
        twin = kinds.with_attributes(type(record), values)
        self.adopted[id(twin)] = Adopted(record, self.adopted[id(record)].source, twin)
        return twin

    def pin(self, thing: object, source: Source) -> None:
        """Guard all the state of an outer object."""
        if source.code in self._pinned:
            return
        reached: list[object] = []
        try:
            state = self.checks.constant(state_of(thing, reached))
        except Opaque as error:
            raise Unseen(f"uses {source.label}, which involves {error}", passing=True) from None
        self._pinned.add(source.code)
        self.reached.update({id(x): (x, source.label) for x in reached})
        now = f"{self.checks.constant(state_of)}({source.code})"
        self.checks.miss_if(f"not {self.checks.constant(kinds.same)}({now}, {state})", f"{source.label} is unchanged")

    def label_of(self, thing: object) -> str | None:
        """What the user calls `thing`, if a change to it would reach outside the trace."""
        if known := self.adopted.get(id(thing)):
            return None if kinds.is_table(thing) and thing is not known.original else known.source.label
        if id(thing) in self.reached and not kinds.is_code(thing):
            return self.reached[id(thing)][1]
        return self.label_of_memory(thing)

    def label_of_memory(self, thing: object) -> str | None:
        """The label of an array that code which is not followed has seen, and that `thing` may overlap."""
        arrays = self.reached.values() if type(thing) is np.ndarray else ()
        return next((label for x, label in arrays if type(x) is np.ndarray and np.may_share_memory(x, thing)), None)

    def note_unpacked(self, items: list[object], loaded: list[object]) -> None:
        """The packed part of `items` is about to be replaced by `loaded`, which is no change."""
        if (known := self.adopted.get(id(items))) and known.packed and _is_as_packed(known):
            known.contents = tuple(loaded)

    def known(self) -> Iterator[Adopted]:
        """Each adopted object, once."""
        return iter({id(known): known for known in self.adopted.values()}.values())

    def held(self) -> list[Any]:
        """The values that have been left in outer arrays, places and containers so far, or kept for other effects."""
        found = [*(x.current() for x in self.inputs), *self.shown]
        pending = [x.place.value for x in self.places.assigned.values()]
        for known in self.known():
            if type(known.stand_in) is Growing:
                pending.append(known.stand_in.added)
            elif known.contents is not None and is_changed(known):
                pending += containers.contents(known.stand_in)
        seen = set(self.adopted)
        while pending:
            if id(thing := pending.pop()) in seen or kinds.is_value(thing) or kinds.is_code(thing):
                continue
            seen.add(id(thing))
            if issubclass(type(thing), Tensor):
                found.append(thing.root.value)
            elif issubclass(type(thing), CONTAINERS):
                pending += containers.contents(thing)
            elif type(thing) is self.lists.Rows:
                pending += thing.held()
            elif not kinds.in_toolkit(thing):
                pending += kinds.attributes(thing).values()
        return found

    def require_same_aliases(self) -> list[Input]:
        """Guard that what was distinct in the trace so far is distinct. Returns the inputs that were written to."""
        for sources in self._peers.values():
            if len(sources) > 3:
                ids = ", ".join(f"id({source.code})" for source in sources)
                self.checks.miss_if(f"len({{{ids}}}) != {len(sources)}", f"{sources[0].label} and its like differ")
            else:
                for a, b in combinations(sources, 2):
                    self.checks.miss_if(f"{a.code} is {b.code}", f"{a.label} is not {b.label}")
        self.arrays.require_one_input_per_buffer()
        return self.inputs.finish()

    def finish(self) -> list[Input]:
        """Add the guards that need the whole trace. Returns the inputs that were written to."""
        self.arrays.finish()
        for known in self.known():
            if self.calls_back and known.stand_in is known.original:
                self._require_identity(known)  # A callback goes on reading the very object that it saw.
            if self.matches and known.stand_in is known.original and _is_replaceable(known.original):
                self.pin(known.original, known.source)
        return self.require_same_aliases()

    def _refuse_text(self) -> NoReturn:
        self.on_effect("looks at text that shows one of its own values")  # Outside a loop it may be plain text.
        self.hints.defers_text = False
        raise Retrace

    def _require_identity(self, known: Adopted) -> None:
        text = f"{known.source.label} is the same object"
        self.checks.require_same(known.source, self.checks.constant(known.original), text)

    def _tensor(self, tensor: object, source: Source) -> object:
        if type(tensor) is Variable and not isinstance(tensor.held, Traced):
            source = self.checks.require_type(source, Variable)
            return self.remember(tensor, source, self.inputs.variable(tensor, source), peers=Variable)
        numbers = self.checks.bind(Source(f"{self.checks.constant(_inert)}({source.code})", source.label))
        if (value := _inert(tensor)) is None:
            self.checks.miss_if(f"{numbers.code} is not None", f"a tape follows {source.label}")
            raise Declined("")  # A tape or a transform is at work around this call, and has to see each op.
        stand_in = self.adopt(value, numbers)
        self.adopted[id(tensor)] = Adopted(tensor, source, stand_in)
        return stand_in

    def _method(self, method: Any, source: Source) -> object:
        owner_label = source.label.rpartition(".")[0] or "self"
        owner = self.adopt(method.__self__, Source(f"{source.code}.__self__", owner_label, source.changes))
        if type(method) is MethodType:
            bound = MethodType(self.adopt(method.__func__, Source(f"{source.code}.__func__", source.label)), owner)
            return Sampler(bound) if type(owner) is random.Random else bound
        self.adopt(method.__name__, source.attribute("__name__"))
        return method if owner is method.__self__ else getattr(owner, method.__name__)

    def _transform(self, transform: object, source: Source) -> object:
        """No hook sees a transform fetch the function that it wraps, so it gets the stand-in beforehand."""
        own = kinds.attributes(transform)
        inner = {
            name: self.adopt(x, self.checks.root(x, kinds.name_of(x)))
            for name, x in own.items()
            if callable(x) and not name.startswith("_")
        }
        if all(own[name] is x for name, x in inner.items()):
            return transform
        return self.remember(transform, source, kinds.with_attributes(type(transform), own | inner))


def is_changed(known: Adopted) -> bool:
    """Whether the trace has changed the copy of a container."""
    if known.packed and known.stand_in and known.stand_in[0] is known.packed[0]:
        return len(known.stand_in) > 1 or not _is_as_packed(known)
    return known.contents is not None and not containers.holds(containers.contents(known.stand_in), known.contents)


def _is_as_packed(known: Adopted) -> bool:
    rows, length, values = known.packed or ()
    return known.stand_in[0] is rows and rows.length is length and rows.tables[0].value is values


def _has_compiled_entries(kind: type) -> bool:
    return hasattr(kind, "__array__") and not is_followed(special(kind, "__array__"))


def _is_bound(builtin: Any) -> bool:
    """Each read of such a method, one of a class too, makes a new object."""
    return not kinds.is_code(builtin) or isinstance(builtin.__self__, type) and builtin.__name__ != "__new__"


def _is_unique(thing: object) -> bool:
    return kinds.is_code(thing) or isinstance(thing, Enum) or type(thing) is object


def _has_peers(thing: object) -> bool:
    return _is_replaceable(thing) or kinds.is_generator(thing)


def _is_replaceable(thing: object) -> bool:
    """Whether another instance of its class with the same attributes would do as well."""
    kind = type(thing)
    if _is_unique(thing) or not kinds.holds_only_attributes(kind):
        return False
    return not kinds.is_library(kinds.module_name(kind)) or kind.__name__ == "SimpleNamespace" or kinds.is_record(thing)


def _inert(x: object) -> object:
    """The numbers in a tensor that no tape follows any more, or None. They cannot be written to."""
    value = live_value(x)
    value = value.read_plainly() if type(value) is VariableExpr else value
    if isinstance(value, Traced):
        return None
    return np.broadcast_to(value, value.shape) if type(value) is np.ndarray else value
