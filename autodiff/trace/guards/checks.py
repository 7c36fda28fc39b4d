"""The straight-line Python that fetches what a trace read, and checks that it is still the same."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from autodiff.trace.guards.kinds import same
from gradients.errors import Site, user_site


class Declined(BaseException):
    """The call cannot be replayed. It is no `Exception`, so that the traced code does not catch it.

    A `passing` reason may be gone by the next call, as when a cache is filled. An empty one is not worth a warning.
    """

    def __init__(self, reason: str, site: Site | None = None, passing: bool = False) -> None:
        self.reason = reason
        self.site = site or user_site()
        self.passing = passing
        if (raised := _raised.get()) is not None:
            raised.append(self)

    def withdraw(self) -> None:
        """Say that the trace has found a way to go on."""
        if self in (raised := _raised.get() or []):
            raised.remove(self)

    def renewed(self) -> Declined:
        """Itself, to be raised on from the `insisting` block that it has ended."""
        if (raised := _raised.get()) is not None:
            raised.append(self)
        return self


_raised: ContextVar[list[Declined] | None] = ContextVar("declined", default=None)


@contextmanager
def insisting() -> Iterator[None]:
    """A block that ends in the first `Declined` raised within it, even if a bare `except` has swallowed that."""
    raised: list[Declined] = []
    token = _raised.set(raised)
    try:
        yield
    except Exception:
        if not raised:
            raise
    finally:
        _raised.reset(token)
    if raised:
        raise raised[0]


class Source(NamedTuple):
    """An expression of the generated code, and what the user would call it.

    If it `changes`, as the result of a draw does, an int from it is an input and an object is known by type alone.
    """

    code: str
    label: str
    changes: bool = False

    def attribute(self, name: str) -> Source:
        code = f"{self.code}.{name}" if name.isidentifier() else f"getattr({self.code}, {name!r})"
        return Source(code, f"{self.label}.{name}", self.changes)


@dataclass(eq=False)
class Miss:
    """What the generated code returns in place of a result: the guard that did not hold."""

    text: str
    site: Site | None = None
    on_floats: bool = False  # It fixed floats that could have been inputs.
    routine: bool = False  # It checks a type or an identity, which says little to a reader.


UNREADABLE = Miss("what the function read is still there")


class Checks:
    """The body of `run(args, kwargs, log)`, and the objects that it names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.misses: list[Miss] = []
        self.namespace: dict[str, Any] = {"UNREADABLE": UNREADABLE}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._required: set[str] = set()

    def constant(self, value: object) -> str:
        """The name of `value` in the generated code, which keeps it alive."""
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def root(self, value: object, label: str = "the function") -> Source:
        return Source(self.constant(value), label)

    def bind(self, source: Source) -> Source:
        """`source` as a local variable, so that it is read once."""
        if source.code.isidentifier():
            return source
        if source.code not in self._variables:
            name = self._variables[source.code] = f"v{len(self.lines)}"
            self.lines.append(f"{name} = {source.code}")
        return source._replace(code=self._variables[source.code])

    def unpack(self, code: str, count: int) -> list[str]:
        """A variable for each item of `code`. Another number of items is a miss."""
        names = [f"v{len(self.lines)}_{position}" for position in range(count)]
        self.lines.append(f"[{', '.join(names)}] = {code}")
        return names

    def miss_if(self, condition: str, text: str, on_floats: bool = False, routine: bool = False) -> None:
        """Add a guard. `text` says what must hold."""
        if condition not in self._required:
            self._required.add(condition)
            self.misses.append(miss := Miss(text, user_site(), on_floats, routine))
            self.lines.append(f"if {condition}: return {self.constant(miss)}")

    def require_type(self, source: Source, kind: type) -> Source:
        source = self.bind(source)
        self.miss_if(
            f"type({source.code}) is not {self.constant(kind)}", f"{source.label} is a {kind.__name__}", routine=True
        )
        return source

    def require_value(self, source: Source, value: object, on_floats: bool = False) -> None:
        code, constant = self.bind(source).code, self.constant(value)
        changed = f"{code} is not {constant} and not {self.constant(same)}({code}, {constant})"
        self.miss_if(changed, f"{source.label} == {value!r:.40}", on_floats)

    def require_same(self, source: Source, code: str, text: str) -> None:
        if source.code != code:
            self.miss_if(f"{source.code} is not {code}", text, routine=True)

    def build(self, head: list[str], tail: list[str], lock: object = None) -> Callable[..., Any]:
        """`run(args, kwargs, log)`. It runs `head`, which is `lines` or made from them, and then `tail`."""
        body = ["try:", *(f"    {line}" for line in head), "except Exception:", "    return UNREADABLE", *tail]
        if lock is not None:
            body = [f"with {self.constant(lock)}:", *(f"    {line}" for line in body)]
        source = "\n    ".join(["def run(args, kwargs, log=None):", *body])
        namespace = dict(self.namespace)
        exec(compile(source, "<autodiff guards>", "exec"), namespace)
        return namespace.pop("run")
