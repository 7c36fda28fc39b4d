"""The code that builds Python objects from the outputs of a plan: results, stored values, and arguments of effects."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict, defaultdict, deque
from enum import Enum
from types import BuiltinFunctionType, MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from autodiff.capture import aliases
from autodiff.tape.boundary import live_value
from autodiff.tape.variable import Variable
from autodiff.tensor import links
from autodiff.tensor.mirror import bare, instance_of, is_subclass
from autodiff.tensor.tensor import Tensor, View
from autodiff.trace import lists
from autodiff.trace.deferred import force
from autodiff.trace.guards import kinds, tables
from autodiff.trace.guards.checks import Declined
from autodiff.trace.guards.hints import Retrace
from autodiff.trace.guards.outside import Outside
from autodiff.trace.guards.text import Texts
from autodiff.trace.identities import Identities
from autodiff.trace.padded import Padded
from autodiff.trace.signals import retrace_without
from autodiff.trace.tracer import Tracer
from gradients import Traced

if TYPE_CHECKING:
    from autodiff.trace.tracing import Tracing

_serial = itertools.count()  # Names are unique, so that the lines of several builders can run in one function.


class Unbuildable(Declined):
    def __init__(self, verb: str, what: str) -> None:
        super().__init__(f"{verb} {what}, which a plan cannot build", passing=verb != "returns")


class Results:
    """Once each name in `outputs` holds its value, `lines` run in order, and then what `code` gave can be evaluated.

    Arrays are new, and outer containers are themselves. `Snapshot` and `Stored` differ in that.
    """

    verb = "returns"

    def __init__(self, outside: Outside) -> None:
        self.outputs: dict[str, Any] = {}
        self.lines: list[str] = []
        self._outside = outside
        self._constant = outside.checks.constant
        self._originals: dict[str, Any] = {}  # What the guards' variables hold in this call.
        self._built: dict[int, tuple[object, str | None]] = {}

    def code(self, thing: object) -> str:
        thing = aliases.current(thing) if type(thing) is np.ndarray else thing
        if kinds.is_value(thing) and not self._outside.texts.occur_in(thing):
            return self._constant(thing)
        if id(thing) not in self._built:
            self._built[id(thing)] = thing, None
            self._built[id(thing)] = thing, self._named(self._build(thing))
        if (built := self._built[id(thing)][1]) is None:
            raise Unbuildable(self.verb, "an object that contains itself")
        return built

    def call(self, function: object, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
        arguments = [*map(self.code, args), *[f"**{self._dict(kwargs)}"] * bool(kwargs)]
        return f"{self.code(function)}({', '.join(arguments)})"

    def evaluate(self, code: str, **names: object) -> Any:
        """What that expression gives in the call that is being traced."""
        scope = self._outside.checks.namespace | self._originals | names
        scope |= {name: np.array(force(value.known))[()] for name, value in self.outputs.items()}
        exec("\n".join(self.lines), scope)
        return eval(code, scope)

    def _named(self, code: str) -> str:
        if code.isidentifier():
            return code
        self.lines.append(f"{(name := f'r{next(_serial)}')} = {code}")
        return name

    def _outer(self, code: str, original: object) -> str:
        self._originals[code] = original
        return code

    def _build(self, thing: Any) -> str:
        kind = type(thing)
        if issubclass(kind, Tensor) and kind is not Variable:
            return self._tensor(thing)
        if kind is np.ndarray and not thing.dtype.hasobject or kind is Tracer:
            return self._numbers(thing)
        if known := self._outside.adopted.get(id(thing)):
            return self._outer(known.source.code, known.original)
        return self._fresh(thing)

    def _fresh(self, thing: Any) -> str:
        kind = type(thing)
        if issubclass(kind, str):
            return self._text(thing)
        if kind is lists.Rows:
            return f"{self._constant(lists.real_items)}({self._constant(thing.layout)}, *{self.code(thing.held())})"
        if kinds.is_table(thing):
            return self._table(thing)
        if is_subclass(kind):
            entries, state = self.code(bare(thing)), self._dict(object.__getattribute__(thing, "__dict__"))
            return f"{self._constant(instance_of)}({self._constant(thing.__class__)}, {entries}, {state})"
        if kind is np.ndarray and thing.dtype == object:
            items = f"{self._constant(np.fromiter)}({self.code(list(thing.flat))}, object, {thing.size})"
            return f"{items}.reshape({thing.shape})"
        if issubclass(kind, (tuple, list, deque, set)):
            items = "".join(f"{'*' * (type(item) is lists.Rows)}{self.code(item)}, " for item in thing)
            if kind is list:
                return f"[{items}]"
            if kind is tuple:
                return f"({items})"
            if kind is deque or kind is set:
                return f"{self._constant(kind)}(({items}), {thing.maxlen if kind is deque else ''})"
            if hasattr(kind, "_make"):
                return f"{self._constant(kind)}._make(({items}))"
        elif kind is defaultdict:
            return f"{self._constant(kind)}({self.code(thing.default_factory)}, {self._dict(thing)})"
        elif issubclass(kind, dict):
            if kind in (dict, OrderedDict, Counter) or kind.__init__ is dict.__init__ and not kinds.attributes(thing):
                return self._dict(thing) if kind is dict else f"{self._constant(kind)}({self._dict(thing)})"
        elif isinstance(thing, (type, Enum)) or kinds.is_library_global(thing):
            return self._constant(thing)
        elif kind is MethodType and not hasattr(thing.__self__, "__dict__") and kinds.is_generator(thing.__self__):
            return f"{self.code(thing.__self__)}.{thing.__name__}"
        elif kind is MethodType:
            return f"{self._constant(MethodType)}({self.code(thing.__func__)}, {self.code(thing.__self__)})"
        elif kind is BuiltinFunctionType:
            return f"{self.code(thing.__self__)}.{thing.__name__}"
        elif kinds.holds_only_attributes(kind) and not kinds.in_toolkit(kind) and kind is not object:
            return self._instance(thing)
        raise Unbuildable(self.verb, f"a {kind.__name__}")

    def _instance(self, thing: object) -> str:
        """It is named before it is filled, since one of its parts may refer back to it."""
        name = self._named(f"{self._constant(kinds.with_attributes)}({self._constant(type(thing))}, {{}})")
        self._built[id(thing)] = thing, name
        for key, value in kinds.attributes(thing).items():
            self.lines.append(f"object.__setattr__({name}, {key!r}, {self.code(value)})")
        return name

    def _table(self, table: object) -> str:
        """Its blocks are copies. pandas copies a shared block before it writes, so no program can tell."""
        arrays = [block.values for block in tables.blocks_of(table)]
        codes = [
            self._numbers(x.value) if isinstance(x, Tensor) else f"{self._constant(x.copy())}.copy()" for x in arrays
        ]
        hollow = tables.with_blocks(
            table, [np.broadcast_to(x.dtype.type(0), x.shape) if isinstance(x, Tensor) else x for x in arrays]
        )
        return f"{self._constant(tables.with_blocks)}({self._constant(hollow)}, [{', '.join(codes)}])"

    def _dict(self, items: dict[Any, Any]) -> str:
        return "{" + ", ".join(f"{self.code(key)}: {self.code(item)}" for key, item in items.items()) + "}"

    def _text(self, text: str) -> str:
        texts: Texts = self._outside.texts
        parts = []
        for part in texts.split(text):
            if isinstance(part, str):
                parts.append(self._constant(part))
                continue
            builder, code = part
            if id(part) not in self._built:
                self.lines += builder.lines
                self.outputs |= builder.outputs
                self._originals |= builder._originals
                self._built[id(part)] = part, self._named(code)
            parts.append(str(self._built[id(part)][1]))
        return " + ".join(parts)

    def _tensor(self, tensor: Tensor) -> str:
        code = self._numbers(tensor.value)
        is_array = not tensor.ndim and isinstance(tensor, np.ndarray)
        return f"{self._constant(np.array)}({code})" if is_array else code

    def _numbers(self, value: object) -> str:
        if type(value) is Padded:
            ends = ", ".join(":" if count is None else f":{self._numbers(count)}" for count in value.counts)
            return f"{self._numbers(value.data)}[{ends}].copy()"
        value = live_value(value)
        if not isinstance(value, Traced):
            return f"{self._constant(value.copy())}.copy()" if type(value) is np.ndarray else self._constant(value)
        self.outputs[name := f"o{next(_serial)}"] = value
        return f"{name}.item()" if type(value) is Tracer and value.weak else name


class Snapshot(Results):
    """Builds the arguments of a call as they are at this point of the trace, whatever is written to them later."""

    verb = "passes on"

    def _build(self, thing: object) -> str:
        known = self._outside.adopted.get(id(thing))
        if type(thing) is Variable:
            return self._numbers(thing.held)
        return self._fresh(thing) if known and known.contents is not None else super()._build(thing)

    def _numbers(self, value: object) -> str:
        value = live_value(value)
        found = self._outside.inputs.by_value.get(id(value))
        if found is None or not found.source.code.isidentifier():
            self._outside.shown.append(value)
            return super()._numbers(value)
        code = self._outer(found.source.code, found.original)
        return f"{code}.copy()[()]" if type(found.original) is np.ndarray else code


class Stored(Results):
    """Builds what outlives the call. An outer array stays itself, and a view stays a view, as later writes can tell."""

    verb = "stores"

    def __init__(self, tracing: Tracing) -> None:
        super().__init__(tracing.outside)
        self._tracing, self._held = tracing, {id(x) for x in tracing.outside.held()}
        self._watched = {id(x) for x, _, _ in tracing.aliases.watched}
        self._by_identity: str | None = None  # The name of a dict of what lasts.
        self.is_storing = True
        self._plain: list[np.ndarray] = []
        self._parted: set[int] = set()  # Arrays of which a view has been stored as a copy.

    def _build(self, thing: object) -> str:
        if not self.is_storing:
            return super()._build(thing)
        known = self._outside.adopted.get(id(thing))
        if known and issubclass(type(known.original), np.ndarray):
            return known.source.code
        if not known and not kinds.is_code(thing) and (label := self._outside.label_of(thing)):
            raise Unbuildable(self.verb, f"a part of {label}")
        if id(thing) in self._parted:
            raise Unbuildable(self.verb, "a view at a computed index")
        if type(thing) is View:
            return self._view(thing)
        if type(thing) is np.ndarray:
            if any(np.may_share_memory(thing, other) for other in self._plain[-8:]):
                raise Unbuildable(self.verb, "two views of one array")
            self._plain.append(thing)
        if type(thing) is lists.Rows:
            return self._rows(thing)
        if type(thing) is Tensor and self._may_be_another(thing) or not known and id(thing) in self._watched:
            identities = self._identities()
            if id(thing) in identities.picked or id(thing) in identities.serials:
                number = self.code(identities.of(thing, self._tracing.outermost))
                return f"{self._lasting()}.setdefault({number}, {super()._build(thing)})"
        return super()._build(thing)

    def _may_be_another(self, tensor: Tensor) -> bool:
        """Whether a loop or a branch may have left another lasting array in `tensor`."""
        aliases, adopted = self._tracing.aliases, self._outside.adopted
        lasting = {id(x) for x in aliases.neighbours(tensor) if id(x) in adopted or id(x.value) in self._held}
        for x, _ in self._identities().serials.values() if lasting else ():
            if type(x) is View and id(x) not in adopted and id(x.root) in lasting:  # A copy would not follow its base.
                raise retrace_without(aliases.point_between(tensor, x.root))
        return bool(lasting)

    def _identities(self) -> Identities:
        if self._tracing.identities is None:
            self._tracing.style.identifies = True
            raise Retrace
        return self._tracing.identities

    def _lasting(self) -> str:
        if self._by_identity is None:
            outer = [(x, serial) for x, serial in self._identities().serials.values() if id(x) in self._outside.adopted]
            self._by_identity = self._named("{" + "".join(f"{n}: {self.code(x)}, " for x, n in outer) + "}")
        return self._by_identity

    def _rows(self, rows: lists.Rows) -> str:
        count, tables, numbers = self.code(rows.length), [], iter(rows.tables[len(rows.layout.kinds) :])
        for table, kind in zip(rows.tables, rows.layout.kinds):
            code, number = self._named(self._tensor(table)), next(numbers, None) if kind.is_array else None
            if kind.is_array and self._may_be_another(table):
                code = f"list(map({self._lasting()}.setdefault, {self.code(number)}[:{count}].tolist(), {code}))"
            tables.append(code)
        return f"{self._constant(lists.real_items)}({self._constant(rows.layout)}, {count}, {', '.join(tables)})"

    def _view(self, view: View) -> str:
        if type(view.link) is links.Link:
            if id(view.root) in self._outside.adopted or id(view.root) in self._built:
                raise Unbuildable(self.verb, "a view at a computed index")
            self._parted.add(id(view.root))
            return self._tensor(view)
        parts = map(self._constant, (links.select, view.link, view.params))
        return "{}({}, {}, {})".format(*parts, self.code(view.parent))
