"""Telling the decisions that users make from those inside our own rules and composites.

Both run the same ops. Ours are written to be right at their ties, so only the user's are screened. Those run with a
`Test` as their pinned site, which a graph's nodes keep through every rewrite. See `autodiff.tape.decisions`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from gradients import Entry, Op, Traced
from gradients.base.arithmetic import equal, greater, greater_equal, less, less_equal, not_equal
from gradients.errors import PINNED_SITE, Site, user_site

T = TypeVar("T")

_DIGITS_OF_A_KEY = 5
ORDERINGS = frozenset({less, less_equal, greater, greater_equal})
COMPARING_OPS = ORDERINGS | {equal, not_equal}


class Test(tuple[Any, ...]):
    """The site of a user's comparison, or of a call whose answer is booleans or indices."""

    __slots__ = ()


class Tolerance(Test):
    """That of a test of closeness, whose bound is thin however large it is."""

    __slots__ = ()


def unmarked(site: Site | None) -> Site | None:
    """The same place, for our own ops."""
    return site and (site[0], site[1])


def deciding(kind: type[Test], function: Callable[..., T], /, *args: object) -> T:
    if isinstance(site := user_site(2), Test) or site is None:
        return function(*args)
    token = PINNED_SITE.set(kind(site))
    try:
        return function(*args)
    finally:
        PINNED_SITE.reset(token)


def compare(op: Op, x: object, y: object) -> Any:
    """The user's `op(x, y)`, on values."""
    binary = getattr(x, "binary", None) or getattr(y, "binary", None)
    return deciding(Test, binary, op, x, y) if binary else op(x, y)


def role_of(entry: Entry) -> type[Test]:
    return Tolerance if entry.function is np.isclose or entry.function is np.allclose else Test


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
    """`text`, which shows `value`. If it is cut to a few digits, it marks a step that is meant, and is no key."""
    if not (isinstance(value, Traced) and value.may_vary()):
        return text
    is_cut = not value.shape and sum(map(str.isdigit, text)) < _DIGITS_OF_A_KEY and text != str(value.concrete())
    return text if is_cut else Text.of(text, value.note_tie)
