"""The records that stand for no NumPy op."""

from __future__ import annotations

from typing import Any

from gradients import Error, Op

Record = tuple[Op, tuple[int, ...], tuple[Any, ...], Any, dict[str, Any], Any]
"""`(op, parents, operands, out, params, site)`. An operand or result that no rule reads may be only its `Spec`."""

NO_PARAMS: dict[str, Any] = {}

source = Op("source", lambda x: x, pullback=lambda *_: ())
part = Op("part", lambda outputs, position, count: outputs[position])
"""One output of the multi-output record that is its parent, whose cotangent is a list."""


def computed_outside() -> Error:
    return Error(
        "The target was computed, at least in part, outside the tape's `with` block or from unwatched values.",
        "compute it inside the block, from the tensors that tape.watch returned.",
    )


def _refuse(*_: Any) -> Any:
    raise computed_outside()


OUTSIDE = 1
"""The index of every value that was computed from watched ones while the tape was closed."""

_CONSTANT: Record = (source, (), (), None, NO_PARAMS, None)
_OUTSIDE: Record = (Op("outside", lambda: None, pullback=_refuse), (), (), None, NO_PARAMS, None)


def first_records() -> list[Record]:
    return [_CONSTANT, _OUTSIDE]
