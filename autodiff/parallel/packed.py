"""A value with one part for each component of a device.

Its parts are ordinary values, taped ones included, so a gradient needs no rule to pass through `pack`, `unpack` or a
collective, and an operand that all components share gets the sum of theirs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from autodiff.parallel.errors import DeviceError
from autodiff.parallel.lifted import Lifted, can_lift, run_components
from autodiff.tape.recording import State, Taped
from autodiff.tensor import dispatch, escapes
from autodiff.tensor.bundle import Bundle
from autodiff.tensor.deciding import COMPARING_OPS, compare
from autodiff.tensor.ownership import all_eager
from autodiff.tensor.tensor import unwrap
from autodiff.tensor.value import Value, innermost
from autodiff.transforms.segment import Transient
from gradients import Entry, Op, Traced, UnsupportedError
from gradients.arrays import as_array
from gradients.base.arithmetic import multiply
from gradients.base.indexing import getitem
from gradients.traced import detached, dtype_of, map_nested, may_vary, shape_of, traced_within

_ABOVE_TRANSFORMS = 2**70
_UNPACK = "take the components with device.unpack(...), or combine them with device.all_sum(...) first."


class PackedObserved(DeviceError, UnsupportedError):
    """Python asked for the one number or shape of a value that has one for each component."""


class Packed(Bundle):
    __slots__ = ("level", "owner", "within")

    def __init__(self, device: Any, parts: Iterable[Any]) -> None:
        self.owner, self.parts = device, tuple(map(_outside_checkpoints, parts))
        nested = [x for x in self.parts if type(x) is Packed]
        self.level = max([x.level + 1 for x in nested], default=_ABOVE_TRANSFORMS)
        self.within: frozenset[Any] = frozenset([device]).union(*[x.within for x in nested])

    def with_parts(self, parts: Iterable[Any]) -> Packed:
        return Packed(self.owner, parts)

    def parts_of(self, value: Any) -> list[Any]:
        return [part for _, part in self._rows((self, value))]

    # Shapes

    dtype = property(lambda self: dtype_of(self.parts[0]))
    ndim = property(lambda self: max(map(len, self._shapes())))

    def _shapes(self) -> set[tuple[int, ...]]:
        return {shape for x in self.parts for shape in (x._shapes() if type(x) is Packed else [shape_of(x)])}

    def is_ragged(self) -> bool:
        return len(self._shapes()) > 1

    @property
    def shape(self) -> tuple[int | None, ...]:  # type: ignore[override]
        """The components' shape, with `None` for each length in which they differ."""
        shapes = self._shapes()
        if len(set(map(len, shapes))) > 1:
            raise PackedObserved(
                f"Components of shapes {sorted(shapes)} differ in rank, so have no one shape.", _UNPACK
            )
        return tuple([lengths[0] if len(set(lengths)) == 1 else None for lengths in zip(*shapes)])

    def layout(self) -> np.ndarray:
        if self.is_ragged():
            raise PackedObserved(
                f"A write, or a question about memory, needs components of one shape, not {sorted(self._shapes())}.",
                "compute a new value, as with np.where, or unpack, change and pack the components.",
            )
        first = self.parts[0]
        return first.layout() if isinstance(first, Value) else np.empty_like(first)

    # Ops

    def _rows(self, arguments: Any) -> list[Any]:
        """`arguments` as each component sees them."""
        packed = [x for x in traced_within(arguments) if type(x) is Packed]
        within = frozenset().union(*[x.within for x in packed if x.owner is self.owner])
        for x in packed:
            if x.owner not in within or (x.owner is not self.owner and self.owner in x.within):
                raise DeviceError(
                    f"Values of two devices, {self.owner} and {x.owner}, met in one op.",
                    "unpack one of them, and pack it on the other's device.",
                )

        def part(at: int, x: Any) -> Any:
            return x.parts[at] if type(x) is Packed and x.owner is self.owner else x

        return [map_nested(functools.partial(part, at), arguments) for at in range(len(self.parts))]

    def _each(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._joined(run_components(self.owner.backend, function, self._rows(arguments)))

    def _joined(self, results: Sequence[Any]) -> Any:
        """One result from the components': packed numbers, in the containers that they came in."""
        first = results[0]
        if isinstance(first, (Traced, np.ndarray, np.generic)) or type(first) in (float, complex):
            # A view may be one of an operand that the user can still write to.
            parts = [unwrap(x) if isinstance(x, Traced) else as_array(detached(x)) for x in results]
            dtype = np.result_type(*{x.dtype for x in parts})  # Eigenvalues may be real in only some.
            return self.with_parts([x if x.dtype == dtype else x.astype(dtype) for x in parts])
        if type(first) in (list, tuple) or hasattr(first, "_make"):
            if len(set(map(len, results))) == 1:
                return getattr(type(first), "_make", type(first))(list(map(self._joined, zip(*results))))
        elif all(x is first or x == first for x in results):
            return first
        elif type(first) in (int, bool):
            return self.with_parts([np.asarray(x)[()] for x in results])
        raise PackedObserved(f"The components gave a {type(first).__name__} each, and these differ.", _UNPACK)

    def apply(self, op: Op, operands: tuple[Any, ...], params: dict[str, Any]) -> Any:
        rows, backend = self._rows(operands), self.owner.backend
        flat = [x for row in rows for x in row]
        if not traced_within(flat):
            run = functools.partial(op.evaluate, **params)
        elif op in COMPARING_OPS:
            run = functools.partial(compare, op)
        elif _is_worth_lifting(op, operands, flat):
            return self.with_parts(Lifted(op, backend)(*flat, **params))
        else:
            run = functools.partial(op, **params)
        return self._joined(run_components(backend, run, rows))

    def picked(self, key: tuple[Any, ...]) -> Any:
        return self.with_parts([x.picked(key) if isinstance(x, Value) else x[key] for x in self.parts])

    def pick_from(self, x: Any) -> Any:
        return self._each(getitem, x, self)

    def call_known(self, entry: Entry, args: Any, kwargs: dict[str, Any]) -> Any:
        rows = self._rows((tuple(args), kwargs))
        if not traced_within(rows):
            function = entry.call if entry.always else entry.function
            return self._each(functools.partial(_call_on_read_only, function), tuple(args), kwargs)
        if not any(type(x) is Packed and x.is_ragged() for x in traced_within((args, kwargs))):
            try:
                with escapes.Watch():
                    return entry.call(*args, **kwargs)  # So that its primitives run on the components' threads.
            except PackedObserved:
                pass  # It looks at values, which each component has to do for itself.
        return self._each(functools.partial(dispatch.call_entry, entry), tuple(args), kwargs)

    # Ways out

    def concrete(self) -> Any:
        raise PackedObserved(
            "A packed value was used as one array or number, but has one for each component.",
            f"{_UNPACK} Code that converts its arguments to arrays can run through tape.call(f, ...).",
        )

    def escape(self, how: str) -> Any:
        try:
            return self.concrete()
        except PackedObserved as error:
            raise escapes.remember(error) from None

    def may_vary(self) -> bool:
        return any(map(may_vary, self.parts))

    def __repr__(self) -> str:
        return f"Packed({', '.join(map(str, self.parts))})"

    __str__ = __repr__


def _outside_checkpoints(x: Any) -> Any:
    """A checkpoint swaps its values out of tensors when it ends, and would not find those within a packed one."""
    while type(x) is Transient:
        x.segment.flush()
        x = x.outer
    return x


def _call_on_read_only(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Parts are shared between values, so a function that would write to one has to fail."""
    args, kwargs = map_nested(lambda x: np.broadcast_to(x, x.shape) if type(x) is np.ndarray else x, (args, kwargs))
    return function(*args, **kwargs)


def _is_worth_lifting(op: Op, operands: Sequence[Any], flat: Sequence[Any]) -> bool:
    """Whether tapes, and nothing else, trace the operands. A batch or a graph needs to see the op itself."""
    if not can_lift(op) or not all_eager(*flat) or (op is multiply and operands[0] is operands[1]):
        return False
    if op.centre and not all(np.all(innermost(x)) for x in flat):  # The sweep treats an even op apart at zero.
        return False
    for x in flat:
        while isinstance(x, Traced):
            if type(x) is not Taped or x.recording.state is not State.OPEN:
                return False
            x = x.data
    return True
