"""Text that shows traced values, and is made only when the plan has given them.

f"loss {value:.3f}"    is traced as    "loss <0>"    where <0> marks    format(o3, ".3f")

A mark survives joining, and is resolved wherever the text is printed, stored or returned. If the function looks at
such text in any other way, it is traced again with the real text, and the numbers in that are guarded.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

_OPEN, _CLOSE = "\U0010fffc", "\U0010fffd"  # For private use, and so in nobody's text.
_MARK = re.compile(f"{_OPEN}(\\d+){_CLOSE}")


class Mark(str):
    """The text of one field. In `f"{x!r:>9}"` the interpreter pads it with no hook in between."""

    texts: Texts

    def __format__(self, spec: str) -> str:
        return self.texts.refuse() if spec else self


class Texts:
    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self.refuse = refuse
        self._fields: list[object] = []

    def __len__(self) -> int:
        return len(self._fields)

    def mark(self, field: object) -> str:
        mark = Mark(f"{_OPEN}{len(self._fields)}{_CLOSE}")
        mark.texts = self
        self._fields.append(field)
        return mark

    def split(self, text: str) -> list[Any]:
        """The plain pieces of `text`, and between them its fields."""
        parts = enumerate(_MARK.split(text))
        return [self._fields[int(part)] if at % 2 else part for at, part in parts if part]

    def occur_in(self, thing: Any) -> bool:
        pending, seen = [thing] if self._fields else [], set()
        while pending:
            kind = type(thing := pending.pop())
            if issubclass(kind, str):
                if _OPEN in thing:
                    return True
            elif issubclass(kind, (tuple, list, deque, dict, set)) and id(thing) not in seen:
                seen.add(id(thing))
                pending += thing.values() if issubclass(kind, dict) else thing
        return False

    def forbid(self, thing: object) -> None:
        """The function is about to look at the text in `thing`."""
        if self._fields and self.occur_in(thing):
            self.refuse()
