"""The plain call as an op, against which a stand-in is held where its formula is known to be delicate.

A library's algorithm decides how far a NaN spreads, and how many digits an ill-posed problem keeps. There the result
is the library's own, or the call is refused. Ordinary calls pay only for a test that their arguments are finite.
"""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradients.arguments import library_accepts
from gradients.arrays import as_array, as_option
from gradients.base.selection import where
from gradients.constants import stop_gradient
from gradients.errors import UnsupportedError
from gradients.op import Op, is_inexact
from gradients.registry import lookup, name_of
from gradients.traced import Array, Shape, Spec, Traced, fails, leaves_of, map_nested, may_vary, spec_of, zeros


class Slot(NamedTuple):
    """An array among the arguments of a call. `order` is "C", "F", or "" if it has gaps."""

    shape: Shape
    dtype: np.dtype
    order: Any = "C"

    def holding(self, values: Any) -> Any:
        whole = np.empty(self.shape if self.order else (*self.shape, 2), self.dtype, order=self.order or "C")
        array = whole if self.order else whole[..., 0]
        array[...] = values
        return array if self.shape else array[()]


class Integers(tuple[int, ...]):
    """A list of integers, which is more likely an option than data."""


class Call(NamedTuple):
    """A call with a `Slot` in place of each of its arrays, so that it can be the param of an op."""

    function: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def run(self, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The arrays after the plain call on copies of `values`, and its results."""
        arrays: list[Any] = []

        def filled(x: Any) -> Any:
            if type(x) is Slot:
                arrays.append(x.holding(values[len(arrays)]))
                return arrays[-1]
            return tuple(map(filled, x)) if type(x) is tuple else list(x) if type(x) is Integers else x

        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return arrays, leaves_of(self.function(*filled(self.args), **dict(filled(self.keywords))))


def take_apart(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], order_of: Callable[[Array], str] = lambda x: "C"
) -> tuple[Call, list[Array]]:
    """A call as a `Call`, and the arrays for its slots."""
    arrays: list[Array] = []

    def hollowed(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(hollowed, x))
        if type(x) is list and all(type(item) is int for item in x):
            return Integers(x)
        x = as_array(x) if type(x) is list else x
        if not isinstance(x, (np.ndarray, Traced)) or not (x.shape or is_inexact(x)):
            return as_option(x)
        arrays.append(x)
        return Slot(x.shape, x.dtype, order_of(x) if x.shape else "C")

    return Call(function, hollowed(tuple(args)), hollowed(tuple(kwargs.items()))), arrays


def _is_array(x: Any) -> bool:
    return isinstance(x, (np.ndarray, np.generic, Traced))


def _evaluate(*arrays: Any, call: Call, specs: tuple[Spec, ...]) -> tuple[Any, ...]:
    """Whether the results have the shapes of `specs`, and then the results."""
    results = [np.asarray(x) for x in call.run(arrays)[1] if x is not None]
    if [x.shape for x in results] != [spec.shape for spec in specs]:
        return np.False_, *map(zeros, specs)
    with warnings.catch_warnings(action="ignore"):
        return np.True_, *[x.astype(spec.dtype)[()] for x, spec in zip(results, specs)]


_plain = Op(
    "plain_call",
    _evaluate,
    infer=lambda *_, call, specs: (Spec((), np.dtype(bool)), *specs),
    multiple=True,
    differentiable=False,
)


def plain_result(like: Array, function: Any, /, *args: Any) -> Array:
    """What the plain `function` gives, as a constant with the shape and dtype of `like`."""
    call, arrays = take_apart(function, args, {})
    return _plain(*arrays, call=call, specs=(spec_of(like),))[1]


def _agrees(ours: Array, theirs: Array, rounding: float) -> Array:
    if not is_inexact(ours):
        return np.all(ours == theirs)
    finite = np.isfinite(theirs)
    size = np.max(np.abs(where(finite, theirs, 0)), initial=0)
    with np.errstate(invalid="ignore"):
        return np.all(~finite | (np.abs(stop_gradient(ours) - theirs) <= rounding**0.55 * size))


def confirmed(function: Any, args: Sequence[Any], kwargs: dict[str, Any], *attempts: Callable[[], Any]) -> Any:
    """The first of `attempts` to give what the plain call does, wherever that is finite. The rest is filled in."""
    call, arrays = take_apart(function, args, kwargs)
    for attempt in attempts:
        with contextlib.suppress(np.linalg.LinAlgError):
            result = map_nested(lambda x: x if x is None else as_array(x), attempt())
            ours = [x for x in leaves_of(result) if x is not None]
            fits, *theirs = _plain(*arrays, call=call, specs=tuple(map(spec_of, ours)))
            rounding = max(np.finfo(x.dtype).eps for x in (*arrays, *ours, np.float64(0)) if is_inexact(x))
            if not fails(
                functools.reduce(np.logical_and, [_agrees(x, y, rounding) for x, y in zip(ours, theirs)], fits)
            ):
                filled = {id(x): where(np.isfinite(y), x, y) for x, y in zip(ours, theirs) if is_inexact(x)}
                return map_nested(lambda x, filled=filled: filled.get(id(x), x), result)  # type: ignore[misc]
    call.run([x.observe() if isinstance(x, Traced) else x for x in arrays])  # Its own error comes first.
    raise UnsupportedError(
        f"The rule of {name_of(function)} does not give its value here, where an argument is not finite, the problem "
        "is ill-conditioned, or an option changes the algorithm.",
        "mask the entries that are not finite beforehand, rescale the problem, or leave the option out.",
    )


def has_gaps(x: Any) -> bool:
    """Whether an array within `x`, or a number being differentiated, holds a NaN or an infinity."""
    if type(x) in (list, tuple):
        return any(has_gaps(item) or type(x) is list and type(item) is float and item - item != 0 for item in x)
    is_data = _is_array(x) and is_inexact(x) and (x.shape or may_vary(x))
    return is_data and fails(np.isfinite(stop_gradient(x)).all())


def across_gaps(function: Any, stand_in: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`stand_in` for `function`, on arguments that have gaps.

    A finite result of the library's seldom reads a gap at all. Filling them in then keeps the gradient free of NaN.
    """

    def filled(x: Any) -> Any:
        return where(np.isfinite(x), x, 0) if _is_array(x) and is_inexact(x) and x.shape else x

    def on_filled() -> Any:
        return stand_in(*map_nested(filled, tuple(args)), **map_nested(filled, kwargs))

    with np.errstate(all="ignore"):
        return confirmed(function, args, kwargs, on_filled, lambda: stand_in(*args, **kwargs))


def mind_gaps(*functions: Any) -> None:
    """Have the entries of `functions` do just what the library does with arguments that are not finite."""
    for entry in map(lookup, functions):
        entry.call = _minding_gaps(entry.function, entry.call)


def _minding_gaps(function: Any, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stand_in)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Those who turn SciPy's check off want speed, and SciPy promises them nothing for such input.
        if not (kwargs.get("check_finite", True) and has_gaps((*args, *kwargs.values()))):
            return stand_in(*args, **kwargs)
        library_accepts(function, args, kwargs)
        return across_gaps(function, stand_in, args, kwargs)

    return call
