"""Telling the decisions that users make from those inside our own rules and composites.

Both run the same ops. Ours are written to be right at their ties, so only the user's are screened, and those run
while `role` is set. See `autodiff.tape.decisions`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from gradients import Entry, Op, Traced
from gradients.base.arithmetic import equal, greater, greater_equal, less, less_equal, not_equal

T = TypeVar("T")

ORDERINGS = frozenset({less, less_equal, greater, greater_equal})
COMPARING_OPS = ORDERINGS | {equal, not_equal}


class Role(enum.Enum):
    TEST = "a comparison, or a function whose answer is booleans or indices"
    TOLERANCE = "a test of closeness, whose bound is thin however large it is"


_TEST = Role.TEST  # An enum's members are slow to look up.
role: ContextVar[Role | None] = ContextVar("role", default=None)


def deciding(kind: Role, function: Callable[..., T], /, *args: object) -> T:
    token = role.set(role.get() or kind)
    try:
        return function(*args)
    finally:
        role.reset(token)


def compare(op: Op, x: Any, y: Any) -> Any:
    """The user's `op(x, y)`, on values."""
    binary = getattr(x, "binary", None) or getattr(y, "binary", None)
    out = deciding(_TEST, binary, op, x, y) if binary else op(x, y)
    if op not in ORDERINGS and isinstance(out, Traced):
        out.rule_out(op is equal)
    return out


def role_of(entry: Entry) -> Role:
    return Role.TOLERANCE if entry.function is np.isclose or entry.function is np.allclose else _TEST


class Text(str):
    """A value as text, which says so when it is compared, hashed or read back: it may be the key of a cache."""

    __slots__ = ("_note_use",)
    _note_use: Callable[[], None]

    @classmethod
    def of(cls, text: str, note_use: Callable[[], None]) -> Text:
        made = cls(text)
        made._note_use = note_use
        return made

    def __hash__(self) -> int:
        self._note_use()
        return str.__hash__(self)

    def __eq__(self, other: object) -> bool:
        same = str.__eq__(self, other)
        if same is True and other is not self:
            self._note_use()
        return same

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __float__(self) -> float:
        self._note_use()
        return float(str.__str__(self))

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str.__str__(self),)


def as_text(text: str, value: object) -> str:
    """`text`, which shows `value`."""
    return Text.of(text, value.note_tie) if isinstance(value, Traced) and value.may_vary() else text
